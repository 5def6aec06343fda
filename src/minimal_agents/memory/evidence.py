"""Whether a session's log bears a statement out."""

import re
from collections.abc import Sequence

from ..context.excerpts import whole_text
from ..contracts import events as ev
from ..contracts.text import as_text
from ..search import is_filler, terms

_LEAST_TERMS = 2
_TELLING = ("to", "from", "or")  # filler to a search, but not to a statement
_NUMBER = re.compile(r"((?<![\w.])-\d+(?:[.,]\d+)*|\d+(?:[.,]\d+)+)")
_CLAUSE_END = re.compile(r"[.!?;]\s|[。！？；，]")
_DENIAL = re.compile(
    r"\b(?:not?|never|cannot|false|without)\b|n['’]t\b|!=|[不没无未非勿禁]", re.IGNORECASE
)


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
            if any(claim in _words(line) and not _denies(line, statement) for line in lines):
                return True
    return False


def _denies(line: str, statement: str) -> bool:
    """The clause that has the statement's words also has a "not" that the statement dropped."""
    claim = _words(statement)
    clause = next((part for part in _CLAUSE_END.split(line) if claim in _words(part)), line)
    return len(_DENIAL.findall(clause)) > len(_DENIAL.findall(statement))


def _words(text: str) -> str:
    """A number stays whole, or -500 and 1,500 would both bear out 500."""
    words: list[str] = []
    for position, part in enumerate(_NUMBER.split(text)):
        words += [part] if position % 2 else terms(part)
    return f" {' '.join(word for word in words if word in _TELLING or not is_filler(word))} "
