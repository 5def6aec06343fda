"""Forty held-out tasks for an assistant that runs on a small model. Ten are in Chinese.

The set is model-written, without sight of the product's prompts or of its other task sets, and all
its data is invented. Read it and run it only once tuning is over: a prompt or rule that was changed
after someone saw these tasks can no longer be measured by them.

    python -m benchmarks.fresh_tasks --self-check
    python -m benchmarks.fresh_tasks --model NAME --base-url URL [--code] [--details]
    python -m benchmarks.fresh_tasks --model local:NAME --peer

Only `__main__` and `peer` import the product. To run another agent library, take each task of
`load()`, call `task.prepare(folder)`, give the agent `task.text`, `task.functions` and tools for
`task.needs`, and then call `task.grade(workspace, answer, tool_calls)`.
"""

from . import chains, edits, many_calls, no_tool, own_tools, reading, sql
from .task import Task

KINDS = {
    "reading": reading.TASKS,
    "sql": sql.TASKS,
    "edits": edits.TASKS,
    "chains": chains.TASKS,
    "many calls": many_calls.TASKS,
    "own tools": own_tools.TASKS,
    "no tool": no_tool.TASKS,
}


def load() -> list[tuple[str, str, Task]]:
    """Build every task, with its kind and name. A task keeps its effects, so use it for one run."""
    return [(kind, build.__name__, build()) for kind, builds in KINDS.items() for build in builds]
