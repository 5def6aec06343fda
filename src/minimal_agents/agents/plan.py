"""Make a plan, run each step in a fresh tool loop, then summarise."""

from typing import Any

from ..core.agent_base import AgentBase
from ..runtime.run import Run
from .breakdown import break_down, progress

_STEP = "Task: {task}\nCurrent step ({number}/{count}): {step}\nPrevious results:\n{previous}"
_DO = "Do only the current step, and report its result."
_SUMMARISE = "Answer the original task from the results of its steps."


class PlanAndExecuteAgent(AgentBase):
    """Has the model write a plan, runs each step in a fresh tool loop, then summarises.

    A skill applies only to the first step, unless `skill_for_all_steps`.
    """

    def __init__(self, *args: Any, skill_for_all_steps: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.skill_for_all_steps = skill_for_all_steps

    async def solve(self, run: Run, task: str) -> Any:
        steps = await break_down(run, task, "steps", self.config.plan_max_steps)

        results: list[tuple[str, str]] = []
        for number, step in enumerate(steps, 1):
            worker = run.child(step, skill=number == 1 or self.skill_for_all_steps)
            prompt = _STEP.format(
                task=task, number=number, count=len(steps), step=step, previous=progress(results)
            )
            results.append((step, await worker.loop(prompt, instructions=_DO)))

        report = "".join(f"\n- {step}: {result}" for step, result in results)
        return await run.child("summary", skill=False).ask(
            f"Original task: {task}{report}", instructions=_SUMMARISE, output_type=run.output_type
        )
