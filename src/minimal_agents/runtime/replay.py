"""Runs today's code over a log, with no model and no effect."""

from ..context.builder import RequestBuilder
from ..contracts import events as ev
from ..contracts.text import clean
from ..log.journal import ReplayJournal
from ..log.state import State
from ..stores.nonblocking import off_loop
from .runner import Runner
from .scope import Execution


async def replay(runner: Runner) -> None:
    """Raise `LogMismatch` at the first step that differs from the log."""
    runner.require(await runner.refresh())
    events, state = ev.without_rewound(await off_loop(runner.store.read, runner.session)), State()
    starts = [i for i, event in enumerate(events) if isinstance(event, ev.RunStarted)]
    for start, end in zip(starts, [*starts[1:], len(events)], strict=False):
        run = state.fold(events[start:end], runner.session).run
        journal = ReplayJournal(runner.store, runner.session, state)
        with journal.closing():
            outcome = await runner.run_once(Execution(journal, RequestBuilder()))
            was, status, text = run.ended, outcome.status, clean(outcome.text)
            must_match = run.finished or status == "failed"
            if was and must_match and (was.status, was.text) != (status, text):
                detail = f"the run ended {was.status} with {was.text!r:.300}, and now {status}"
                journal.mismatch(run.started.step, f"{detail} with {text!r:.300}")
