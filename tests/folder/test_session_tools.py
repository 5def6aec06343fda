import json
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from minimal_agents.folder.session_tools import AskingFetch
from minimal_agents.tools.builtin.web.allow_list import AllowList
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, results, scripted


def told(request):
    return json.loads(request["messages"][-1]["content"])["text"]


def test_a_question_exits_3_says_how_to_answer_and_replays(tmp_path):
    script = [call("ask_user", question="Which port?", options=["80", "8080"]), "Done."]
    with ModelServer(script) as server:
        asked = in_process("run", "go", "--session=s", "--workspace", tmp_path, *served_by(server))
        assert asked.returncode == 3 and "Which port?\n1. 80\n2. 8080" in asked.stderr
        assert "--answer TEXT" in asked.stderr
        assert in_process("approve", "s", "--answer", "2").stdout == "Done.\n"
    assert told(server.requests[1]) == "The user answered: 8080"
    assert in_process("replay", "s").returncode == 0


def test_the_plan_is_checked_and_a_delegate_can_only_read(tmp_path):
    (tmp_path / "a.txt").write_text("seven")
    plan = [{"text": "Look", "status": "done"}, {"text": "Fix", "status": "in_progress"}]
    script = [
        call("todo", items=[{"text": "Look", "status": "begun"}]),
        call("todo", items=plan),
        call("delegate", task="What is in a.txt?"),
        call("write_file", path="b.txt", content="x"),
        call("read_file", path="a.txt"),
        "It says seven.",
        "Seven.",
    ]
    with ModelServer(script) as server:
        flags = "--session=s", "--workspace", tmp_path, "--mode=auto", *served_by(server)
        assert in_process("run", "go", *flags).stdout == "Seven.\n"
    bad, good, inner, refused, read, outer = server.requests[1:]
    assert "Invalid" in told(bad) and told(good) == "1 of 2 done.\n[x] Look\n[>] Fix"
    offered = {tool["function"]["name"] for tool in inner["tools"]}
    assert not offered & {"write_file", "edit_file", "fetch_url", "ask_user", "delegate"}
    assert "read-only" in told(refused) and not (tmp_path / "b.txt").exists()
    assert "seven" in told(read) and told(outer) == "It says seven."
    assert in_process("replay", "s").returncode == 0


@pytest.fixture
def web(monkeypatch):
    """A loopback server that stands for every site, and sockets that can reach nothing else."""
    web = SimpleNamespace(lookups=[], hits=[], moved_to="b.test")

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            web.hits.append(self.headers["Host"].partition(":")[0])
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", web.url(web.moved_to))
            self.end_headers()
            self.wfile.write(b"hello")

        def log_message(self, *_):
            pass

    async def resolve(host):
        web.lookups.append(host)
        return ["127.0.0.1"]

    def only_the_server(sock, address, connect=socket.socket.connect):
        assert address == server.server_address
        return connect(sock, address)

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(socket.socket, "connect", only_the_server)
        web.url = lambda host, path="": f"http://{host}:{server.server_port}/{path}"
        web.tool = AskingFetch(resolve=resolve)
        yield web
        server.shutdown()


@pytest.fixture
def public_web(web, monkeypatch):
    check = AllowList.check_address

    def names_are_public(self, url, found):
        return None if found == "127.0.0.1" != url.host else check(self, url, found)

    monkeypatch.setattr(AllowList, "check_address", names_are_public)
    return web


@pytest.mark.parametrize("mode", ["ask", "auto"])
async def test_each_new_site_asks_once_in_a_session_and_so_does_a_redirect(public_web, mode):
    web = public_web
    fetches = [("a.test", ""), ("a.test", "again"), ("a.test", "moved"), ("b.test", "")]
    script = [call("fetch_url", url=web.url(*page)) for page in fetches]
    agent, backend = scripted([*script, "ok", script[0], "ok", script[0]], [web.tool], mode=mode)
    session = agent.session()
    assert "a.test" in (await session.send("go")).pending[0].question
    assert web.lookups == []
    assert "b.test" in (await session.approve()).pending[0].question
    assert "b.test" not in web.lookups
    assert (await session.approve()).status == "done"
    assert [result["text"] for result in results(backend)] == ["hello"] * 4
    assert (await session.send("more")).status == "done"
    await session.replay()
    assert (await agent.session().send("go")).status == "waiting"


async def test_a_yes_is_for_the_site_that_was_named(public_web):
    web = public_web
    agent, backend = scripted([call("fetch_url", url=web.url("a.test", "moved")), "ok"], [web.tool])
    session = agent.session()
    await session.send("go")
    await session.approve()
    web.moved_to = "c.test"
    assert "c.test" in (await session.approve()).pending[0].question
    await session.deny("Not that one.")
    assert "Not that one." in results(backend)[0]["text"] and set(web.hits) == {"a.test"}


async def test_a_private_address_is_refused_whatever_the_user_says(web):
    script = [call("fetch_url", url=web.url(host)) for host in ("127.0.0.1", "localhost", "a.test")]
    agent, backend = scripted([*script, "ok"], [web.tool], mode="auto")
    session = agent.session()
    assert "a.test" in (await session.send("go")).pending[0].question
    await session.approve()
    assert ["not a public" in result["text"] for result in results(backend)] == [True] * 3
    assert web.hits == []
