"""The two ways to go on from an earlier event: in a new session, or in the same one."""

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..log.journal import Journal
from ..log.state import State
from .gates import unknown_outcome
from .runner import Runner


def fork(parent: Runner, at: int | None, session: str) -> None:
    """Copy the events up to number `at`, and their artifacts, into a new session."""
    store, name = parent.store, parent.session
    partial, events = parent.partial_text() if at is None else "", store.read(name)
    if not events:
        raise ConfigError(f"Session {name!r} is empty, so there is nothing to fork.")
    if at is not None and not 1 <= at <= len(events):
        raise ConfigError(f"Session {name!r} has events 1 to {len(events)}; cannot fork at {at}.")
    with Runner(store, session).writing() as journal:
        if journal.state.seq:
            raise ConfigError(f"Session {session!r} already exists; choose another name.")
        for event in events[:at]:
            if isinstance(event, ev.ToolFinished) and event.artifact:
                journal.add_artifact(event.artifact, store.get_artifact(name, event.artifact) or "")
        journal.copy(events[:at])
        journal.add(ev.Forked(name, partial))


def log_rewind(journal: Journal, rewound: ev.Rewound) -> None:
    """Log a rewind. A question that is open again gets a new seq, which no old answer names."""
    events = [*journal.store.read(journal.session), journal.add(rewound)]
    journal.state = State().fold(events, journal.session)
    undone = (e for e in events[rewound.to :] if isinstance(e, ev.ToolStarted))
    ran = {e.step for e in undone if e.effect in journal.state.unknown_effects}
    for asked in journal.state.run.pending:
        if asked.kind == "approval" and asked.step in ran:
            question = unknown_outcome(asked.tool, "It was already started before the rewind")
            asked = replace(asked, kind="unknown_outcome", question=question)
        journal.add(asked)
