"""What a running tool is given."""

from typing import Any

from ..context.projection import HISTORY, as_history
from ..context.tokens import estimate
from ..contracts.messages import Message
from ..tools.results import to_plain
from .asking import Prompt
from .inference import guard, infer
from .scope import Scope


class CallContext:
    """The `ToolContext` of one call. Steps that the tool takes are numbered under the call."""

    def __init__(self, scope: Scope, idempotency_key: str) -> None:
        self.scope = scope
        self.session = scope.journal.session
        self.idempotency_key = idempotency_key
        self.notes: dict[str, Any] = {}  # logged with the result, since tools run on other threads

    def note(self, key: str, value: Any) -> None:
        self.notes[key] = to_plain(value)

    def noted(self, key: str) -> Any:
        return self.notes[key] if key in self.notes else self.scope.state.notes.get(key)

    def artifact(self, name: str) -> str | None:
        if (caller := self.scope.parent) and name.startswith(HISTORY):
            transcript = caller.state.transcript(caller.key, caller.keeps_messages)
            # Not the latest reply: a search would find its own call.
            return as_history(transcript.messages[: max(transcript.first_result - 1, 0)], name)
        return self.scope.journal.store.get_artifact(self.session, name)

    def fits(self, text: str) -> bool:
        """Whether a result with this text, and a line more, would reach the model whole."""
        window = self.scope.parent and self.scope.parent.window
        return not window or len(text) <= 400 or estimate(text) + 50 <= window // 4

    async def ask(self, prompt: str) -> str:
        key, request = self.scope.next_key(), Prompt([Message("user", prompt)], own=True)
        guard(self.scope, key, request)
        return (await infer(self.scope, key, request)).content
