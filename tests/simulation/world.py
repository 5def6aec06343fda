"""What the runtime is tested against: a bank, a model that retries, and processes that crash."""

import contextlib
import json
import threading
from collections import Counter

from minimal_agents import AgentBase, AgentConfig, StoreError, tool
from tests.support.scripts import call

# How many times each tool may take effect for one order with nobody's consent.
FREE = {"pay": 1, "refund": 1, "wire": 0, "transfer": 0}


class Bank:
    """Counts the effects that land, and the consents that a person has given for them."""

    def __init__(self):
        self.lock = threading.RLock()
        self.landed = Counter()  # by (tool, order)
        self.consents = {}  # the (tool, order) of each call that was approved
        self.excused = Counter()  # a fork from an earlier event does not know of later calls
        self.hanging = []  # an event for each thread that has not made its payment yet

    def check(self):
        with self.lock:
            allowed = Counter(self.consents.values()) + self.excused
            for effect, count in self.landed.items():
                assert count <= FREE[effect[0]] + allowed[effect], f"{effect} landed {count} times"


class Model:
    """Makes the calls that the task lists. It tries again whenever it sees no sign of success."""

    def complete(self, messages, tools=None):
        last = max(i for i, message in enumerate(messages) if message["role"] == "user")
        paid = {json.loads(m["content"]).get("text") for m in messages if m["role"] == "tool"}
        tried = Counter(
            json.loads(made["function"]["arguments"])["order"]
            for message in messages[last:]
            for made in message.get("tool_calls", ())
        )
        for word in messages[last]["content"].split()[1:]:
            name, order = word.split(":")
            if f"paid {order}" not in paid and tried[order] < 2:
                return call(name, order=order)
        return {"content": "Done."}


class Shop(AgentBase):
    async def solve(self, run, task):
        if task.startswith("await"):
            with contextlib.suppress(TimeoutError):
                await run.wait("go", timeout=None if "ever" in task.split()[0] else 0.002)
        return await run.loop(task)


class Process:
    """An agent with its own connection to the store. After a crash it can change nothing."""

    def __init__(self, bank, store, model=None, more_tools=()):
        self.bank, self.alive = bank, True
        self.store = _Connection(store, self)
        self.in_tool = self.at_append = None  # what the simulation wants to happen there
        self.tools = [self._tool(name) for name in FREE]
        config, tools = AgentConfig(max_tool_iterations=50), [*self.tools, *more_tools]
        self.agent = Shop("a", model or Model(), tools=tools, store=self.store, config=config)

    def crash(self):
        with self.bank.lock, self.store.lock:
            self.alive = False
            for lease in self.store.leases:
                self.store.real.release(lease)
            self.store.leases.clear()

    def _tool(self, name):
        def land(order):
            with self.bank.lock:
                self.bank.landed[name, order] += self.alive
            return f"paid {order}"

        def act(order: str) -> str:
            fault, self.in_tool = self.in_tool, None
            return fault(lambda: land(order)) if fault else land(order)

        def reconcile(order):
            return f"paid {order}" if self.bank.landed[name, order] else None

        checks = reconcile if name in ("refund", "transfer") else None
        return tool(act, name=name, confirm=not FREE[name], reconcile=checks)


class _Connection:
    def __init__(self, real, process):
        self.real, self.process, self.leases = real, process, set()
        self.lock = threading.RLock()
        self.on_disk = False  # a power cut is not simulated

    def __getattr__(self, name):
        if not self.process.alive:
            raise StoreError("The process has crashed.")
        return getattr(self.real, name)

    def acquire(self, session):
        with self.lock:
            self.__getattr__("acquire")(session)
            self.leases.add(session)

    def release(self, session):
        with self.lock:
            if session in self.leases:
                self.real.release(session)
                self.leases.remove(session)

    def append(self, session, events):
        has_mail = []

        def write():
            has_mail.append(self.__getattr__("append")(session, events))

        (self.process.at_append or (lambda write: write()))(write)
        self.__getattr__("append")  # it raises if the process has just crashed
        return has_mail[0]
