"""A model that does what a message's first word says, for tests of the interfaces."""

import json
import threading

from tests.support.model_server import Raw, error, events
from tests.support.scripts import call


class Obedient:
    def __init__(self):
        self.go = threading.Event()  # a "slow" reply stops half way until this is set

    def __call__(self, body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return f"Got: {json.loads(last['content'])['text']}"
        content = last["content"]
        verb, _, rest = (content if isinstance(content, str) else content[0]["text"]).partition(" ")
        if verb == "slow":
            return Raw(self._halting(events("First half, second half.")))
        return {
            "add": call("calculator", expression=rest),
            "write": call("write_file", path="out.txt", content=rest),
            "run": call("run_command", command=rest),
            "say": {"content": rest.replace("\\n", "\n"), "reasoning": "Let me think."},
            "escape": "a\x1b]0;title\x07b",
            "break": error(400, "No such thing"),
        }.get(verb, f"Hello, after {len(body['messages']) - 2} messages.")

    def _halting(self, chunks):
        yield from chunks[:2]
        self.go.wait(60)
        yield from chunks[2:]
