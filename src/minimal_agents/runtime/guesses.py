"""The guard against guessed effects, for models that act on something before they look it up.

The model is first told to look. If it insists on an id that it has never seen, a person is asked.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..contracts.messages import Message
from ..contracts.text import as_text
from ..contracts.tools import ToolErrorCode, ToolResponse
from ..permission.policy import Verdict
from .call_context import CallContext
from .call_step import ToolCallStep
from .repeats import is_guarded

GUESSED = "it is a guess: "  # starts the rule in the verdict on a call that this guard refuses
_NAMES_AN_ID = re.compile(r"(?:^|_)(?i:ids?)$|[a-z]I[Dd]s?$")
_EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+", re.ASCII)
_FAILED = '{"status": "error"'


def judge(step: ToolCallStep, verdict: Verdict) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict on a call that the policy does not deny, and any refusal."""
    if step.slot is None or not is_guarded(step):  # a script takes its ids from its own calls
        return verdict, None
    transcript = step.scope.state.transcript(step.scope.key)
    seen = transcript.messages[: transcript.first_result]  # all that the model had read
    if guess := _unseen_id(step, seen):
        # The value is not quoted back, because a small model would copy it into its next call.
        reason = f"the value of {guess[0]} is nowhere in the conversation"
        earlier = (_ids_in(call.arguments) for message in seen for call in message.tool_calls)
        if not (_was_told(reason, seen) and any(guess in ids for ids in earlier)):
            return _refused(reason, "Do not guess. Look up the real value with another tool first.")
        also = f"; {verdict.rule}" if verdict.action == "ask" else ""
        return Verdict("ask", f"{reason}, so it may be invented{also}"), None
    unread = getattr(step.tool, "unread_file", None)
    if unread and (path := unread(step.meaning, CallContext(step))):
        reason = f"{path} exists, and you have not read it"
        if not _was_told(reason, seen):
            return _refused(reason, "Read it first, so that none of its text is lost.")
    return verdict, None


def _refused(reason: str, advice: str) -> tuple[Verdict, ToolResponse]:
    message = f"This call was not run: {reason}."
    refusal = ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
    return Verdict("deny", GUESSED + reason), refusal


def _was_told(reason: str, seen: Sequence[Message]) -> bool:
    quoted = as_text([reason])[2:-2]  # as it stands in a result's JSON
    return any(m.role == "tool" and quoted in m.content for m in seen)


def _unseen_id(step: ToolCallStep, seen: Sequence[Message]) -> tuple[str, str] | None:
    """Return the name and value of an id or an email address that nobody gave to the model."""
    assert step.tool
    values = list(_ids_in(step.call.arguments))
    if not values or any(message.images for message in seen):  # it may be in a picture
        return None
    transcript = step.scope.state.transcript(step.scope.key)
    given = [
        transcript.system,
        transcript.compaction.summary if transcript.compaction else "",
        step.tool.description,
        as_text(step.tool.get_schema()),
        *(m.content for m in seen if m.role != "assistant" and not m.content.startswith(_FAILED)),
    ]
    text = re.sub(r"\\+[nrt]", " ", "\n".join(given))
    for name, value in values:
        if not re.search(rf"(?<![a-z0-9]){re.escape(value)}(?![a-z0-9])", text, re.IGNORECASE):
            return name, value
    return None


def _ids_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _ids_in(part, key)
    elif isinstance(value, list):
        for part in value:
            yield from _ids_in(part, name)
    elif type(value) in (str, int):
        text = str(value).strip()
        if text and (_NAMES_AN_ID.search(name) or _EMAIL.fullmatch(text)):
            yield name, text
