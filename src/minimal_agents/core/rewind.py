"""Rewinds a session's files and conversation together, and deletes sessions."""

from msgspec import Struct

from ..contracts import events as ev
from ..contracts.errors import ConfigError, StoreError
from ..contracts.store import Store
from ..log import views
from ..runtime.branches import log_rewind
from ..runtime.runner import Runner
from ..tools.builtin.files import snapshots
from ..tools.builtin.files.snapshots import Restoration
from ..tools.builtin.shell import jobs
from ..tools.schema import brief

_ONLY_CHANGE_FILES = ("write_file", "edit_file", "save_query")


class RewindReport(Struct, frozen=True):
    to: int  # the last event that is kept
    diff: str
    restored: list[str]
    kept: list[str]  # something else changed them later
    cannot_undo: list[str]


def rewind(runner: Runner, to: int | None, dry_run: bool) -> RewindReport:
    last = runner.state().seq
    events = ev.without_rewound(runner.store.read(runner.session))
    to = _target(events, to, runner.session)
    if dry_run:
        return _undo(events, to, dry_run)
    with runner.writing() as journal:
        if journal.state.seq != last:
            raise ConfigError(
                f"Session {runner.session!r} has just moved on. Look, and rewind again."
            )
        report = _undo(events, to, dry_run)
        log_rewind(journal, _event_for(events, report))
        return report


def _event_for(events: list[ev.Event], report: RewindReport) -> ev.Rewound:
    """Say which effects were undone, so that no other one is repeated without a person's word."""
    event, restored = ev.Rewound(report.to), not report.kept
    tools = {e.step: e.tool for e in events if isinstance(e, ev.ToolProposed)}
    for start in events:
        if isinstance(start, ev.ToolStarted) and start.effect and start.seq > report.to:
            if snapshots.changes_of(start.idempotency_key) is None:
                event.lasting.append(start.effect)
            elif restored and tools[start.step] in _ONLY_CHANGE_FILES:
                event.undone.append(start.effect)
    return event


def delete(store: Store, session: str) -> None:
    """Remove a session with its snapshots and jobs. What a fork inherited is its parent's."""
    try:
        events = store.read(session)
    except StoreError:  # a damaged session can be deleted too
        events = []
    store.delete(session)
    own = max((event.seq for event in events if isinstance(event, ev.Forked)), default=0)
    starts = [event for event in events[own:] if isinstance(event, ev.ToolStarted)]
    jobs.forget(start.idempotency_key for start in starts)
    snapshots.forget(start.idempotency_key for start in starts)
    for start in starts:
        if start.background:
            delete(store, start.background)


def _target(events: list[ev.Event], to: int | None, session: str) -> int:
    starts = [event.seq for event in events if isinstance(event, ev.RunStarted)]
    if not starts:
        raise ConfigError(f"Session {session!r} has nothing to rewind.")
    if to is None:
        return starts[-1] - 1
    if to != 0 and all(event.seq != to for event in events):
        raise ConfigError(
            f"Session {session!r} has no event {to}, or it was already rewound. "
            f"Choose another, from 0 to {events[-1].seq}."
        )
    last_run = views.runs(event for event in events if event.seq <= to)[-1:]
    running = [s.started for _, s in views.tool_calls(last_run) if s.started and not s.outcome]
    # There is no snapshot of the middle of a call, so a running call is undone completely.
    cut = [e.seq - 1 for e in running if snapshots.changes_of(e.idempotency_key)]
    return min([to, *cut])


def _undo(events: list[ev.Event], to: int, dry_run: bool) -> RewindReport:
    proposed = {step.key: call for call, step in views.tool_calls(views.runs(events))}
    delegating = {ev.parent_of(e.step) for e in events if isinstance(e, ev.ScopeOpened)}
    started = {e.idempotency_key: e for e in events if isinstance(e, ev.ToolStarted) and e.seq > to}
    changes, others = list[snapshots.Change](), []
    for key, event in started.items():
        if (recorded := snapshots.changes_of(key)) is not None:
            changes += recorded
        elif event.effect or not (event.reads_only or event.step in delegating):
            call = proposed[event.step]
            others.append(f"{call.tool}({brief(call.arguments, 200)}), event {event.seq}")
    plan = Restoration(changes)
    diff = plan.diff()
    if not dry_run:
        plan.apply()
    others += [f"{path}: {reason}" for path, reason in plan.lost.items()]
    return RewindReport(to, diff, [*map(str, plan.steps)], sorted(map(str, plan.kept)), others)
