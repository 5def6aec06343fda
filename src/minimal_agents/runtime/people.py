"""Questions for a person. They outlive the process, and resuming never answers one."""

from ..contracts import events as ev
from .journal import Suspended
from .scope import Scope


def answer_to(scope: Scope, question: ev.HumanAsked) -> ev.HumanAnswered:
    """The logged answer. Without one, ask if that is not done yet, and suspend."""
    step = scope.state.run.steps.get(question.step)
    if step and step.answer is not None:
        return step.answer
    if not (step and step.question) and not scope.journal.strict:
        scope.journal.add(question)
        scope.journal.commit()
    raise Suspended
