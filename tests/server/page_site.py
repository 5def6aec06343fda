"""An agent that is served in this process, with a model whose replies each test sets."""

import asyncio
import socket
import threading
from collections import deque

import uvicorn

from minimal_agents import AgentBase, HelloAgentsLLM, MinimalAgent, Refuse, Retry, tool
from minimal_agents.server import create_app
from minimal_agents.tools.builtin import code_tool
from tests.support.model_server import ModelServer, Raw, events
from tests.support.services import until


class Shop(AgentBase):
    async def solve(self, run, task):
        if task == "order":
            paid = await run.wait("paid", timeout=7200)
            await run.sleep(86400 * paid["days"])
        if task == "confirm":
            return f"Approved: {(await run.human('Ship it?')).approved}"
        return await run.loop(task)


def on_topic(text):
    if "poem" in text:
        raise Refuse("I can only help with orders.")


def no_card(answer):
    if "4242" in answer:
        raise Retry("Leave the card out.")


class Site:
    """`ledger` has the effects that happened. `go` lets each held reply and tool go on."""

    def __init__(self, store):
        self.store, self.ledger, self.replies, self.go = store, [], deque(), threading.Event()

    def __enter__(self):
        self.model = ModelServer(lambda _: self.replies.popleft() if self.replies else "Done.")
        llm = HelloAgentsLLM("scripted", base_url=self.model.__enter__().url)
        billing = MinimalAgent("billing", llm, check_output=[no_card]).as_handoff()
        self.tools = tools = [*self._tools(), billing, code_tool()]
        self.agent = Shop("shop", llm, tools=tools, store=self.store, check_input=[on_topic])
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.token = "page-secret"
        app = create_app(self.agent, token=self.token)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self.model.__exit__()

    def says(self, *replies):
        self.replies.extend(replies)

    def held(self, reply, chunks=2):
        """A reply that stops after some of its chunks, which by default is half way."""
        go = self.go

        def stream():
            yield from events(reply)[:chunks]
            go.wait(60)
            yield from events(reply)[chunks:]

        return Raw(stream())

    def reset(self):
        self.go.set()
        until(lambda: not self.agent.sessions(status="running"))
        for info in self.agent.sessions(status="waiting"):
            self.agent.session(info.id).cancel()
        self.go = threading.Event()
        for kept in (self.ledger, self.replies, self.model.requests):
            kept.clear()

    def _tools(self):
        @tool(confirm=True)
        def refund(order: str, cents: int) -> str:
            """Refund an order."""
            self.ledger.append((order, cents))
            return f"Refunded {cents}"

        @tool(confirm=True, background=True)
        def close_account(user: str) -> str:
            """Close an account."""
            self.ledger.append(user)
            return "Closed"

        @tool(timeout=0.05)
        async def ship(order: str) -> str:
            """Ship an order. It never answers in time, so its outcome is unknown."""
            self.ledger.append(order)
            await asyncio.Event().wait()

        @tool(risk="read")
        def report(lines: int) -> str:
            """Return a report."""
            return "\n".join(f"line {number:014}" for number in range(lines))

        @tool(risk="read")
        def build(lines: int) -> str:
            """Fail as a command does."""
            return "Exit code 2\n" + "error\n" * lines

        return refund, close_account, ship, report, build
