"""Histories in which the model pays by script, so that one question covers several payments."""

import re

from minimal_agents import tool
from minimal_agents.tools.builtin import code_tool
from tests.simulation.history import OPERATIONS, History
from tests.simulation.world import FREE, Process
from tests.support.scripts import call

PAYMENTS = {
    "plain": "print({name}(current({order!r})))",
    "catching": "try: print({name}(current({order!r})))\nexcept Exception: pass",
    "deciding": "if (r := {name}(current({order!r}))): print(r)",
    "parallel": "print(parallel({name}, parallel(current, [{order!r}, '{order}+'])))",
}


class Model:
    """Writes a script for the payments that it sees no sign of, and tries once more."""

    def complete(self, messages, tools=None):
        last = max(i for i, message in enumerate(messages) if message["role"] == "user")
        seen = " ".join(m["content"] or "" for m in messages if m["role"] != "user")
        paid = re.findall(r"paid (\S+?)/", seen) + re.findall(r"'([^' ]+?)\+?/\d+'\): done", seen)
        lines = [
            PAYMENTS[style].format(name=name, order=order)
            for word in messages[last]["content"].split()[1:]
            for name, order, style in [word.split(":")]
            if order not in paid
        ]
        if lines and sum("tool_calls" in message for message in messages[last:]) < 2:
            return call("run_code", code="\n".join(lines))
        return {"content": "Done."}


class ScriptHistory(History):
    operations = OPERATIONS | {"send": 8, "approve": 12, "amend_and_approve": 6}
    version = 0

    def new_process(self, bank, store):
        def current(id: str) -> str:
            return f"{id}/{self.version}"

        return Process(bank, store, Model(), [tool(current, risk="read"), code_tool()])

    async def amend_and_approve(self):
        """The script then reads something else than its rehearsal did, and makes other calls."""
        self.version += 1
        await self.approve()

    def new_task(self):
        names = self.random.choices(list(FREE), [1, 1, 2, 2], k=self.random.randint(2, 4))
        styles = self.random.choices(list(PAYMENTS), [3, 3, 1, 1], k=len(names))
        words = (f"{name}:{len(self.trace)}-{n}:{styles[n]}" for n, name in enumerate(names))
        return f"do {' '.join(words)}"
