"""The agent as an editor sees it, through the official SDK's client."""

import asyncio
import base64
import contextlib
import socket
import sys
from functools import partial
from pathlib import Path

import acp
import pytest
from acp import schema

from minimal_agents import AgentBase, ScriptedLLMBackend, tool
from minimal_agents.acp.agent import serve
from minimal_agents.acp.conversation import Opened
from minimal_agents.cli.arguments import parser
from minimal_agents.cli.commands.acp import open_for_editor
from minimal_agents.stores.opening import open_store
from tests.support.command import served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, calls

PNG = base64.b64encode(b"\x89PNG and the rest").decode()


class Editor:
    """Keeps the updates that it gets, and answers each permission request from `choices`."""

    def __init__(self, folder):
        self.folder, self.updates, self.asked, self.choices = str(folder), [], [], asyncio.Queue()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append(tool_call)
        kind = await self.choices.get()
        ids = [option.option_id for option in options if option.kind == kind]
        outcome = schema.AllowedOutcome(option_id=ids[0]) if ids else schema.DeniedOutcome()
        return schema.RequestPermissionResponse(outcome=outcome)

    async def new(self, servers=()):
        self.id = (await self.agent.new_session(self.folder, mcp_servers=list(servers))).session_id

    async def load(self, id):
        self.id = id
        return await self.agent.load_session(self.folder, id, mcp_servers=[])

    async def say(self, *blocks, choose=()):
        self.updates.clear()
        for kind in choose:
            self.choices.put_nowait(kind)
        blocks = [schema.TextContentBlock(text=b) if isinstance(b, str) else b for b in blocks]
        return (await self.agent.prompt(self.id, blocks)).stop_reason

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(getattr(update.content, "text", "") for update in self.of(kind))

    def plans(self):
        return [[(e.content, e.status) for e in update.entries] for update in self.of("plan")]


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.01)


@pytest.fixture
def store(tmp_path_factory):
    return open_store(tmp_path_factory.mktemp("store") / "s.db")


@pytest.fixture
def editor(store, tmp_path):
    """Connects an editor to the command's agent on a model server, or to an agent object."""

    @contextlib.asynccontextmanager
    async def connected(model, *flags):
        def own(cwd, id, servers):
            return contextlib.nullcontext(Opened(model.session(id), cwd, "ask", print))

        opener = own
        if not isinstance(model, AgentBase):
            arguments = parser().parse_args(["acp", *served_by(model), "--no-sandbox", *flags])
            opener = partial(open_for_editor, arguments, store)
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        serving = asyncio.create_task(serve(opener, store, *theirs))
        client = Editor(tmp_path)
        client.agent = acp.connect_to_agent(client, ours[1], ours[0])
        assert (await client.agent.initialize(1)).protocol_version == 1
        try:
            yield client
        finally:
            ours[1].close()
            await serving
            await client.agent.close()
            theirs[1].close()

    return connected


async def test_text_and_thinking_stream_and_a_failure_is_an_error(editor, model):
    async with editor(model) as zed:
        await zed.new()
        assert await zed.say("say Good day") == "end_turn"
        assert [u.content.text.strip() for u in zed.of("agent_message_chunk")] == ["Good", "day"]
        assert zed.text("agent_thought_chunk") == "Let me think."
        assert not zed.of("user_message_chunk")
        with pytest.raises(acp.RequestError, match="No such thing"):
            await zed.say("break")
        assert await zed.say("add 2+3") == "end_turn" and zed.text() == "Got: 2+3 = 5.0"


async def test_each_edit_is_shown_as_a_diff_and_runs_only_if_allowed(editor, tmp_path):
    lines = [f"line {n}\n" for n in range(20)]
    (file := tmp_path / "a.txt").write_text("".join(lines))
    edit = call("edit_file", path="a.txt", old="line 9\n", new="-- nine\n")
    with ModelServer([calls(edit, call("write_file", path="b.txt", content="b")), "Done"]) as model:
        async with editor(model) as zed:
            await zed.new()
            assert await zed.say("edit", choose=["allow_once", "reject_once"]) == "end_turn"
    assert "-- nine" in file.read_text() and not (tmp_path / "b.txt").exists()
    changed, created = (asked.content[1] for asked in zed.asked)
    assert (changed.path, changed.old_text) == (str(file), "".join(lines[6:13]))
    assert changed.new_text == changed.old_text.replace("line 9", "-- nine")
    assert (created.old_text, created.new_text) == (None, "b\n")
    assert [u.tool_call_id for u in zed.of("tool_call")] == [a.tool_call_id for a in zed.asked]
    assert [u.status for u in zed.of("tool_call_update")] == ["in_progress", "completed", "failed"]
    assert zed.of("tool_call_update")[1].content == [changed]


async def test_cancelling_stops_a_reply_and_withdraws_a_question(editor, model, store, tmp_path):
    async with editor(model) as zed:
        await zed.new()
        at_once = await asyncio.gather(zed.say("slow"), zed.agent.cancel(zed.id))
        assert at_once[0] == "cancelled"
        for text, under_way in (("slow", zed.text), ("write oak", lambda: zed.asked)):
            turn = asyncio.create_task(zed.say(text))
            await until(under_way)
            await zed.agent.cancel(zed.id)
            assert await turn == "cancelled" == store.sessions()[0].status
        assert zed.of("tool_call_update")[-1].status == "failed"
        assert await zed.say("hi") == "end_turn" and zed.text().strip().startswith("Hello")
    assert not (tmp_path / "out.txt").exists()


async def test_a_load_shows_the_history_and_asks_an_open_approval_again(editor, model, tmp_path):
    async with editor(model) as zed:
        await zed.new()
        await zed.say("add 2+3")
        turn = asyncio.create_task(zed.say("write oak"))
        await until(lambda: zed.asked)
    await asyncio.gather(turn, return_exceptions=True)

    async with editor(model, "--mode", "auto") as again:
        listed = (await again.agent.list_sessions(cwd=str(tmp_path))).sessions
        assert [(info.session_id, info.title) for info in listed] == [(zed.id, "add 2+3")]
        assert not (await again.agent.list_sessions(cwd=str(tmp_path.parent))).sessions
        assert (await again.load(zed.id)).modes.current_mode_id == "ask"
        assert [u.content.text for u in again.of("user_message_chunk")] == ["add 2+3", "write oak"]
        assert again.text() == "Got: 2+3 = 5.0" and not again.asked
        await until(lambda: again.asked)
        assert again.asked == zed.asked
        # An editor that will not answer outside a turn is asked once more, before the next message.
        await again.say("hi", choose=[None, "allow_once"])
        assert "Created out.txt" in again.text() and "Hello" in again.text()
        assert (tmp_path / "out.txt").read_text() == "oak"

        with pytest.raises(acp.RequestError, match="no session"):
            await again.load("other")
        again.folder = str(tmp_path.parent)
        with pytest.raises(acp.RequestError, match="Continue it there"):
            await again.load(zed.id)


async def test_a_session_with_no_message_yet_loads_with_its_mode(editor, model):
    async with editor(model) as zed:
        await zed.new()
        await zed.agent.set_session_mode(zed.id, "auto")
        assert (await zed.load(zed.id)).modes.current_mode_id == "auto"
    async with editor(model, "--mode", "read-only") as again:
        assert (await again.load(zed.id)).modes.current_mode_id == "read-only"


async def test_a_new_mode_holds_from_the_next_step_of_a_run(editor, tmp_path):
    wait = call("run_command", command="touch begun; until [ -e go ]; do sleep 0.02; done; echo ok")
    with ModelServer([wait, call("write_file", path="a", content="a"), "Done"]) as model:
        async with editor(model) as zed:
            await zed.new()
            await zed.agent.set_session_mode(zed.id, "auto")
            turn = asyncio.create_task(zed.say("work", choose=["reject_once"]))
            await until((tmp_path / "begun").exists)
            await zed.agent.set_session_mode(zed.id, "ask")
            (tmp_path / "go").touch()
            assert await turn == "end_turn"
    assert [asked.kind for asked in zed.asked] == ["edit"] and not (tmp_path / "a").exists()
    assert [u.status for u in zed.of("tool_call_update")] == ["in_progress", "completed", "failed"]


async def test_pictures_and_files_reach_the_model(editor, model, tmp_path):
    picture = schema.ImageContentBlock(data=PNG, mime_type="image/png")
    link = schema.ResourceContentBlock(name="a b", uri=(tmp_path / "a b.py").as_uri())
    file = schema.TextResourceContents(uri=f"{(tmp_path / 'c.md').as_uri()}#L2:3", text="```\nx")
    async with editor(model) as zed:
        await zed.new()
        await zed.say("Compare", link, schema.EmbeddedResourceContentBlock(resource=file), picture)
        text, image = model.requests[-1]["messages"][-1]["content"]
        assert text["text"] == "Compare a b.py c.md#L2:3\n\nc.md#L2:3:\n````\n```\nx\n````"
        assert image["image_url"]["url"].endswith(PNG)
        assert await zed.say(picture) == "end_turn"
        with pytest.raises(acp.RequestError, match="no audio"):
            await zed.say(schema.AudioContentBlock(data=PNG, mime_type="audio/wav"))


async def test_a_plan_agents_steps_are_the_plan(editor):
    with ModelServer(['{"steps": ["One", "Two"]}', "1", "2", "All done."]) as model:
        async with editor(model, "--strategy", "plan") as zed:
            await zed.new()
            await zed.say("work")
    assert [[status for _, status in plan] for plan in zed.plans()] == [
        ["pending", "pending"],
        ["in_progress", "pending"],
        ["completed", "in_progress"],
        ["completed", "completed"],
    ]
    assert zed.text() == "All done." and len(zed.of("agent_message_chunk")) == 2


async def test_the_editors_mcp_servers_are_used_and_a_broken_one_is_reported(editor):
    script = str(Path(__file__).parent.parent / "mcp/servers/shop.py")
    shop = schema.McpServerStdio(name="shop", command=sys.executable, args=[script], env=[])
    broken = schema.McpServerStdio(name="broken", command="no-such-program", args=[], env=[])
    with ModelServer([call("mcp_cities"), "Done"]) as model:
        async with editor(model) as zed:
            await zed.new([shop, broken])
            await zed.say("cities", choose=["allow_once"])
    assert zed.asked and "北京" in zed.of("tool_call_update")[-1].content[0].content.text
    assert "no-such-program" in zed.text()


async def test_the_model_can_show_a_plan_and_ask_the_user(editor):
    items = [{"text": "Ask", "status": "done"}, {"text": "Paint", "status": "in_progress"}]
    ask = call("ask_user", question="Which colour?", options=["red", "blue"])
    with ModelServer([call("todo", items=items), ask, "Done"]) as model:
        async with editor(model, "--menu", "full") as zed:
            await zed.new()
            assert await zed.say("paint") == "end_turn"
            assert zed.plans() == [[("Ask", "completed"), ("Paint", "in_progress")]]
            assert "Which colour?" in zed.text() and "2. blue" in zed.text()
        async with editor(model) as again:
            await again.load(zed.id)
            assert "Which colour?" in again.text()
            await again.say("no red, please")
            assert again.text().strip() == "Done" and not again.asked
    assert "The user answered: no red, please" in model.requests[-1]["messages"][-1]["content"]


async def test_only_a_typed_answer_repeats_a_call_whose_outcome_is_unknown(editor, tmp_path):
    command, ledger = call("run_command", command="echo x >> ledger; sleep 60"), tmp_path / "ledger"
    with ModelServer([command, command, "Done"]) as model:
        async with editor(model, "--mode", "auto") as zed:
            await zed.new()
            turn = asyncio.create_task(zed.say("work"))
            await until(lambda: ledger.exists() and ledger.read_text())
            await zed.agent.cancel(zed.id)
            await turn
            for reply in ("go on", "yes, but later"):
                await zed.say(reply, choose=["allow_once"])
                assert "outcome unknown" in zed.text()
            await zed.say("resolve It printed x")
    assert "It printed x" in model.requests[-1]["messages"][-1]["content"]
    assert ledger.read_text() == "x\n" and not zed.asked


async def test_a_command_that_exits_with_an_error_has_failed(editor):
    lines = "true", "false", "seq 30000; false"
    with ModelServer([calls(*(call("run_command", command=c) for c in lines)), "Done"]) as model:
        async with editor(model, "--mode", "auto") as zed:
            await zed.new()
            await zed.say("work")
    ends = [update for update in zed.of("tool_call_update") if update.content]
    assert [end.status for end in ends] == ["completed", "failed", "failed"]
    assert "cut" in ends[-1].content[0].content.text


async def test_the_question_about_a_script_lists_every_call(editor):
    code = "for n in range(30):\n    write_file(f'file-{n}.txt', 'x')"
    with ModelServer([call("run_code", code=code), "Done"]) as model:
        async with editor(model, "--code") as zed:
            await zed.new()
            await zed.say("work", choose=["reject_once"])
    shown = "".join(part.content.text for part in zed.asked[0].content)
    assert all(f"file-{n}.txt" in shown for n in range(30))


class Shipper(AgentBase):
    async def solve(self, run, task):
        answer = await run.human("Ship it?")
        await run.sleep(0.05)
        return f"{answer.approved}: {answer.text}"


async def test_the_codes_own_question_takes_words_and_never_guesses_consent(editor, store):
    async with editor(Shipper("shipper", ScriptedLLMBackend([]), store=store)) as zed:
        await zed.new()
        for reply, answer in (("Yes, by air", True), ("不", False), ("wait a day", False)):
            assert await zed.say("go") == "end_turn" and zed.text().strip() == "Ship it?"
            await zed.say(reply, choose=["reject_once"] * reply.startswith("wait"))
            assert zed.text().endswith(f"{answer}: {reply}")
        assert [asked.title for asked in zed.asked] == ["Ship it?"]


class Packer(AgentBase):
    async def solve(self, run, task):
        await run.call(tool(lambda: "Packed", name="pack", confirm=True), {})
        return f"Shipped: {(await run.human('Ship it?')).approved}"


async def test_a_message_never_answers_a_question_that_came_after_it(editor, store):
    agent = Packer("packer", ScriptedLLMBackend([]), store=store)
    await agent.session("s").send("go")
    async with editor(agent) as zed:
        await zed.load("s")
        await until(lambda: zed.asked)
        turn = asyncio.create_task(zed.say("yes"))
        await asyncio.sleep(0)  # it is sent, and so comes before the reply to the approval
        zed.choices.put_nowait("allow_once")
        await turn
        assert "Shipped" not in zed.text() and "was not taken" in zed.text()
        assert zed.text().count("Ship it?") == 1
        await zed.say("no")
        assert zed.text().strip() == "Shipped: False"
