"""examples/support over real HTTP. Its processes are killed with SIGKILL between the steps."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import httpx
import pytest

from tests.support.model_server import ModelServer, error
from tests.support.scripts import call, scripted
from tests.support.services import Temporal, until

EXAMPLE = Path(__file__).parent.parent / "examples" / "support"
# Runs a module with a clock that is ahead by as many hours as the file "clock" has bytes.
LATER = (
    "import os, runpy, sys, time; now = time.time;"
    "time.time = lambda: now() + 3600 * os.path.getsize('clock');"
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
DELIVERY = {"id": "event-1", "user": "ann", "order": 18, "place": "the door"}
MAILED = "ann: mailed 'Is order 18 fine?'"


class Desk:
    """The example's processes, a model for them, and a client."""

    def __init__(self, folder, stack):
        self.folder, self.processes, self.seen = folder, [], {}
        self.may_answer, self.is_asked = threading.Event(), threading.Event()
        self.may_answer.set()
        self.model = stack.enter_context(ModelServer(self.reply))
        self.socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.http = httpx.Client(base_url=url, timeout=60, headers={"Connection": "close"})
        self.env = {"SUPPORT_MODEL": "scripted-1", "LLM_BASE_URL": self.model.url}
        for close in (self.http.close, self.may_answer.set, self.kill):
            stack.callback(close)

    def reply(self, body):
        system, last = body["messages"][0]["content"], body["messages"][-1]
        text, is_billing = last["content"], "You handle refunds" in system
        self.is_asked.set()
        self.may_answer.wait()
        if text.startswith("[Not from the user.]"):
            return "You got 20 euros." if "Refunded 2000" in text else "The refund was denied."
        if last["role"] == "tool":
            return "A manager will decide." if is_billing else "We will write to you."
        if text.endswith("Refund order 17"):
            return (
                call("refund", order=17, cents=9000) if is_billing else call("transfer_to_billing")
            )
        if text.startswith("Write a short email"):
            return "Is order 18 fine?"
        return {
            "Track order 18": call("track", order=18),
            "Who are you?": {"reasoning": "Private thoughts.", "content": system},
            "Break": error(400, "The operator's account is closed."),
        }[text]

    def start(self, *line):
        path = os.pathsep.join([str(EXAMPLE), os.environ.get("PYTHONPATH", "")])
        env = {k: v for k, v in os.environ.items() if not k.startswith(("TEMPORAL_", "SUPPORT_"))}
        process = subprocess.Popen(
            [sys.executable, "-c", LATER, *line],
            cwd=self.folder,
            env=env | self.env | {"PYTHONPATH": path},
            pass_fds=[self.socket.fileno()],
        )
        self.processes.append(process)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def set_clock(self, hours):
        with (self.folder / "clock").open("ab") as clock:
            clock.truncate(hours)

    def restart(self, hours=0):
        self.kill()
        self.set_clock(hours)
        self.start("uvicorn", "app:app", "--fd", str(self.socket.fileno()), "--no-access-log")

    def request(self, token, path, body=None, **headers):
        headers["Authorization"] = f"Bearer {token}"
        return self.http.request("POST" if body else "GET", path, json=body, headers=headers)

    def get(self, token, path):
        return self.request(token, path).raise_for_status().json()

    def post(self, token, path, **body):
        return self.request(token, path, body).status_code

    def events(self, token):
        """Read the events that this customer has not had, as a browser's EventSource does."""
        headers = {"Authorization": f"Bearer {token}", "Last-Event-ID": self.seen.get(token, "0")}
        with self.http.stream("GET", "/chat/events", headers=headers) as response:
            fields = {}
            for line in response.raise_for_status().iter_lines():
                name, _, fields[name] = line.partition(": ")
                if not line and "event" in fields:
                    self.seen[token] = fields.get("id", headers["Last-Event-ID"])
                    yield fields.pop("event"), json.loads(fields["data"])

    def answers(self, token):
        return [text for kind, text in self.events(token) if kind == "answer"]

    def say(self, token, text):
        assert self.post(token, "/chat", id=uuid.uuid4().hex, text=text) == 202
        return self.answers(token)

    def effects(self, tenant):
        log = self.folder / f"{tenant}.log"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def desk(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Desk(tmp_path, stack)


def ask_for_a_refund_and_track_an_order(desk):
    assert desk.say("acme-ann", "Refund order 17") == ["A manager will decide."]
    assert desk.post("acme-post", "/webhooks/delivered", **DELIVERY) == 202  # it comes early
    assert desk.say("acme-ann", "Track order 18") == ["We will write to you."]
    store = desk.env.get("SUPPORT_STORE", desk.folder / "support.db")
    order = scripted([], store=store)[0].session("acme:ann:order-18")
    until(lambda: (result := order.result) and [wait.signal for wait in result.waits] == [""])


def lower_the_refund(desk):
    assert desk.post("acme-post", "/webhooks/delivered", **DELIVERY) == 202  # a second time
    (asked,) = desk.get("acme-maria", "/approvals")
    assert asked["arguments"] == {"order": 17, "cents": 9000}
    assert (desk.get("globex-maria", "/approvals"), desk.effects("acme")) == ([], [])
    assert desk.post("globex-maria", asked["url"], approve=True) == 404
    assert desk.post("acme-ann", asked["url"], approve=True) == 403
    assert desk.post("acme-maria", asked["url"], approve=True, cents=0) == 422
    assert desk.post("acme-maria", asked["url"], approve=True, cents=2000) == 202
    return asked["url"]


def check_the_end(desk, url):
    until(lambda: MAILED in desk.effects("acme"))
    assert desk.post("acme-maria", url, approve=True) == 409
    assert desk.effects("acme") == ["ann: refunded 2000 cents for order 17", MAILED]
    assert (desk.get("acme-maria", "/approvals"), desk.effects("globex")) == ([], [])
    assert [message["text"] for message in desk.get("acme-ann", "/chat")] == [
        *("Refund order 17", "A manager will decide."),
        *("Track order 18", "We will write to you."),
        "You got 20 euros.",
    ]
    assert desk.get("globex-ann", "/chat") == []
    bills = [desk.get(f"{tenant}-maria", "/bill")["tokens"] for tenant in ("acme", "globex")]
    assert bills == [7 * 15, 0]  # each reply of the model has 15 tokens


def test_a_refund_and_a_follow_up_outlive_the_server(desk):
    desk.restart(hours=0)
    ask_for_a_refund_and_track_an_order(desk)
    desk.restart(hours=24)
    desk.may_answer.clear()
    desk.is_asked.clear()
    url = lower_the_refund(desk)
    assert desk.is_asked.wait(60)  # it is killed while the model words the outcome
    desk.restart(hours=71)
    desk.may_answer.set()
    assert desk.answers("acme-ann") == ["You got 20 euros."]
    assert MAILED not in desk.effects("acme")
    desk.set_clock(hours=73)
    check_the_end(desk, url)


def test_a_customer_gets_only_what_is_meant_for_them(desk):
    desk.restart()
    assert desk.http.get("/chat").status_code == 401
    assert desk.request("nobody", "/chat").status_code == 403
    assert desk.request("acme-ann", "/bill").status_code == 403
    assert desk.say("acme-ann", "Who are you?") == ["You help the customers of acme."]

    desk.may_answer.clear()
    assert desk.post("globex-ann", "/chat", id="m1", text="It is 4242 4242 4242 4242") == 202
    for _ in range(2):
        assert desk.post("globex-ann", "/chat", id="m2", text="Who are you?") == 202
    assert desk.post("globex-ann", "/chat", id="m2", text="Another text") == 409
    stream = desk.events("globex-ann")
    assert next(stream) == ("answer", "Please do not send card numbers. We never need them.")
    desk.may_answer.set()
    assert list(stream) == [
        ("delta", "You help the cus"),
        ("delta", "tomers of globex."),
        ("answer", "You help the customers of globex."),
    ]
    assert desk.say("globex-ann", "Break") == ["Sorry, we cannot answer just now."]
    assert "4242" not in f"{desk.model.requests} {desk.get('globex-ann', '/chat')}"

    assert desk.say("acme-ann", "Refund order 17") == ["A manager will decide."]
    (asked,) = desk.get("acme-maria", "/approvals")
    assert desk.post("acme-maria", asked["url"], approve=False) == 202
    assert (desk.answers("acme-ann"), desk.effects("acme")) == (["The refund was denied."], [])


def test_it_runs_on_two_temporal_workers(desk, postgres):
    with Temporal() as temporal:
        desk.env |= {"TEMPORAL_ADDRESS": temporal.address, "SUPPORT_STORE": postgres.new_database()}
        desk.restart()
        for _ in range(2):
            desk.start("worker")
        ask_for_a_refund_and_track_an_order(desk)
        url = lower_the_refund(desk)
        assert until(lambda: desk.answers("acme-ann")) == ["You got 20 euros."]
        desk.set_clock(hours=73)
        check_the_end(desk, url)
        desk.kill()
