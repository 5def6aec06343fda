"""Whether a session's log bears a statement out."""

from collections.abc import Sequence

from ..context.excerpts import whole_text
from ..contracts import events as ev
from ..contracts.observation import as_text
from ..search import is_filler, terms

_LEAST_TERMS = 2


def backs(events: Sequence[ev.Event], statement: str) -> bool:
    """A tool's result has its words, in order and with none between, filler words aside.

    Words that the model first wrote into a call may only be its own echo, and prove nothing.
    Nor does what memory or another model said.
    """
    claim = _words(statement)
    if len(claim.split()) < _LEAST_TERMS:
        return False
    hearsay = {
        ev.parent_of(e.step) for e in events if isinstance(e, ev.ModelAsked | ev.ScopeOpened)
    }
    for event in events:
        if isinstance(event, ev.ToolProposed):
            if event.tool in ("remember", "recall", "read_artifact"):
                hearsay.add(event.step)
            elif any(claim in _words(as_text(value)) for value in event.arguments.values()):
                return False
        elif isinstance(event, ev.ToolFinished) and event.step not in hearsay:
            lines = whole_text(event.response).splitlines() if event.response.ok else ()
            if any(claim in _words(line) for line in lines):
                return True
    return False


def _words(text: str) -> str:
    return f" {' '.join(term for term in terms(text) if not is_filler(term))} "
