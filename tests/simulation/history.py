"""One seeded history of a session: random operations, each with a random fault.

After every operation these must hold:

- Each effect is the first for its order, or has a consent of its own.
- Nothing that was acknowledged is lost, and an idempotency key starts one run.
- The state from a checkpoint equals the state from the whole log.

At the end, a new process must be able to finish the session and start another run. Each message
that an inbox accepted must then be in the log exactly once, and in order.
To add an operation, write a method and give it a weight in `OPERATIONS`.
"""

import asyncio
import contextlib
import random
import threading
import uuid

from minimal_agents import ConfigError, SessionBusy, StoreError
from minimal_agents.core.session import runner_of
from minimal_agents.log.state import State
from minimal_agents.runtime import abandoned
from minimal_agents.runtime.answers import Answer
from minimal_agents.runtime.commands import Resume, Start
from tests.simulation.world import FREE, Bank, Process

OPERATIONS = {
    "send": 4,
    "send_again": 2,
    "post": 2,
    "signal": 1,
    "work": 2,
    "approve": 6,
    "deny": 1,
    "resolve": 1,
    "answer_again": 4,
    "resume": 4,
    "cancel": 1,
    "rewind": 2,
    "fork": 1,
    "let_a_thread_finish": 1,
}
FAULTS = {
    "no_fault": 8,
    "crash_at_append": 2,
    "crash_in_tool": 2,
    "cancel_at_event": 1,
    "cancel_in_tool": 2,
    "time_out": 2,
    "lose_reply": 1,
    "second_process": 1,
}
REFUSALS = (ConfigError, SessionBusy)


class History:
    operations, new_process = OPERATIONS, Process

    def __init__(self, seed, stores):
        self.random, self.bank, self.stores = random.Random(seed), Bank(), stores
        self.processes = [self.new_process(self.bank, store) for store in stores]
        self.id, self.trace = uuid.uuid4().hex, [f"seed {seed}"]
        self.observer = None
        self.sessions = {}  # those that a process keeps open between operations
        self.inputs, self.answers, self.acknowledged = [], [], {}
        self.posted = []  # the key of each message that an inbox has accepted, and if it steers

    async def play(self, length=16):
        self.loop = asyncio.get_running_loop()
        try:
            for _ in range(length):
                await self.step(self.choose(self.operations), self.choose(FAULTS))
            await self.finish()
        except BaseException as error:
            error.add_note("\n".join(self.trace))
            raise
        finally:
            for process in self.processes:
                process.crash()
            await self.end_threads()

    def choose(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    async def step(self, operation, fault):
        number = self.random.randrange(len(self.stores))
        if not self.processes[number].alive:
            self.processes[number] = self.new_process(self.bank, self.stores[number])
        self.process, self.other = self.processes[number], self.processes[number - 1]
        self.session = self.process.agent.session(self.id)
        self.sessions[number] = self.session if self.random.random() < 0.5 else None
        self.trace.append(f"process {number}: {operation}, {fault}")

        with contextlib.ExitStack() as self.cleanup:
            self.cleanup.enter_context(self.session.watch(self.acknowledge))
            getattr(self, fault)()
            try:
                await getattr(self, operation)()
            except REFUSALS as refusal:
                self.trace.append(f"  refused: {refusal}")
            except StoreError:
                assert not self.process.alive
        await self.process.agent._worker.close()  # the history decides when work is done
        self.process.in_tool = self.process.at_append = self.session = None
        self.check()

    def acknowledge(self, event):
        if hasattr(event, "seq"):
            self.acknowledged[event.seq] = event

    def check(self):
        self.bank.check()
        log = self.stores[0].read(self.id)
        assert [e for e in self.acknowledged.values() if e not in log[e.seq - 1 : e.seq]] == []
        keys = [(e.type, e.key) for e in log if e.type != "noted" and getattr(e, "key", "")]
        assert len(keys) == len(set(keys)), "a repeated request was logged again"
        whole, reopened = State().fold(log, self.id), runner_of(self.reopen()).state()
        assert summary(reopened) == summary(whole)

    def reopen(self):
        self.observer = self.observer or self.new_process(self.bank, self.stores[0])
        return self.observer.agent.session(self.id)

    async def finish(self):
        await self.end_threads()
        runner = runner_of(self.reopen())
        for _ in range(200):
            result, run = await runner.advance_as_worker(), runner.state().run
            if run.pending:
                await runner.submit(Resume(Answer(False, seq=run.pending[0].seq)))
            elif run.waits:
                await runner.submit_cancel()
            elif not await runner.has_work():
                break
        taken = [getattr(event, "key", "") for event in self.stores[0].read(self.id)]
        assert [key for key, _ in self.posted if taken.count(key) != 1] == [], "not taken once"
        for kind in (True, False):
            order = [taken.index(key) for key, steer in self.posted if steer == kind]
            assert order == sorted(order), "not taken in order"
        assert result is None or result.status != "failed", result
        await runner.submit(Start("hello"))
        assert (await runner.advance_as_worker()).status == "done"
        self.check()

    async def end_threads(self):
        while abandoned.running:
            while self.bank.hanging:
                self.bank.hanging.pop().set()
            await asyncio.sleep(0.001)

    # Operations

    async def send(self):
        self.inputs.append(Start(self.new_task(), key=self.new_key()))
        await self.deliver(self.inputs[-1])

    async def post(self):
        start = Start(self.new_task(), key=f"posted {len(self.trace)}")
        steer = self.random.random() < 0.5
        for _ in range(self.random.randint(1, 2)):
            await runner_of(self.session).post(start, steer)
        self.posted.append((start.key, steer))

    async def signal(self):
        await self.session.signal("go", idempotency_key=f"signal {self.random.randint(1, 3)}")

    async def work(self):
        await runner_of(self.session).advance_as_worker()

    async def send_again(self):
        if self.inputs:
            await self.deliver(self.random.choice(self.inputs[-2:]))

    async def approve(self):
        if asked := self.question():
            for n, call in enumerate([one for one in asked.calls if one.rule] or [asked]):
                self.bank.consents[self.id, asked.seq, n] = call.tool, call.arguments["order"]
            await self.answer(asked, True)

    async def deny(self):
        if asked := self.question():
            await self.answer(asked, False)

    async def resolve(self):
        if asked := self.question():
            await self.session.resolve(f"paid {asked.arguments.get('order')}", seq=asked.seq)

    async def answer_again(self):
        if self.answers:
            await self.deliver(self.random.choice(self.answers[-2:]))

    async def resume(self):
        await self.session.resume()

    async def cancel(self):
        self.session.cancel()

    async def rewind(self):
        last = len(self.session.events())
        self.session.rewind(self.random.choice([None, 0, self.random.randint(0, last)]))

    async def fork(self):
        last = len(self.session.events())
        at = self.random.choice([None, self.random.randint(1, max(last, 1))])
        if at:
            await self.end_threads()
        self.id, self.acknowledged, self.answers = self.session.fork(at).id, {}, []
        self.posted = []  # the inbox stays with the original
        if at:
            self.bank.excused += self.bank.landed

    async def let_a_thread_finish(self):
        if self.bank.hanging:
            self.bank.hanging.pop(0).set()
            await asyncio.sleep(0.002)

    def new_task(self):
        calls = self.random.choices(list(FREE), k=self.random.randint(1, 2))
        words = (f"{name}:{len(self.trace)}-{n}" for n, name in enumerate(calls))
        verb = self.random.choices(["do", "await-briefly", "await-for-ever"], [6, 1, 1])[0]
        return f"{verb} {' '.join(words)}"

    def new_key(self):
        return self.random.choice(["", f"key {len(self.trace)}"])

    def question(self):
        return next(iter(runner_of(self.session).state().run.pending), None)

    async def answer(self, asked, approved):
        """A client of the first release names the step, and is safe only with a key."""
        key = self.new_key()
        named = {"step": asked.step} if key and self.random.random() < 0.5 else {"seq": asked.seq}
        command = Resume(Answer(approved, **named), key)
        if "seq" in named:
            self.answers.append(command)
        try:
            await self.deliver(command)
        finally:  # a key protects a request only once the store has had it
            if any(getattr(e, "key", None) == key != "" for e in self.stores[0].read(self.id)):
                self.answers.append(command)

    async def deliver(self, command):
        """With a key, as a server does. Without one, through the library."""
        self.trace.append(f"  {command}")
        if command.key:
            await runner_of(self.session).submit(command)
            await runner_of(self.session).advance_as_worker()
        elif isinstance(command, Start):
            await self.session.send(command.text)
        else:
            reply = self.session.approve if command.answer.approved else self.session.deny
            await reply(seq=command.answer.seq)

    # Faults

    def no_fault(self):
        pass

    def crash_at_append(self):
        process, stored = self.process, self.random.random() < 0.5
        left = [self.random.randint(0, 6)]

        def append(write):
            if left[0] or stored:
                write()
            if not left[0]:
                process.crash()
            left[0] -= 1

        process.at_append = append

    def crash_in_tool(self):
        process, landed = self.process, self.random.random() < 0.5
        process.in_tool = lambda land: (landed and land(), process.crash())

    def cancel_at_event(self):
        session, seq = self.session, len(self.session.events()) + self.random.randint(1, 12)

        def watcher(event):
            if getattr(event, "seq", 0) == seq:
                runner_of(session).interrupt()

        self.cleanup.enter_context(session.watch(watcher))

    def cancel_in_tool(self):
        session = self.session
        self.process.in_tool = lambda land: self.hang(land, runner_of(session).interrupt)

    def time_out(self):
        for made in self.process.tools:
            self.cleanup.callback(setattr, made, "timeout", made.timeout)
            made.timeout = 0.01
        self.process.in_tool = self.hang

    def hang(self, land, then=lambda: None):
        self.bank.hanging.append(released := threading.Event())
        then()
        released.wait(60)
        return land()

    def lose_reply(self):
        def lose(land):
            land()
            raise ConnectionResetError

        self.process.in_tool = lose

    def second_process(self):
        other, id = self.other, self.id

        def intrude(land):
            with contextlib.suppress(StoreError):
                asyncio.run(other.agent.session(id).resume())
            return land()

        self.process.in_tool = intrude


def summary(state):
    run = state.run
    return (
        (state.seq, state.is_open, state.unknown_effects, state.keys, state.variables, state.menus),
        (state.turns.messages, state.conversation.messages, state.conversation.system),
        (run.started, run.ended, run.pending, list(run.steps)),
    )
