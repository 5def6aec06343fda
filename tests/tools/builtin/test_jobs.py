import socket
import subprocess
import sys

import pytest

from minimal_agents.cli.rewind_summary import describe_rewind
from minimal_agents.core.rewind import rewind_in_detail
from minimal_agents.core.session import runner_of
from minimal_agents.log.views import has_failed
from minimal_agents.tools.builtin import command_tool
from minimal_agents.tools.builtin.shell.command import command_tools
from minimal_agents.tools.builtin.shell.jobs import running_jobs, stop_jobs
from minimal_agents.tools.direct import run_directly
from tests.support.ordinary_user import as_ordinary_user
from tests.support.programs import require
from tests.support.scripts import call, of_type, results, scripted
from tests.support.services import until
from tests.tools.builtin.test_command import HOLDER, holder_ends, put

SERVER = """import socket
server = socket.create_server(("127.0.0.1", 8123))
print("listening")
while True:
    server.accept()[0].sendall(b"hello\\n")
    print("served")
"""
ASK = "head -1 < /dev/tcp/127.0.0.1/8123"


@pytest.fixture
def root(tmp_path):
    put(tmp_path / "project/server.py", SERVER)
    require(not command_tool(tmp_path / "project").confirm, "bubblewrap is missing or cannot start")
    yield tmp_path / "project"
    stop_jobs()


def start(command):
    return call("run_command", command=command, background=True)


async def texts(root, replies, store=None, session=None, **options):
    tools = command_tools(root, **options)
    agent, backend = scripted([*replies, "Done."], tools, store=store, mode="auto")
    assert (await agent.session(session).send("Go")).status == "done"
    return [result["text"] for result in results(backend)][-len(replies) :]


async def test_a_later_command_reaches_a_server_until_it_is_stopped(root):
    ask = call("run_command", command=ASK, access="read")
    replies = [start(f"{sys.executable} server.py"), call("job", id=1, until="listening"), ask]
    replies += [call("job", id=1, until="served"), call("job", id=1, action="stop"), ask]
    started, _, answer, log, stopped, refused = await texts(root, replies)
    assert "is running" in started and answer == "Exit code 0\nhello"
    assert log.endswith("is running.\nserved") and "was stopped" in stopped
    assert "refused" in refused
    assert "browser and network or full commands cannot" in started


async def test_a_network_command_is_told_why_it_misses_a_job(root):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (run, _), notes = command_tools(root), {}
        run_directly(run, {"command": "echo up; sleep 60", "background": True}, notes)
        ask = {"command": ASK.replace("8123", str(closed.getsockname()[1])), "access": "network"}
        assert "start the job again" in run_directly(run, ask, notes).text


async def test_a_failure_inside_a_pipeline_fails_a_command_and_a_job(root):
    replies = [call("run_command", command=c) for c in ("false | tail", "true | tail")]
    replies += [start("false | tail"), call("job", id=1, action="wait"), "Done."]
    session = scripted(replies, command_tools(root), mode="auto")[0].session()
    await session.send("Go")
    command, sound, _, job = map(has_failed, of_type(session, "tool_finished"))
    assert command and job and not sound


async def test_a_rewind_says_that_a_reading_job_goes_on(root):
    job = call("run_command", command="echo up; sleep 60", access="read", background=True)
    session = scripted([job, "Done."], command_tools(root))[0].session()
    await session.send("Go")
    plan = rewind_in_detail(runner_of(session), None, dry_run=True)
    assert describe_rewind(plan, session.id, False).startswith("Not stopped:\n  Job 1 (echo up")


def test_an_ordinary_user_reaches_a_server_too(root):
    program = f"""if True:
        from minimal_agents.tools.builtin.shell.command import command_tools
        from minimal_agents.tools.direct import run_directly
        (run, job), notes = command_tools("."), dict()
        run_directly(run, dict(command="{sys.executable} server.py", background=True), notes)
        run_directly(job, dict(id=1, until="listening"), notes)
        print(run_directly(run, dict(command="{ASK}"), notes).text)"""
    assert "Exit code 0\nhello" in as_ordinary_user(program, root)


async def test_another_session_sees_neither_the_job_nor_its_port(root):
    await texts(root, [start(f"{sys.executable} server.py"), call("job", id=1, until="listening")])
    replies = [call("run_command", command=ASK), call("job", id=1, action="stop")]
    refused, unknown = await texts(root, replies)
    assert "refused" in refused and "There are no jobs" in unknown


async def test_a_job_that_ends_unobserved_is_reported_once(root):
    job = start("echo begun; until [ -e go ]; do sleep .01; done; echo built; exit 3")
    replies = [job, "Started.", call("run_command", command="true"), "Done."]
    agent, backend = scripted(replies, command_tools(root), mode="auto")
    session = agent.session()
    await session.send("Go")
    put(root / "go", "")
    until(lambda: not running_jobs(session.id))
    await session.send("And?")
    told = [str(sent["messages"]).count("ended with exit code 3") for sent in backend.calls]
    assert told == [0, 0, 1, 1]


async def test_what_a_command_leaves_running_is_not_stopped_in_silence(root):
    (text,) = await texts(root, [call("run_command", command="sleep 60 &")])
    assert "was stopped" in text and "background=true" in text


@pytest.mark.parametrize(
    ("ending", "sandbox", "told"),
    [("os.kill(os.getpid(), 9)", False, "crashed"), ("", True, "exited")],
)
async def test_a_job_ends_with_our_process_and_the_next_one_says_so(root, ending, sandbox, told):
    store = root.parent / "s.db"
    program = f"""if True:
        import asyncio, os
        from tests.tools.builtin.test_jobs import call, start, texts
        replies = [start({HOLDER + "wait"!r}), call("job", id=1, until="started")]
        asyncio.run(texts({str(root)!r}, replies, {str(store)!r}, "s", sandbox={sandbox}))
        {ending}"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert holder_ends(root) and ("was stopped" in done.stderr) == (not ending)
    (listing,) = await texts(root, [call("job")], store, "s")
    assert listing.startswith("Job 1") and told in listing


async def test_deleting_a_session_stops_its_jobs(root):
    replies = [start(HOLDER + "wait"), call("job", id=1, until="started"), "Done."]
    session = scripted(replies, command_tools(root), mode="auto")[0].session()
    await session.send("Go")
    assert "sleep 60" in session.rewind(dry_run=True).cannot_undo[0]
    session.delete()
    assert holder_ends(root) and not running_jobs(session.id)
