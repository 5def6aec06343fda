"""List what must be done, do and review each item, retry a failed one once, then summarise."""

from typing import Any

from ..contracts.errors import ModelError
from ..core.agent_base import AgentBase
from ..runtime.run import Run
from .breakdown import break_down, progress

_DO = "Do only the current item, and report its result."
_REVIEW = "Judge whether the result completes the item. If not, say in the feedback what to fix."
_SUMMARISE = "Answer the original task from its checklist. Say plainly which items still failed."
_VERDICT = {
    "type": "object",
    "properties": {"passed": {"type": "boolean"}, "feedback": {"type": "string"}},
    "required": ["passed"],
}


class ChecklistAgent(AgentBase):
    """Works through a checklist. The model reviews each item, and a failed one is retried once."""

    async def solve(self, run: Run, task: str) -> Any:
        items = await break_down(run, task, "items", self.config.plan_max_steps)

        results: list[tuple[str, str]] = []
        report = ""
        for item in items:
            worker, subject = run.child(item), f"Task: {task}\nCurrent item: {item}"
            prompt = f"{subject}\nPrevious results:\n{progress(results)}"
            for _ in ("first try", "retry"):
                result = await worker.loop(prompt, instructions=_DO)
                mark, feedback = await _review(worker, f"{subject}\nResult: {result}")
                if mark != "FAILED":
                    break
                prompt = f"That did not pass review. Feedback: {feedback}\nTry again: {item}"
            results.append((item, result))
            report += (
                f"\n- [{f'{mark}: {feedback}' if mark == 'FAILED' else mark}] {item}: {result}"
            )

        return await run.child("summary").ask(
            f"Original task: {task}{report}", instructions=_SUMMARISE, output_type=run.output_type
        )


async def _review(run: Run, work: str) -> tuple[str, str]:
    reviewer = run.child("review", skill=False)
    try:
        verdict = await reviewer.ask(work, instructions=_REVIEW, output_type=_VERDICT)
    except ModelError as error:
        if error.fault != "unusable":
            raise
        return "unchecked", ""  # no reason to do the item, and its effects, again
    return "passed" if verdict["passed"] else "FAILED", verdict.get("feedback", "")
