"""The two agents that have the model split a task into a list, then work through that list."""

import contextlib
import re
from collections.abc import Awaitable, Mapping
from typing import Any, Unpack, overload

from typing_extensions import TypeForm

from ..contracts.errors import ModelError
from ..contracts.text import as_text
from ..core.agent_base import AgentBase, AgentSettings, Output
from ..runtime.run import Run
from ..tools.schema import OutputType

_DO_STEP = "Do only the current step, and report its result."
_SUM_STEPS = "Answer the original task from the results of its steps."
_DO_ITEM = "Do only the current item, and report its result."
_REVIEW = "Judge whether the result completes the item. If not, say in the feedback what to fix."
_SUM_ITEMS = "Answer the original task from its checklist. Say plainly which items still failed."
_VERDICT = {
    "type": "object",
    "properties": {"passed": {"type": "boolean"}, "feedback": {"type": "string"}},
    "required": ["passed"],
}
_BREAK_DOWN = (
    "Do not do the task yet. Break it into at most {most} {noun}, as few as it needs, each one "
    'sentence that can be acted on. Reply with JSON alone: {{"{noun}": ["...", "..."]}}'
)
_NUMBERED = re.compile(
    r"^[ \t#*]*(?:(?:step|第|步骤)\s*)?[(（]?\d{1,3}\s*步?(?:\.(?!\d)|[)）、:：．])\**\s*(\S.*)$",
    re.IGNORECASE | re.MULTILINE,
)
_BULLETED = re.compile(r"^[-*•][ \t]+(?:\[[ x]\] )?(\S.*)$", re.MULTILINE)


class PlanAndExecuteAgent(AgentBase[Output]):
    """Has the model write a plan, runs each step in a fresh tool loop, then summarises.

    A skill applies only to the first step, unless `skill_for_all_steps`.
    """

    @overload
    def __init__(
        self,
        name: str,
        llm: Any,
        *,
        output_type: TypeForm[Output] = ...,
        skill_for_all_steps: bool = ...,
        **settings: Unpack[AgentSettings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        llm: Any,
        *,
        output_type: Mapping[str, Any] | None,
        skill_for_all_steps: bool = ...,
        **settings: Unpack[AgentSettings],
    ) -> None: ...
    def __init__(
        self,
        *args: Any,
        skill_for_all_steps: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.skill_for_all_steps = skill_for_all_steps

    async def solve(self, run: Run, task: str) -> Any:
        steps = await break_down(run, task, "steps", self.config.plan_max_steps)

        results: list[tuple[str, str]] = []
        for number, step in enumerate(steps, 1):
            worker = run.child(step, skill=number == 1 or self.skill_for_all_steps)
            subject = f"Task: {task}\nCurrent step ({number}/{len(steps)}): {step}"
            prompt = _with_progress(subject, results)
            results.append((step, await worker.loop(prompt, instructions=_DO_STEP)))

        report = "".join(f"\n- {step}: {result}" for step, result in results)
        return await run.child("summary", skill=False, is_answer=True).ask(
            f"Original task: {task}{report}", instructions=_SUM_STEPS, output_type=run.output_type
        )


class ChecklistAgent(AgentBase[Output]):
    """Works through a checklist. The model reviews each item, and a failed one is retried once."""

    async def solve(self, run: Run, task: str) -> Any:
        items = await break_down(run, task, "items", self.config.plan_max_steps)

        results: list[tuple[str, str]] = []
        report = ""
        for item in items:
            worker, subject = run.child(item), f"Task: {task}\nCurrent item: {item}"
            prompt = _with_progress(subject, results)
            for _ in ("first try", "retry"):
                result = await worker.loop(prompt, instructions=_DO_ITEM)
                mark, feedback = await _review(worker, f"{subject}\nResult: {result}")
                if mark != "FAILED":
                    break
                prompt = f"That did not pass review. Feedback: {feedback}\nTry again: {item}"
            results.append((item, result))
            outcome = f"{mark}: {feedback}" if mark == "FAILED" else mark
            report += f"\n- [{outcome}] {item}: {result}"

        return await run.child("summary", is_answer=True).ask(
            f"Original task: {task}{report}", instructions=_SUM_ITEMS, output_type=run.output_type
        )


async def _review(run: Run, work: str) -> tuple[str, str]:
    reviewer = run.child("review", skill=False)
    verdict = await unless_unusable(reviewer.ask(work, instructions=_REVIEW, output_type=_VERDICT))
    if verdict is None:
        return "unchecked", ""  # a retry would repeat the item's side effects
    return "passed" if verdict["passed"] else "FAILED", verdict.get("feedback", "")


async def unless_unusable(question: Awaitable[Any]) -> Any:
    """Return the model's answer, or None if it gave no usable one. Other errors are raised."""
    try:
        return await question
    except ModelError as error:
        if error.fault != "unusable":
            raise
        return None


async def break_down(run: Run, task: str, noun: str, most: int) -> list[str]:
    """Ask the model to split a task into a list. If it gives none, return just the task."""
    planner = run.child("plan", history=True, skill=False)
    instructions = _BREAK_DOWN.format(noun=noun, most=most)
    reply = await unless_unusable(planner.ask(task, instructions=instructions, max_repairs=0))
    return read_list(reply or "", noun)[:most] or [task]


def read_list(reply: str, noun: str) -> list[str]:
    """Read a list from JSON in the reply, or else from its numbered or bulleted lines."""
    entries: list[Any] = _NUMBERED.findall(reply) or _BULLETED.findall(reply)
    wanted = {"type": "object", "properties": {noun: {"type": "array"}}, "required": [noun]}
    bare = {"type": "array", "items": {"type": "string"}}
    try:
        entries = OutputType(wanted).parse(reply)[noun]
    except ValueError:
        with contextlib.suppress(ValueError):
            entries = entries or OutputType(bare).parse(reply)
    return [text for entry in entries if (text := _text_of(entry).strip())]


def _text_of(entry: Any) -> str:
    if isinstance(entry, dict):
        return ": ".join(value for value in entry.values() if isinstance(value, str))
    return "" if entry is None else as_text(entry)


def _with_progress(subject: str, results: list[tuple[str, str]]) -> str:
    lines = (f"{number}. {part} => {result}" for number, (part, result) in enumerate(results, 1))
    return f"{subject}\nPrevious results:\n" + ("\n".join(lines) or "None")
