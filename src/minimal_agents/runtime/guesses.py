"""The guard against guessed effects, for models that act on something before they look it up.

The model is first told to look. If it insists on an id that it has never seen, a person is asked.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..contracts.messages import Message
from ..contracts.text import as_text
from ..contracts.tools import ToolErrorCode, ToolResponse
from ..permission.policy import Verdict
from .call_context import CallContext, whole_transcript
from .call_step import ToolCallStep
from .repeats import is_guarded

GUESSED = "it is a guess: "  # starts the rule in the verdict on a call that this guard refuses
_NAMES_AN_ID = re.compile(r"(?:^|_)(?i:ids?)$|[a-z]I[Dd]s?$")
_EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+", re.ASCII)
_ESCAPES = re.compile(r'(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))+')
# The advice on invalid arguments shows an example, whose values are not real.
_EXAMPLE = re.compile(r'"code": "invalid_input", "suggestion": "(?:[^"\\]|\\.)*+"')


def judge(step: ToolCallStep, verdict: Verdict) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict on a call that the policy does not deny, and any refusal."""
    # A script takes its ids from its own calls. An agent's own code may take them from anywhere.
    if step.slot is None or not is_guarded(step):
        return verdict, None
    transcript = step.scope.state.transcript(step.scope.key)
    seen = transcript.messages[: transcript.first_result]  # all that the model had read
    guess = _unseen_id(step, seen)
    if guess and transcript.omitted:  # a checkpoint leaves out the summarised messages
        seen = whole_transcript(step.scope).messages[: transcript.first_result]
        guess = _unseen_id(step, seen)
    if guess:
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


def may_stop(step: ToolCallStep) -> bool:
    """Whether the guard would refuse this call, or ask about it, as things stand."""
    allowed = Verdict("allow", "")
    return judge(step, allowed)[0] != allowed


def _refused(reason: str, advice: str) -> tuple[Verdict, ToolResponse]:
    message = f"This call was not run: {reason}."
    refusal = ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
    return Verdict("deny", GUESSED + reason), refusal


def _was_told(reason: str, seen: Sequence[Message]) -> bool:
    quoted = as_text([reason])[2:-2]  # as it stands in a result's JSON
    return any(m.role == "tool" and quoted in m.content for m in seen)


def _unseen_id(step: ToolCallStep, seen: Sequence[Message]) -> tuple[str, str] | None:
    """Return the name and value of an id or an email address that nobody gave to the model."""
    values = list(_ids_in(step.call.arguments))
    if not values or any(message.images for message in seen):  # it may be in a picture
        return None
    for name, value in values:
        pattern = _as_a_whole(value)
        if not any(_holds(text, pattern) for text in _sources(step, seen, pattern)):
            return name, value
    return None


def _sources(
    step: ToolCallStep, seen: Sequence[Message], pattern: re.Pattern[str]
) -> Iterator[str]:
    """Yield the texts that can give the model an id. A summary cannot, since a model wrote it."""
    assert step.tool
    results: list[str] = []
    for message in reversed(seen):
        if message.role == "assistant":
            # A result that echoes its call's own id proves nothing. It may say "not found".
            if not any(_holds(as_text(call.arguments), pattern) for call in message.tool_calls):
                yield from results
            results = []
        elif message.role == "tool":
            results.append(_EXAMPLE.sub("", message.content))
        else:
            yield message.content
    state = step.scope.state
    yield state.transcript(step.scope.key).system
    yield step.tool.description
    yield as_text(step.tool.get_schema())
    # The user has read the earlier answers. After a handoff, the results behind them are gone.
    yield from (message.content for message in state.turns.messages)


def _as_a_whole(value: str) -> re.Pattern[str]:
    """Return a pattern that finds a value, but not as a part of a longer id or address."""
    pattern = rf"(?<![a-z0-9]){re.escape(value)}(?![a-z0-9])"
    if _EMAIL.fullmatch(value):
        pattern = rf"(?<![a-z0-9][._+-]){pattern}(?![.-][a-z0-9])"
    return re.compile(pattern, re.IGNORECASE)


def _holds(text: str, pattern: re.Pattern[str]) -> bool:
    """Search a text as it is and without its escapes. A result is JSON, and may quote JSON."""
    for _ in range(2):
        if pattern.search(text):
            return True
        if "\\" not in text:
            return False
        text = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    return bool(pattern.search(text))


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
