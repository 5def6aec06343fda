"""Checks whether a tool result in a session supports a proposed memory."""

import re
from collections.abc import Sequence

from ..context.excerpts import whole_text
from ..contracts import events as ev
from ..contracts.text import as_text
from ..log import views
from ..search import is_filler, terms

_MIN_TERMS = 2
_SECOND_HAND = ("remember", "recall", "read_artifact")
_MEANINGFUL = ("to", "from", "or")  # search ignores these, but they change a statement
_NUMBER = re.compile(r"((?<![\w.])-\d+(?:[.,]\d+)*|\d+(?:[.,]\d+)+)")
_CLAUSE_END = re.compile(r"[.!?;]\s|[。！？；，]")
_DENIAL = re.compile(
    r"\b(?:not?|never|cannot|false|without)\b|n['’]t\b|!=|[不没无未非勿禁]", re.IGNORECASE
)


def is_supported(statement: str, runs: Sequence[views.RunView]) -> bool:
    """Whether a tool result has the statement's words, in order, with only filler words between.

    A result does not count once the model has written those words into a call, because a tool may
    only echo them. Neither does a result that came from memory or from another model.
    """
    claim = _words(statement)
    if len(claim.split()) < _MIN_TERMS:
        return False
    echoes = [
        call.seq
        for call, _ in views.tool_calls(runs)
        if call.tool not in _SECOND_HAND
        and any(claim in _words(as_text(value)) for value in call.arguments.values())
    ]
    used_a_model = {
        ev.parent_of(step.key)
        for run in runs
        for step in run.steps
        if isinstance(step.opened, ev.ModelAsked | ev.ScopeOpened)
    }
    return any(
        claim in _words(line) and not _denies(line, statement)
        for call, finished in views.successful_calls(runs)
        if call.tool not in _SECOND_HAND and call.step not in used_a_model
        if not echoes or finished.seq < echoes[0]
        for line in whole_text(finished.response).splitlines()
    )


def _denies(line: str, statement: str) -> bool:
    """Whether the matching clause has a negation, such as "not", that the statement omits."""
    claim = _words(statement)
    clause = next((part for part in _CLAUSE_END.split(line) if claim in _words(part)), line)
    return len(_DENIAL.findall(clause)) > len(_DENIAL.findall(statement))


def _words(text: str) -> str:
    """Normalise text to its words. Numbers stay whole, so that -500 and 1,500 do not match 500."""
    words: list[str] = []
    for position, part in enumerate(_NUMBER.split(text)):
        words += [part] if position % 2 else terms(part)
    return f" {' '.join(word for word in words if word in _MEANINGFUL or not is_filler(word))} "
