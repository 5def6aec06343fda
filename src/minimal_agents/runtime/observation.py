"""Shapes a call's result for whoever will read it, and commits it."""

import hashlib
import sys

from msgspec.structs import replace

from ..context.excerpts import excerpt, whole_text
from ..context.tokens import clip
from ..contracts import events as ev
from ..contracts.text import clean
from ..contracts.tools import ToolResponse
from ..log.loop_detection import WARNING
from ..tools.base import Tool
from .attempt import Attempt
from .menu import HAS_ARTIFACTS

_LEAST_ROOM = 600  # characters, however small the window
_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_CHECK_FIRST = {"retryable": False, "suggestion": "Check whether it took effect before you go on."}


def finish(attempt: Attempt, response: ToolResponse, unknown: bool = False) -> ToolResponse:
    if unknown:
        info = {**(response.error_info or {}), **_CHECK_FIRST}
        response = replace(response, text=f"{response.text} {_UNKNOWN}", error_info=info)
    if attempt.tool and attempt.tool.untrusted and attempt.step.started:
        attempt.mark_untrusted()
    artifact, polling = "", bool(attempt.tool and attempt.tool.polling)
    if attempt.proposal.by == "model":
        response, artifact = _fit(attempt, response)
        if attempt.scope.tally.repeats.is_repeat(attempt.proposal, response):
            response = replace(response, warning=WARNING)
    finished = ev.ToolFinished(response, artifact, unknown, polling, step=attempt.key)
    finished = attempt.journal.add(finished)
    attempt.journal.commit()
    return finished.response


def _fit(attempt: Attempt, response: ToolResponse) -> tuple[ToolResponse, str]:
    """Cut a result to the tool's budget, and keep the whole as an artifact."""
    journal, room = attempt.journal, (attempt.tool or Tool).max_output
    message, window = response.to_message(), attempt.scope.window
    whole_or_nothing = room == sys.maxsize or (attempt.tool and attempt.tool.lasting)
    if window and len(message) > window // 4 and not whole_or_nothing:
        room = min(room, max(len(clip(message, window // 4)), _LEAST_ROOM))
    if len(message) <= room:
        return response, ""
    whole = clean(whole_text(response))
    artifact = f"result-{hashlib.sha256(whole.encode()).hexdigest()[:10]}"
    with journal.storing():
        journal.store.put_artifact(journal.session, artifact, whole)
    attempt.scope.note(HAS_ARTIFACTS, True)
    return excerpt(response, whole, artifact, room), artifact
