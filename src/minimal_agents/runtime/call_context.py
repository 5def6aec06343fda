"""What a running tool is given, to reach its session and take steps of its own."""

import asyncio
import copy
from collections.abc import Mapping
from typing import Any

from ..context.builder import Prompt
from ..context.compaction import HISTORY, as_history
from ..context.tokens import estimate
from ..contracts.messages import Message
from ..log.state import State
from ..log.transcript import Transcript
from ..log.variables import (
    Variables,
    key_of_note,
)
from ..tools.delegation import Delegation
from ..tools.results import to_plain
from . import inbox
from .call_step import ToolCallStep
from .model_call import call_model
from .scope import Scope


def whole_transcript(scope: Scope, replaced: bool = False) -> Transcript:
    """Return a scope's transcript, with the messages that a checkpoint has left out."""
    transcript, journal = scope.state.transcript(scope.key, replaced), scope.journal
    if not transcript.omitted:
        return transcript
    state = State().fold(journal.store.read(journal.session), journal.session)
    return state.transcript(scope.key, replaced)


class CallContext:
    """The `ToolContext` of one call. The steps that the tool takes are numbered inside the call."""

    def __init__(self, step: ToolCallStep) -> None:
        self._step, self.scope = step, step.scope.inner(step.key)
        if not isinstance(step.tool, Delegation):
            self.scope.call_lock = asyncio.Lock()  # this call may hold the outer lock
        call = self.scope.state.run.started.call
        self.session = call.session if call else step.scope.journal.session
        self._noted: dict[str, Any] = {}  # logged with the result, since tools run on other threads

    @property
    def idempotency_key(self) -> str:
        started = self._step.logged.started
        return started.idempotency_key if started else ""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return copy.deepcopy(self.scope.state.metadata)

    @property
    def deps(self) -> Any:
        return self.scope.deps

    def note(self, key: str, value: Any) -> None:
        self._noted[key_of_note(key)] = to_plain(value)

    def noted(self, key: str) -> Any:
        notes, stored = self.scope.state.notes, key_of_note(key)
        if stored in self._noted:
            return self._noted[stored]
        return notes.get(stored, notes.get(key))  # the first release used the key as it was

    def artifact(self, name: str) -> str | None:
        caller = self._step.scope
        if not name.startswith(HISTORY):
            return caller.journal.store.get_artifact(self.session, name)
        replaced = bool(caller.last_prompt and caller.last_prompt.replaces)
        transcript = caller.state.transcript(caller.key, replaced)
        end = max(transcript.first_result - 1, 0)  # or a search would find its own call
        return as_history(whole_transcript(caller, replaced).messages[:end], name)

    async def ask(self, prompt: str) -> str:
        question = Prompt(self.scope.spec.model, [Message("user", prompt)], replaces=True)
        return (await call_model(self.scope, question, extra_turns=1)).content

    # For the runtime's own tools.

    def script_steps(self) -> Any:
        return self.scope.execution.script_steps(self._step, self.scope)

    def notify(self, text: str, *, key: str) -> None:
        journal = self.scope.journal
        inbox.notify(journal.store, journal.session, journal.state, text, key)

    @property
    def variables(self) -> Variables:
        return self.scope.state.variables

    def set_variable(self, key: str, value: Any) -> None:
        self._noted[key] = value

    def fits(self, text: str) -> bool:
        """Whether a result with this text, and one more line, would reach the model whole."""
        window = self._step.window
        return not window or len(text) <= 400 or estimate(text) + 50 <= window // 4

    def log_notes(self) -> None:
        for key, value in self._noted.items():
            self._step.scope.note(key, value)
