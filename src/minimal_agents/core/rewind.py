"""Rewinds a session's files and conversation together, and deletes sessions."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ..contracts import events as ev
from ..contracts.errors import ConfigError, StoreError
from ..contracts.store import Store
from ..log import views
from ..permission.policy import READS_ONLY
from ..runtime.branches import log_rewind
from ..runtime.runner import Runner
from ..tools.builtin.files import snapshots
from ..tools.builtin.files.restoration import Restoration
from ..tools.builtin.shell import jobs
from ..tools.schema import brief

_ONLY_CHANGE_FILES = ("write_file", "edit_file", "save_query")


class RewindReport(Struct, frozen=True):
    """What `session.rewind` did, or would do in a dry run."""

    to: int  # the seq of the last event that is kept
    diff: str  # the changes to the files, as a unified diff
    restored: list[str]  # the files that are put back
    # The files that are left as they are, because something else changed them later.
    kept: list[str]
    cannot_undo: list[str]  # the calls whose effects remain


class Rewind(NamedTuple):
    """A report, with the details that a summary for a person needs."""

    report: RewindReport
    files: Restoration
    diffs: dict[Path, str]
    lasting: list[tuple[ev.ToolProposed, bool]]  # each call, and whether its files are put back


def rewind(runner: Runner, to: int | None, dry_run: bool) -> RewindReport:
    return rewind_in_detail(runner, to, dry_run).report


def rewind_in_detail(runner: Runner, to: int | None, dry_run: bool) -> Rewind:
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
        done = _undo(events, to, dry_run)
        log_rewind(journal, _event_for(events, done.report))
        return done


def _event_for(events: list[ev.Event], report: RewindReport) -> ev.Rewound:
    """Say which effects were undone, so that no other one is repeated without a person's word."""
    event, restored = ev.Rewound(report.to), not report.kept
    tools = {e.step: e.tool for e in events if isinstance(e, ev.ToolProposed)}
    for start in events:
        if isinstance(start, ev.ToolStarted) and start.effect and start.seq > report.to:
            key = start.idempotency_key
            if snapshots.changes_of(key) is None or snapshots.reached_outside(key):
                event.not_undone.append(start.effect)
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


def _undo(events: list[ev.Event], to: int, dry_run: bool) -> Rewind:
    proposed = {step.key: call for call, step in views.tool_calls(views.runs(events))}
    delegating = {ev.parent_of(e.step) for e in events if isinstance(e, ev.ScopeOpened)}
    started = {e.idempotency_key: e for e in events if isinstance(e, ev.ToolStarted) and e.seq > to}
    reading = {e.step for e in events if isinstance(e, ev.ToolJudged) and e.rule == READS_ONLY}
    changes, others, lasting = list[snapshots.Change](), [], []
    for key, event in started.items():
        recorded = snapshots.changes_of(key)
        changes += recorded or ()
        harmless = not event.effect and (event.reads_only or event.step in delegating)
        call = proposed.get(event.step)
        if call and call.tool == "run_command" and event.step in reading:
            harmless = True  # a job with access="read" is unsafe to repeat, but changes nothing
        if snapshots.reached_outside(key) or (recorded is None and not harmless):
            call = proposed[event.step]
            lasting.append((call, recorded is not None))
            part = "" if recorded is None else ": what it did to .git or outside the workspace"
            others.append(f"{call.tool}({brief(call.arguments, 200)}), event {event.seq}{part}")
    plan = Restoration(changes)
    diffs = plan.diffs()
    if not dry_run:
        plan.apply()
    others += [f"{path}: {reason}" for path, reason in plan.lost.items()]
    restored, kept = [*map(str, plan.steps)], sorted(map(str, plan.kept))
    report = RewindReport(to, "".join(diffs.values()), restored, kept, others)
    return Rewind(report, plan, diffs, lasting)
