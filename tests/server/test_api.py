import asyncio
import base64
import contextlib
import http.client
import json
import re
import signal
import time

import aiohttp
import httpx2
import jsonschema_rs
import uvicorn

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent, ScriptedLLMBackend
from minimal_agents.server import create_app
from minimal_agents.server.app import app_for
from minimal_agents.server.service import Service
from tests.support.command import as_json, command, served_by

ONE = "/api/sessions/s"


def until(stream, kind):
    return next(event for event in stream if event["type"] == kind)


def test_input_with_a_key_runs_once_and_events_resume(served, model):
    first = served.ask("/api/sessions", {"text": "add 2+3", "wait": True}, Idempotency_Key="k")[1]
    assert (first["status"], first["text"]) == ("done", "Got: 2+3 = 5.0")
    one = f"/api/sessions/{first['id']}"
    assert served.ask(f"{one}/input", {"text": "hi", "wait": True})[1]["status"] == "done"
    again = served.ask("/api/sessions", {"text": "add 2+3", "wait": True}, Idempotency_Key="k")[1]
    assert (again, len(model.requests)) == (first, 3)
    assert served.ask("/api/sessions", {"text": "other"}, Idempotency_Key="k")[0] == 400

    log = list(served.events(first["id"]))
    assert [event["seq"] for event in log] == list(range(1, len(log) + 1))
    assert list(served.events(first["id"], Last_Event_ID="4")) == log[4:]
    assert served.ask(f"{one}/requests/2")[1]["messages"][-1]["role"] == "tool"
    assert [info["id"] for info in served.ask("/api/sessions")[1]] == [first["id"]]


def test_runs_come_whole_or_as_changes(served):
    served.ask(f"{ONE}/input", {"text": "say hi", "wait": True})
    (asked,) = served.ask(f"{ONE}/input", {"text": "write oak", "wait": True})[1]["pending"]
    first = served.ask(f"{ONE}/runs")[1]
    assert (first["complete"], [run["key"] for run in first["runs"]]) == (True, ["1", "2"])
    assert served.ask(f"{ONE}/runs?after={first['seq']}")[1]["runs"] == []

    served.ask(f"{ONE}/approve", {"step": asked["step"], "wait": True})
    changes = served.ask(f"{ONE}/runs?after={first['seq']}")[1]
    (run,) = changes["runs"]
    write, reply = run["steps"]
    assert (changes["complete"], write["question"], reply["request"]) == (False, asked, 3)
    assert write["answer"]["approved"]
    assert "Created" in write["outcome"]["response"]["text"]

    command("delete", "s")
    assert served.ask(f"{ONE}/runs")[0] == 404
    served.ask(f"{ONE}/input", {"text": "say new", "wait": True})
    again = served.ask(f"{ONE}/runs?after={changes['seq']}")[1]
    assert again["complete"]
    assert [run["started"]["input"] for run in again["runs"]] == ["say new"]
    assert served.ask(f"{ONE}/runs?after=-1")[0] == 400


def test_an_approval_outlasts_the_server_and_counts_once(served, tmp_path):
    (asked,) = served.ask(f"{ONE}/input", {"text": "write oak", "wait": True})[1]["pending"]
    assert "+oak" in asked["preview"]
    assert served.ask(f"{ONE}/input", {"text": "hi"})[0] == 409
    served.restart()
    assert served.ask(f"{ONE}/resume", {"wait": True})[1]["status"] == "waiting"
    assert served.ask(f"{ONE}/approve", {})[0] == 400
    assert not (tmp_path / "out.txt").exists()
    answer = {"step": asked["step"], "wait": True}
    assert served.ask(f"{ONE}/approve", answer)[1]["status"] == "done"
    assert (tmp_path / "out.txt").read_text() == "oak"
    assert served.ask(f"{ONE}/approve", answer)[0] == 409


def test_a_denial_reaches_the_model_and_a_fork_waits_to_be_resumed(served, model):
    (asked,) = served.ask(f"{ONE}/input", {"text": "write oak", "wait": True})[1]["pending"]
    answer = {"step": asked["step"], "text": "not oak", "wait": True}
    assert served.ask(f"{ONE}/deny", answer | {"arguments": {"path": "elm"}})[0] == 400
    assert "not oak" in served.ask(f"{ONE}/deny", answer)[1]["text"]
    status, branch = served.ask(f"{ONE}/fork", {"at": asked["seq"] - 1})
    assert (status, branch["status"], len(model.requests)) == (201, "cancelled", 2)
    assert served.ask(f"/api/sessions/{branch['id']}/resume", {"wait": True})[1]["pending"]


def test_a_late_reader_gets_the_reply_so_far_and_cancel_stops_it(served):
    assert served.ask(f"{ONE}/input", {"text": "slow"})[0] == 202
    first, late = served.events("s"), served.events("s")
    assert until(first, "text_delta")["text"] == until(late, "text_delta")["text"] == "First half, "
    assert served.ask(f"{ONE}/input", {"text": "hi"})[0] == 409
    assert served.ask(f"{ONE}/cancel", {})[1]["status"] == "cancelled"
    assert [event["type"] for event in late] == ["run_ended"]


def test_a_killed_server_picks_its_runs_up(served, model):
    served.ask(f"{ONE}/input", {"text": "slow"})
    until(served.events("s"), "text_delta")
    served.restart()
    model.go.set()
    assert until(served.events("s"), "run_ended")["text"] == "First half, second half."


def test_sigterm_lets_an_effect_finish_so_that_nothing_is_in_doubt(served, tmp_path):
    text = "run touch began; sleep 1; echo x >> done"
    (asked,) = served.ask(f"{ONE}/input", {"text": text, "wait": True})[1]["pending"]
    served.ask(f"{ONE}/approve", {"step": asked["step"]})
    with served.open(f"{ONE}/events?follow=true"):
        while not (tmp_path / "began").exists():
            time.sleep(0.01)
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(30) == 0
    served.restart()
    assert list(served.events("s"))[-1]["status"] == "done"
    assert (tmp_path / "done").read_text() == "x\n"


def test_a_session_of_another_workspace_can_only_be_read(served, model, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    waiting = as_json("run", "write x", "--session", "s", *served_by(model), cwd=elsewhere)
    assert served.ask(ONE)[1]["writable"] is False
    assert served.ask(f"{ONE}/approve", {"step": waiting["pending"][0]["step"]})[0] == 409


def test_a_session_with_stricter_rules_can_only_be_read(served, model, tmp_path):
    for name, flags in {
        "a": [],
        "b": ["--deny", "write_file"],
        "c": ["--mode", "read-only"],
    }.items():
        command("run", "hi", "--session", name, *flags, *served_by(model), cwd=tmp_path)
    assert [served.ask(f"/api/sessions/{n}/input", {"text": "hi"})[0] for n in "abc"] == [
        202,
        409,
        409,
    ]


def test_what_is_refused_and_why(served, model):
    deep = b'{"text": "[[[", "x": ' + b"[" * 100_000
    for path, body, headers, status, said in [
        ("/api/sessions", None, {"Authorization": ""}, 401, "Bearer"),
        ("/v1/models", None, {"Authorization": "Bearer wr\xf6ng"}, 401, "Bearer"),
        ("/mcp", {}, {"Authorization": ""}, 401, "Bearer"),
        ("/page/../api/sessions", None, {"Authorization": ""}, 404, ""),
        ("/", None, {"Host": "other.example"}, 403, "Host"),
        ("/api/sessions", {"text": "a"}, {"Origin": "http://127.0.0.1:1"}, 403, "Origin"),
        ("/api/sessions", {"text": "a", "mode": "auto"}, {}, 400, "mode"),
        ("/api/sessions", {"text": " "}, {}, 400, "empty"),
        ("/api/sessions", {"text": "a", "skill": "none"}, {}, 400, "none"),
        ("/api/sessions", b'{"text": "\xff"}', {}, 400, "not as expected"),
        ("/api/sessions", b'{"text": ', {}, 400, "truncated"),
        ("/v1/chat/completions", deep, {}, 400, "64 levels"),
        ("/api/sessions/none", None, {}, 404, "no session"),
        ("/api/sessions/%00/events", None, {}, 400, "printable"),
        ("/api/sessions?limit=-1", None, {}, 400, "whole number"),
    ]:
        code, reply = served.ask(path, body, **headers)
        assert (code, said in reply["error"]["message"]) == (status, True), (path, reply)
    connection = http.client.HTTPConnection("127.0.0.1", int(served.port))
    headers = {"Authorization": f"Bearer {served.token}", "Content-Length": "99999999"}
    connection.request("POST", "/api/sessions", headers=headers)
    assert "32 MiB" in connection.getresponse().read().decode()
    connection.close()
    assert not model.requests
    assert "Choose another --port" in command("serve", "--port", served.port).stderr


def test_replies_fit_the_openapi_document(served):
    document = served.ask("/openapi.json")[1]
    assert set(re.findall(r'schemas/(\w+)"', json.dumps(document))) <= set(
        document["components"]["schemas"]
    )

    def fits(path, method, value):
        (content,) = document["paths"][path][method]["responses"]["2XX"]["content"].values()
        return jsonschema_rs.is_valid(content["schema"] | document, value)

    status = served.ask(f"{ONE}/input", {"text": "write x", "wait": True})[1]
    assert fits("/api/sessions/{id}/input", "post", status)
    assert not fits("/api/sessions/{id}/input", "post", {"id": 1})
    assert all(fits("/api/sessions/{id}/events", "get", event) for event in served.events("s"))
    assert fits("/api/sessions/{id}/runs", "get", served.ask(f"{ONE}/runs")[1])
    assert document["paths"]["/api/sessions/{id}"]["get"]["operationId"] == "standing"
    assert "writable" in document["components"]["schemas"]["Standing"]["properties"]


async def test_a_program_serves_its_own_agent(model):
    agent = MinimalAgent("mine", HelloAgentsLLM("m", base_url=model.url))
    server = uvicorn.Server(uvicorn.Config(create_app(agent, token="t"), port=0, ws="none"))
    serving = asyncio.ensure_future(server.serve())
    while not server.started:
        await asyncio.sleep(0.01)
    url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/api/sessions"
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer t"}) as client:
        reply = await (await client.post(url, json={"text": "say yes", "wait": True})).json()
    server.should_exit = True
    await serving
    assert reply["text"] == "yes"


def test_a_run_of_another_strategy_is_left_as_it_is(served, model, tmp_path):
    flags = "--session", "s", "--strategy", "react", *served_by(model)
    step = as_json("run", "write oak", *flags, cwd=tmp_path)["pending"][0]["step"]
    status, reply = served.ask("/api/sessions/s/approve", {"step": step})
    assert status == 409 and "react" in reply["error"]["message"]
    assert served.ask("/api/sessions/s")[1]["status"] == "waiting"


def test_replies_on_a_kept_connection_are_not_delayed(served):
    times = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(served.port))) as kept:
        for _ in range(12):
            began = time.monotonic()
            kept.request("GET", "/v1/models", headers={"Authorization": f"Bearer {served.token}"})
            kept.getresponse().read()
            times.append(time.monotonic() - began)
    assert min(times[4:]) < 0.03  # a new connection's first packets are acknowledged at once


async def test_an_attached_file_is_not_written_in_read_only_mode(tmp_path):
    agent = MinimalAgent("a", ScriptedLLMBackend([]), config=AgentConfig(mode="read-only"))
    app = app_for(Service(agent, {"workspace": str(tmp_path)}), "secret", ())
    options = {"base_url": "http://localhost", "headers": {"Authorization": "Bearer secret"}}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), **options) as http:
        text, other = [
            await http.post("/api/page/files", json={"name": "a", "data": data})
            for data in ("b2Fr", "AAEC")
        ]
    assert not list(tmp_path.iterdir())
    assert "\noak\n" in text.json()["text"]
    assert other.status_code == 400 and "read-only" in other.text


def test_an_attached_file_replaces_nothing_and_stays_in_its_folder(served, model, tmp_path):
    def attach(name, data):
        body = {"name": name, "data": base64.b64encode(data).decode()}
        status, reply = served.ask("/api/page/files", body)
        return reply["text"][len("[Attached file: ") : -1] if status == 200 else status

    given = [("表.csv", b"1"), ("表.csv", b"2"), ("表.csv", b"1"), ("../up", b""), ("x" * 300, b"")]
    paths = [f"attachments/{name}" for name in ("表.csv", "表-2.csv", "表.csv", "_up")]
    assert [attach(*one) for one in given] == [*paths, 400]
    assert [(tmp_path / path).read_bytes() for path in paths] == [b"1", b"2", b"1", b""]
    (tmp_path / "attachments").rename(tmp_path / "elsewhere")
    (tmp_path / "attachments").symlink_to("elsewhere")
    assert attach("new", b"") == 400

    status, reply = served.ask(f"{ONE}/input", {"text": "", "images": ["AAAA"]})
    assert status == 400 and "PNG, JPEG" in reply["error"]["message"]
    photo = b"\xff\xd8\xff" + bytes(9 * 2**20)
    body = {"text": "look", "images": [base64.b64encode(photo).decode()], "wait": True}
    assert not model.requests
    assert served.ask("/api/sessions", body)[1]["status"] == "done"
    assert model.requests[0]["messages"][-1]["content"][-1]["image_url"]["url"].endswith("AAAA")
    for path in ("sessions?before=7", "session?id=", "session?id=s&since=x", "result?id=s"):
        assert served.ask(f"/api/page/{path}")[0] in (400, 404)
