"""Runs today's code over yesterday's log, with no model and no effect."""

from collections.abc import Awaitable, Callable, Sequence

from ..contracts import events as ev
from ..contracts.store import Store
from ..contracts.text import clean
from ..log.state import State
from .driver import Outcome, advance
from .journal import Journal
from .session_log import fold, halts_explained


async def replay(
    store: Store,
    session: str,
    events: Sequence[ev.Event],
    work: Callable[[Journal], Awaitable[Outcome]],
) -> None:
    """Raise `LogMismatch` at the first step that differs."""
    events = ev.without_rewound(events)
    starts = [i for i, event in enumerate(events) if isinstance(event, ev.RunStarted)]
    state = State()
    for start, end in zip(starts, [*starts[1:], len(events)], strict=True):
        fold(state, events[start:end], session)
        journal = Journal(store, session, state, strict=True)
        with halts_explained(journal):
            outcome = await advance(journal, work)
            _compare(journal, outcome)


def _compare(journal: Journal, outcome: Outcome) -> None:
    run = journal.state.run
    if run.ended and (run.finished or outcome.status == "failed"):
        was, now = (run.ended.status, run.ended.text), (outcome.status, clean(outcome.text))
        if was != now:
            detail = f"the run ended {was[0]} with {was[1]!r:.300}, and now {now[0]} with "
            journal.mismatch(run.started.step, f"{detail}{now[1]!r:.300}")
