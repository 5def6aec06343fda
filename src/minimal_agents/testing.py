"""Test your own agent: replay a recorded run, or crash it at every step and resume it."""

import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .context.builder import RequestBuilder
from .contracts import events as ev
from .contracts.errors import ConfigError, LogMismatch, StoreError
from .contracts.messages import LLMResponse
from .contracts.model import Model, Request
from .contracts.store import Entry
from .contracts.tools import ToolContext, ToolResponse
from .core import AgentBase, Session
from .core.session import runner_of
from .decoding import decode
from .log.journal import Journal
from .runtime.answers import Answer
from .runtime.commands import Resume, Start
from .runtime.runner import Runner
from .runtime.scope import Execution, Scope, leave_to_a_worker
from .stores.codec import decode_log, encode
from .stores.sqlite.store import SQLiteStore
from .threads import block_on
from .tools.base import Tool

__all__ = ["CrashReport", "assert_replays", "crash_everywhere", "save_recording"]

_CONVERSATION = "crash-test"
_Place = tuple[str, int]  # of an event: its session's label, and its seq


def save_recording(session: Session, path: str | os.PathLike[str]) -> None:
    """Write the log as JSON Lines, as `minimal-agents show ID --json` prints it."""
    Path(path).write_text("".join(f"{encode(e)}\n" for e in session.events()), "utf-8")


def assert_replays(agent: AgentBase[Any], recording: str | os.PathLike[str]) -> None:
    """Fail at the first step where the agent differs. No model is called and no tool runs."""
    __tracebackhide__ = True
    name, store = str(recording), SQLiteStore()
    try:
        decoded = decode(Path(recording).read_bytes())  # PowerShell's `>` writes UTF-16
    except OSError as error:
        raise ConfigError(f"Cannot read the recording {name}: {error}.") from error
    if decoded is None:
        raise ConfigError(f"Cannot read the recording {name}: it is not text.")
    events = decode_log(name, [line for line in decoded.text.split("\n") if line.strip()], 0, 1)
    store.acquire(name)
    store.append(name, events)
    try:
        block_on(Session(agent, name, store).replay())
    except LogMismatch as mismatch:
        raise AssertionError(str(mismatch)) from None


@dataclass
class CrashReport:
    """What `crash_everywhere` found. Each entry of a list says what happened, after which crash."""

    cuts: int = 0  # how many crashes were tried
    unknown_outcomes: int = 0  # how often a person was asked whether to run a call again
    # The effects that happened more often than in the run with no crash.
    repeated_effects: list[str] = field(default_factory=list)
    # The model calls that were made again although their reply was stored.
    repeated_model_calls: list[str] = field(default_factory=list)
    # The runs that ended with another status, or that lost a message or took it twice.
    unfinished: list[str] = field(default_factory=list)
    # The calls that never ran, because their `reconcile` function wrongly said that they had. `ok`
    # ignores them, because a correct function also says that if your fake keeps earlier effects.
    lost_effects: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing was repeated, and every session ended like the uncrashed one."""
        return not (self.repeated_effects or self.repeated_model_calls or self.unfinished)


def crash_everywhere(
    make_agent: Callable[[], AgentBase[Any]],
    task: str,
    *,
    effects: Sequence[Any] = (),
    signals: Mapping[str, Any] | None = None,
    **options: Any,
) -> CrashReport:
    """Run the task once, then rerun it with a crash before, and after, each event is stored.

    `make_agent` is called after each crash. Its tools really run each time. Its model is asked only
    in the first run, whose replies the others reuse. Unsafe tool calls are counted for you. To
    count effects in your own fakes too, pass a list that they append to as `effects`.
    Questions are approved, except that an interrupted call that did run is given its result. So
    each rerun takes the path of the first run, which is the one that the replies belong to.
    A wait gets its signal's value from `signals`. Any other wait, and a sleep, ends at once as if
    its time had passed. A background call runs once the conversation rests, and its own log is cut
    in the same way.
    """
    replies: dict[str, LLMResponse] = {}
    results: dict[str, ToolResponse] = {}

    def trial(cut: _Place | None, stored: bool) -> _Trial:
        crashed, before = _Trial(replies, dict(results), signals or {}, cut, stored), len(effects)
        block_on(crashed.play(make_agent, Start(task, options)))
        crashed.effects.update(map(repr, effects[before:]))
        return crashed

    whole = trial(None, True)
    logs = {label: whole.store.read(id) for id, label in whole.store.labels.items()}
    for event in (event for log in logs.values() for event in log):
        if isinstance(event, ev.RunEnded) and event.status == "failed":
            raise ConfigError(f"The run fails even without a crash: {event.text}")
    results.update(whole.results)  # for a call that a cut stops among steps of its own
    report, expected = CrashReport(), whole.history()
    for (label, event), stored in itertools.product(
        [(label, event) for label, log in logs.items() for event in log], (False, True)
    ):
        where = f"cut {'after' if stored else 'before'} event {event.seq} ({event.type}){label}"
        crashed = trial((label, event.seq), stored)
        report.cuts += 1
        report.unknown_outcomes += crashed.unknown_outcomes
        extra = (crashed.effects - whole.effects).keys() & whole.effects.keys()
        report.repeated_effects += [f"{effect}, {where}" for effect in extra]
        report.lost_effects += [f"{call}, {where}" for call in crashed.wrongly_reconciled()]
        report.repeated_model_calls += [f"step {key}, {where}" for key in crashed.asked_again]
        for wanted, found in itertools.zip_longest(expected, crashed.history()):
            if not (wanted and found and wanted[0] == found[0]):
                lacking = f"no {wanted[0]}" if wanted else ""
                report.unfinished.append(f"{': '.join(found) if found else lacking}, {where}")
                break
    return report


class _Crash(StoreError):
    pass


class _Trial:
    """One run with at most one crash, and the model calls and side effects that it made.

    It advances one session at a time, in a fixed order, so that each rerun takes the same path.
    """

    def __init__(
        self,
        replies: dict[str, LLMResponse],
        results: dict[str, ToolResponse],
        signals: Mapping[str, Any],
        cut: _Place | None,
        stored: bool,
    ) -> None:
        self.signals = signals
        self.expired: set[str] = set()  # the steps whose time counts as passed
        self.replies, self.results, self.cut, self.stored = replies, results, cut, stored
        self.store = _CrashingStore(self)
        self.effects: Counter[str] = Counter()
        self.ran: set[str] = set()
        self.answered: set[str] = set()
        self.asked_again: list[str] = []
        self.unknown_outcomes = 0
        self.looked_at: dict[str, list[Entry]] = {}  # the inbox with which a run went on waiting

    def name(self, session: str, step: str) -> str:
        """Name a step in the same way in every rerun."""
        return step + self.store.labels[session]

    def history(self) -> list[tuple[str, str]]:
        """List the messages that each session took and how its runs ended, each with its text."""
        found = []
        for id, label in self.store.labels.items():
            for event in self.store.read(id):
                if isinstance(event, ev.RunEnded) and event.status != "waiting":
                    found.append((event.status + label, event.text))
                elif isinstance(event, ev.RunStarted | ev.Steered):
                    kind = "outcome" if event.notice else "message"
                    text = event.text if isinstance(event, ev.Steered) else event.input
                    found.append((f"{kind} at step {event.step}{label}", text))
        return found

    def wrongly_reconciled(self) -> list[str]:
        """Describe the calls that got a result from `reconcile`, although they never ran."""
        calls, lost = {}, []
        for id in self.store.labels:
            for event in self.store.read(id):
                step = self.name(id, event.step)
                if isinstance(event, ev.ToolProposed):
                    calls[step] = f"{event.tool}({event.arguments})"
                elif isinstance(event, ev.ToolFinished) and event.reconciled:
                    lost += [] if step in self.ran else [calls[step]]
        return lost

    async def play(self, make_agent: Callable[[], AgentBase[Any]], start: Start) -> None:
        agent, runners, goes_on = make_agent(), list[Runner](), True
        while goes_on:
            runners += [self.open(agent, id) for id in list(self.store.labels)[len(runners) :]]
            try:
                if not runners[0].state().seq:
                    await runners[0].advance(start)
                    continue
                goes_on = (
                    await self.settle(runners)  # first, so that the crash changes no order
                    or await self.work(runners, agent.name)
                    or await self.approve(runners)
                    or await self.end_a_wait(runners, agent.name)
                )
            except _Crash:
                agent, runners = make_agent(), []

    def open(self, agent: AgentBase[Any], id: str) -> Runner:
        runner = runner_of(Session(agent, id, self.store))
        runner.new_execution = functools.partial(_CountedExecution, self)
        runner.wake = leave_to_a_worker
        return runner

    async def work(self, runners: Sequence[Runner], agent: str) -> bool:
        """Advance a session that a worker would find, leaving timers aside.

        The interrupted one comes first. But an outcome that it has sent is taken before it goes on
        and sends that again.
        """
        due = self.store.due(agent, 0, len(runners))
        sent = " ".join(entry.key for entry in self.store.inbox(_CONVERSATION))
        interrupted = [r for r in runners if r.state().is_open and f" {r.session} " not in sent]
        for runner in interrupted or runners:
            id, state = runner.session, runner.state()
            mail = self.store.inbox(id)
            is_news = not (state.run.is_waiting and self.looked_at.get(id) == mail)
            if state.is_open or (id in due and is_news):
                await runner.advance()
                self.looked_at[id] = mail
                return True
        return False

    async def settle(self, runners: Sequence[Runner]) -> bool:
        """Answer the first question about an unknown outcome."""
        for runner, asked in _questions(runners):
            if asked.kind == "unknown_outcome":
                self.unknown_outcomes += 1
                step, answer = self.name(runner.session, asked.step), Answer(True, seq=asked.seq)
                if step in self.ran:
                    result = self.results.get(step)
                    reason = "" if result else "It did take effect."
                    answer = Answer(False, reason, asked.seq, result=result)
                await runner.advance(Resume(answer))
                return True
        return False

    async def approve(self, runners: Sequence[Runner]) -> bool:
        for runner, asked in _questions(runners):
            await runner.advance(Resume(Answer(True, seq=asked.seq)))
            return True
        return False

    async def end_a_wait(self, runners: Sequence[Runner], agent: str) -> bool:
        waits = [(runner, wait) for runner in runners for wait in runner.state().run.waits]
        for runner, wait in waits:
            if wait.signal in self.signals:
                await runner.post_signal(agent, wait.signal, self.signals[wait.signal], wait.step)
                await runner.advance()
                return True
        if not waits:
            return False
        runner, wait = min(waits, key=lambda pair: pair[1].until or math.inf)
        if wait.until is None:
            raise ConfigError(
                f"The run waits for ever. Pass signals={{{wait.signal!r}: its value}}."
            )
        self.expired.add(self.name(runner.session, wait.step))
        await runner.advance(Resume())
        return True


def _questions(runners: Sequence[Runner]) -> list[tuple[Runner, ev.HumanAsked]]:
    return [(runner, asked) for runner in runners for asked in runner.state().run.pending]


class _CrashingStore(SQLiteStore):
    shares_commits = False  # so that every write comes through `append`

    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self.trial = trial
        self.labels = {_CONVERSATION: ""}  # by id. A background call has another id in each rerun

    def post(self, session: str, agent: str, entry: Entry) -> None:
        self.labels.setdefault(session, f" of background call {len(self.labels)}")
        super().post(session, agent, entry)

    def append(self, session: str, events: Sequence[ev.Event]) -> bool:
        trial = self.trial
        label, cut = trial.cut or ("", 0)
        crashes = label == self.labels[session] and events[0].seq <= cut <= events[-1].seq
        if crashes:
            trial.cut, events = None, [e for e in events if e.seq < cut + trial.stored]
        if events:
            super().append(session, events)
        replies = (e for e in events if isinstance(e, ev.ModelAnswered))
        trial.answered.update(trial.name(session, e.step) for e in replies)
        if crashes:
            raise _Crash
        return True  # the runner then looks at the inbox itself


class _CountedExecution(Execution):
    def __init__(self, trial: _Trial, journal: Journal, builder: RequestBuilder) -> None:
        super().__init__(journal, builder)
        self.trial, self.name = trial, functools.partial(trial.name, journal.session)

    def is_due(self, key: str, until: float | None) -> bool:
        return self.name(key) in self.trial.expired  # no real clock, so that each rerun is alike

    async def call_model(
        self, scope: Scope, key: str, model: Model, request: Request
    ) -> LLMResponse:
        trial, step = self.trial, self.name(key)
        if step in trial.answered:
            trial.asked_again.append(step)
        if step not in trial.replies:
            trial.replies[step] = await super().call_model(scope, key, model, request)
        return trial.replies[step]

    async def call_tool(
        self, key: str, tool: Tool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResponse:
        trial, step = self.trial, self.name(key)
        trial.ran.add(step)
        if tool.risk != "read" and not tool.idempotent:
            trial.effects[f"{tool.name}({arguments})"] += 1
        trial.results[step] = await super().call_tool(key, tool, arguments, context)
        return trial.results[step]
