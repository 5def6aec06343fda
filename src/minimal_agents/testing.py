"""Test your own agent: replay a recorded run, or crash it at every step and resume it."""

import functools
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
from .contracts.result import Result
from .contracts.tools import ToolContext, ToolResponse
from .core import AgentBase, Session
from .core.session import runner_of
from .decoding import decode
from .log.journal import Journal
from .runtime.scope import Execution, Scope
from .stores.codec import decode_log, encode
from .stores.sqlite.store import SQLiteStore
from .threads import block_on
from .tools.base import Tool

__all__ = ["CrashReport", "assert_replays", "crash_everywhere", "save_recording"]


def save_recording(session: Session, path: str | os.PathLike[str]) -> None:
    """Write the log as JSON Lines, as `minimal-agents show ID --json` prints it."""
    Path(path).write_text("".join(f"{encode(e)}\n" for e in session.events()), "utf-8")


def assert_replays(agent: AgentBase, recording: str | os.PathLike[str]) -> None:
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
    """What `crash_everywhere` found. Each list entry says what happened, and after which cut."""

    cuts: int = 0
    unknown_outcomes: int = 0  # how often a person was asked whether to run a call again
    repeated_effects: list[str] = field(default_factory=list)
    repeated_model_calls: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # ended with another status

    @property
    def ok(self) -> bool:
        """Whether nothing was repeated, and every run had the status of the uncrashed one."""
        return not (self.repeated_effects or self.repeated_model_calls or self.unfinished)


def crash_everywhere(
    make_agent: Callable[[], AgentBase],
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
    its time had passed.
    """
    replies: dict[str, LLMResponse] = {}
    results: dict[str, ToolResponse] = {}

    def trial(cut: int, stored: bool) -> tuple[_Trial, Result]:
        crashed, before = _Trial(replies, dict(results), signals or {}, cut, stored), len(effects)
        result = block_on(crashed.play(make_agent, task, options))
        crashed.effects.update(map(repr, effects[before:]))
        return crashed, result

    whole, expected = trial(0, True)
    if expected.status == "failed":
        raise ConfigError(f"The run fails even without a crash: {expected.text}")
    results.update(whole.results)  # for a call that a cut stops among steps of its own
    report = CrashReport()
    for event in whole.store.read(expected.session):
        for stored in (False, True):
            where = f"cut {'after' if stored else 'before'} event {event.seq} ({event.type})"
            crashed, result = trial(event.seq, stored)
            report.cuts += 1
            report.unknown_outcomes += crashed.unknown_outcomes
            extra = (crashed.effects - whole.effects).keys() & whole.effects.keys()
            report.repeated_effects += [f"{effect}, {where}" for effect in extra]
            report.repeated_model_calls += [f"step {key}, {where}" for key in crashed.asked_again]
            if result.status != expected.status:
                report.unfinished.append(f"{result.status}: {result.text}, {where}")
    return report


class _Crash(StoreError):
    pass


class _Trial:
    """One run with at most one crash, and the model calls and side effects that it made."""

    def __init__(
        self,
        replies: dict[str, LLMResponse],
        results: dict[str, ToolResponse],
        signals: Mapping[str, Any],
        cut: int,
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

    async def play(
        self, make_agent: Callable[[], AgentBase], task: str, options: dict[str, Any]
    ) -> Result:
        result: Result | None = None
        agent = make_agent()
        while result is None or result.pending or result.waits:
            session = Session(agent, "crash-test", self.store)
            runner_of(session).new_execution = functools.partial(_CountedExecution, self)
            try:
                if result and result.pending:
                    result = await self.answer(session, result.pending[0])
                elif result:
                    result = await self.end_a_wait(session, result.waits)
                elif session.events():
                    result = await session.resume()
                else:
                    result = await session.send(task, **options)
            except _Crash:
                result, agent = None, make_agent()
        return result

    async def answer(self, session: Session, asked: ev.HumanAsked) -> Result:
        self.unknown_outcomes += asked.kind == "unknown_outcome"
        if asked.kind == "unknown_outcome" and asked.step in self.ran:
            if asked.step in self.results:
                return await session.resolve(self.results[asked.step], seq=asked.seq)
            return await session.deny("It did take effect.", step=asked.step)
        return await session.approve(asked.step)

    async def end_a_wait(self, session: Session, waits: Sequence[ev.WaitStarted]) -> Result | None:
        for wait in waits:
            if wait.signal in self.signals:
                value = self.signals[wait.signal]
                return await session.signal(wait.signal, value, idempotency_key=wait.step)
        if not (timed := [(wait.until, wait.step) for wait in waits if wait.until is not None]):
            name = waits[0].signal
            raise ConfigError(f"The run waits for ever. Pass signals={{{name!r}: its value}}.")
        self.expired.add(min(timed)[1])
        return await session.resume()


class _CrashingStore(SQLiteStore):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self.trial = trial

    def append(self, session: str, events: Sequence[ev.Event]) -> bool:
        trial, cut = self.trial, self.trial.cut
        crashes = events[0].seq <= cut <= events[-1].seq
        if crashes:
            trial.cut, events = 0, [e for e in events if e.seq < cut + trial.stored]
        if events:
            super().append(session, events)
        trial.answered.update(e.step for e in events if isinstance(e, ev.ModelAnswered))
        if crashes:
            raise _Crash
        return True  # the runner then looks at the inbox itself


class _CountedExecution(Execution):
    def __init__(self, trial: _Trial, journal: Journal, builder: RequestBuilder) -> None:
        super().__init__(journal, builder)
        self.trial = trial

    def is_due(self, key: str, until: float | None) -> bool:
        return key in self.trial.expired  # never the real clock, so that each rerun is alike

    async def call_model(
        self, scope: Scope, key: str, model: Model, request: Request
    ) -> LLMResponse:
        trial = self.trial
        if key in trial.answered:
            trial.asked_again.append(key)
        if key not in trial.replies:
            trial.replies[key] = await super().call_model(scope, key, model, request)
        return trial.replies[key]

    async def call_tool(
        self, key: str, tool: Tool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResponse:
        self.trial.ran.add(key)
        if tool.risk != "read" and not tool.idempotent:
            self.trial.effects[f"{tool.name}({arguments})"] += 1
        self.trial.results[key] = await super().call_tool(key, tool, arguments, context)
        return self.trial.results[key]
