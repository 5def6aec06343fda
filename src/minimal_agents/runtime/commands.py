"""The commands that a session takes, and the events that start, resume and end a run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from ..context.builder import shared_prefix
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.messages import Message
from ..contracts.text import clean
from ..log import checkpoint
from ..log.journal import Journal
from ..log.state import State, digest, resume_key, start_key
from ..stores.nonblocking import off_loop
from ..tools.results import report
from . import background
from .answers import Answer, event_for
from .run import Outcome
from .waits import describe_waits

CANCELLED = Outcome("cancelled", "The run was cancelled.")


@dataclass(frozen=True)
class Start:
    """The command that starts a run."""

    text: str
    options: Mapping[str, Any] = field(default_factory=dict)
    key: str = ""  # an idempotency key: a second command that has it starts nothing
    history: list[Message] | None = None  # replaces the conversation so far
    # What the previous run may be, if it has not ended or waits for a person. "waiting" cancels
    # its questions, and allows "interrupted" too. A submitted run that no worker has begun yet
    # looks like an interrupted one, so a server allows only "ended".
    previous: Literal["ended", "interrupted", "waiting"] = "ended"
    is_script: bool = False  # the text is a script, which runs with no model

    @property
    def stored_key(self) -> str:
        """The idempotency key, as `State.keys` and the inbox have it."""
        return start_key(clean(self.key))


@dataclass(frozen=True)
class Resume:
    """The command that goes on with the latest run, with a person's answer or without one."""

    answer: Answer | None = None
    key: str = ""  # an idempotency key: a second command that has it changes nothing

    @property
    def stored_key(self) -> str:
        """The idempotency key, as `State.keys` has it."""
        return resume_key(clean(self.key))


Command = Start | Resume


def run_of_repeat(command: Command, state: State) -> int | None:
    """If a command with this idempotency key is already logged, return the seq of its run."""
    what = "input" if isinstance(command, Start) else "answer"
    if not (earlier := command.key and state.keys.get(command.stored_key)):
        return None
    if earlier[1] != _digest_of(command):
        raise ConfigError(
            f"The idempotency key {command.key!r} was already used for another {what}."
        )
    return earlier[0]


def _digest_of(command: Command) -> str:
    return digest(clean(command.text if isinstance(command, Start) else repr(command.answer)))


async def log_start(journal: Journal, start: Start, started: ev.RunStarted) -> None:
    """Commit the start of a run, or raise if the previous run is in its way."""
    state, run = journal.state, journal.state.run
    if start.previous == "ended" and (state.is_open or run.is_waiting):
        raise SessionBusy(
            f"Session {journal.session!r} has a run under way. Wait for it, answer its "
            "question, or cancel it."
        )
    # A turn that was stopped stays in the history. One that raised an error in `agent.run`
    # does not, and leaves the conversation too, unless the model must know what it has done.
    unfinished = bool(run.started.seq) and not run.finished
    stopped = run.ended is None or run.ended.status == "cancelled"
    keep = unfinished and (stopped or start.history is None)
    drop = unfinished and not keep and not any(step.started for step in run.steps.values())
    if run.is_waiting and start.previous == "waiting":
        log_cancel(journal)
    if run.is_waiting:
        what = "a person" if run.pending else "a signal or a time"
        raise ConfigError(
            f"Session {journal.session!r} is waiting for {what}: {describe_waits(run)} "
            'Answer or cancel that first, or send with when_busy="queue".'
        )
    if state.seq:
        if started.metadata != state.metadata:  # another sender began the session meanwhile
            raise other_metadata(journal.session)
        started = replace(started, metadata={})
    history = start.history
    if history is not None and not drop and history == state.turns.messages:
        history = None
    step = str(int(run.started.step) + 1)
    journal.add(replace(started, history=history, keeps_unfinished=keep, step=step))
    await journal.commit()
    if state.seq >= state.checkpointed + checkpoint.INTERVAL:
        state.checkpointed = state.seq
        with contextlib.suppress(StoreError):  # it is only a cache
            await off_loop(journal.store.put_checkpoint, journal.session, checkpoint.dump(state))


def log_resume(journal: Journal, resume: Resume, seen: int, settings: dict[str, Any]) -> None:
    """Add a resume, with its answer to a question that was asked up to the event `seen`."""
    run, answer = journal.state.run, resume.answer
    answered = [event_for(answer, journal.state, seen, journal.session)] if answer else []
    if not run.started.seq:
        raise ConfigError(f"Session {journal.session!r} was rewound to its start. Send a message.")
    if not run.finished:
        request = _digest_of(resume) if resume.key else ""
        journal.add(ev.RunResumed(settings, resume.key, request, step=run.started.step))
    for event in answered:
        journal.add(event)


def log_cancel(journal: Journal) -> None:
    if journal.state.run.started.seq and not journal.state.run.finished:
        report_to_caller(journal, "cancelled")
        log_end(journal, CANCELLED)


def report_to_caller(journal: Journal, status: ev.Status) -> None:
    """If the run is a background call, send its outcome to the session that made the call."""
    if journal.state.run.started.call:
        background.report(journal.store, journal.session, journal.state, status)


def log_end(journal: Journal, outcome: Outcome, partial: str = "") -> None:
    step = journal.state.run.started.step
    ended = ev.RunEnded(
        outcome.status, outcome.text, partial=partial, output=outcome.output, step=step
    )
    if outcome.status == "cancelled" and (calls := _with_unknown_outcome(journal.state)):
        warning = f"These calls had started, and may have taken effect: {', '.join(calls[-20:])}."
        ended = replace(ended, text=f"{ended.text} {warning}")
    if outcome.error and not isinstance(outcome.error, AgentError):
        ended = replace(ended, traceback=report(outcome.error, "An agent raised an exception"))
    if outcome.history is not None:
        keep = shared_prefix(journal.state.turns.messages, outcome.history)
        ended = replace(ended, keep=keep, turn=outcome.history[keep:])
    journal.add(ended)


def _with_unknown_outcome(state: State) -> list[str]:
    """Describe the latest run's unsafe calls that have no known result."""
    calls = []
    for step in state.run.steps.values():
        call, started = step.opened, step.started
        if started and state.unknown_effects.get(started.effect) == started.attempt:
            assert isinstance(call, ev.ToolProposed)
            arguments = call.arguments | (step.approval.arguments if step.approval else {})
            calls.append(f"{call.tool}({arguments!s:.200})")
    return calls


def other_metadata(session: str) -> ConfigError:
    return ConfigError(
        f"Session {session!r} was begun with other metadata, which cannot change. Use another id."
    )
