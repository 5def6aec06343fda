"""What a resumed run does, by where its log ends."""

import json
import subprocess
import sys

import pytest

from minimal_agents import AgentBase, ConfigError, LogMismatch, SessionBusy, tool
from minimal_agents.cli.output import describe
from minimal_agents.tools import ToolContext
from tests.support.command import as_json
from tests.support.scripts import call, of_type, results, scripted
from tests.support.ways import PAY, WIRE, bank


@pytest.fixture
def cut(tmp_path):
    """Runs a script, and gives a new agent's session whose log ends at a kind of event."""

    async def make(kind, script, tools, later_tools=None, **later):
        session = scripted(script, tools, store=tmp_path / "s.db")[0].session()
        result = await session.send("go")
        if result.pending:
            await session.approve()
        with session._runner.store._transaction() as db:
            seq = ends_at(db, kind)
            db.execute("DELETE FROM events WHERE seq > ?", (seq,))
            db.execute("UPDATE sessions SET seq = ?", (seq,))
        agent, backend = scripted(["after"], later_tools or tools, store=tmp_path / "s.db", **later)
        return agent.session(session.id), backend

    return make


def ends_at(db, kind):
    query = "SELECT min(seq) FROM events WHERE json_extract(event, '$.type') = ?"
    return db.execute(query, (kind,)).fetchone()[0]


async def test_a_judged_call_is_judged_again_under_todays_policy(cut):
    ledger = []
    session, backend = await cut(
        "tool_judged", [PAY, "ok"], bank([]), bank(ledger), mode="read-only"
    )
    await session.resume()
    assert (ledger, results(backend)[0]["error"]["code"]) == ([], "permission_denied")


async def test_resuming_is_never_consent_even_if_the_tool_no_longer_asks(cut):
    ledger = []
    trusting = [tool(bank(ledger)[0], name="wire")]
    session, _ = await cut("human_asked", [WIRE, "ok"], bank([]), trusting)
    assert ((await session.resume()).status, ledger) == ("waiting", [])
    with pytest.raises(ConfigError, match="waiting for a person"):
        await session.send("hurry up")
    assert ((await session.approve()).text, ledger) == ("after", [2])
    with pytest.raises(ConfigError, match="not waiting"):
        await session.approve()


@pytest.mark.parametrize(("mode", "paid"), [("ask", [2]), ("read-only", [])])
async def test_an_approval_stands_unless_todays_policy_denies(cut, mode, paid):
    ledger = []
    session, _ = await cut("human_answered", [WIRE, "ok"], bank([]), bank(ledger), mode=mode)
    assert ((await session.resume()).status, ledger) == ("done", paid)


async def test_an_idempotent_call_runs_again_with_the_same_key(cut):
    keys = []

    @tool(idempotent=True)
    def pay(cents: int, context: ToolContext):
        keys.append(context.idempotency_key)

    session, _ = await cut("tool_started", [PAY, "ok"], [pay])
    assert (await session.resume()).status == "done"
    assert keys == [keys[0], keys[0]]


@pytest.mark.parametrize(
    ("reconcile", "status", "paid", "told"),
    [
        (lambda cents: f"found {cents}", "done", [], "found 1"),
        (lambda cents: None, "done", [1], "paid"),
        (lambda cents: 1 / 0, "waiting", [], None),
    ],
    ids=["it happened", "it did not", "cannot tell"],
)
async def test_reconcile_decides_about_an_interrupted_call(cut, reconcile, status, paid, told):
    ledger = []
    careful = [tool(bank(ledger)[0], reconcile=reconcile)]
    session, backend = await cut("tool_started", [PAY, "ok"], bank([]), careful)
    assert ((await session.resume()).status, ledger) == (status, paid)
    assert (results(backend)[0]["text"] if backend.calls else None) == told
    lines = [describe(event) for event in session.events() if event.type == "tool_finished"]
    found = "ok (found by reconcile, not run again): found 1"
    assert lines == {"found 1": [found], "paid": ["ok: paid"], None: []}[told]


@pytest.mark.parametrize("at", ["human_answered", "tool_started"])
async def test_an_answer_to_an_interrupted_run_says_how_to_go_on(cut, at):
    ledger = []
    session, _ = await cut(at, [WIRE, "ok"], bank([]), bank(ledger))
    with pytest.raises(ConfigError, match=rf"was interrupted.*minimal-agents resume {session.id}"):
        await session.approve()
    session.cancel()
    with pytest.raises(ConfigError, match=r"was cancelled.*resume"):
        await session.approve()
    assert ledger == []


async def test_a_denials_reason_reaches_the_model_with_the_doubt(cut):
    ledger = []
    session, backend = await cut("tool_started", [PAY, "ok"], bank([]), bank(ledger))
    await session.resume()
    await session.deny("银行说已经付了")
    assert ledger == []
    assert "银行说已经付了" in results(backend)[0]["text"]
    assert "unknown" in results(backend)[0]["text"]


async def test_new_input_after_a_crash_cannot_repeat_the_call_unasked(cut):
    ledger = []
    session, backend = await cut("tool_started", [PAY, "ok"], bank([]), bank(ledger))
    backend._replies.insert(0, PAY)
    result = await session.send("try again")
    assert (result.pending[0].kind, ledger) == ("unknown_outcome", [])


async def test_changed_code_is_refused_and_the_approval_is_still_there(tmp_path):
    def agent_paying(cents, prompt="go"):
        class Payer(AgentBase):
            async def solve(self, run, task):
                await run.ask(prompt)
                try:
                    return (await run.call("wire", {"cents": cents})).text
                except Exception:
                    return "swallowed"

        return scripted(["ok"], bank(ledger), Payer, tmp_path / "s.db")[0].session("s")

    ledger = []
    await agent_paying(5).send("go")
    before = agent_paying(5).events()
    with pytest.raises(LogMismatch, match=r"step 1\.2.*'cents': 5\}.*'cents': 500"):
        await agent_paying(500).approve()
    assert (ledger, agent_paying(5).events()) == ([], before)
    assert ((await agent_paying(5, "reworded").approve()).text, ledger) == ("paid", [5])


async def test_a_model_error_that_the_agent_caught_recurs_on_resume():
    class Fallback(AgentBase):
        async def solve(self, run, task):
            try:
                return await run.child("try").ask(task)
            except Exception:
                return (await run.call("wire", {"cents": 1})).text

    agent, backend = scripted([lambda *_: 1 / 0, "too late"], bank([]), Fallback)
    session = agent.session()
    await session.send("go")
    assert ((await session.approve()).text, len(backend.calls)) == ("paid", 1)


async def test_a_fork_branches_and_carries_no_unused_approval():
    ledger = []
    dump = tool(lambda: "x" * 20_000, name="dump")
    agent, _ = scripted([call("dump"), WIRE, "first", "second"], [dump, *bank(ledger)])
    session = agent.session()
    await session.send("go")
    await session.approve()
    before = session.events()
    branch = session.fork(at=of_type(session, "human_answered")[0].seq)
    assert ((await branch.resume()).status, ledger) == ("waiting", [2])
    assert ((await branch.deny()).text, session.events()) == ("second", before)
    assert agent._session_store.get_artifact(
        branch.id, of_type(branch, "tool_finished")[0].artifact
    )
    with pytest.raises(ConfigError, match="cannot fork at 999"):
        session.fork(at=999)
    with pytest.raises(ConfigError, match="already exists"):
        session.fork(id=branch.id)


PROGRAM = """
import asyncio, json, sys, time
from minimal_agents import MinimalAgent

def charge():
    with open("ledger", "a") as ledger:
        ledger.write("charged\\n")
    print("in the tool", flush=True)
    time.sleep(100)

class Model:
    def complete(self, messages):
        first = messages[-1]["role"] == "user"
        return {"tool_calls": [{"name": "charge"}]} if first else "Finished."

session = MinimalAgent("shop", Model(), tools=[charge], store="s.db").session("s")
steps = {"send": lambda: session.send("go"), "resume": session.resume, "deny": session.deny}
print(json.dumps(asyncio.run(steps[sys.argv[1]]()).to_dict()))
"""


async def test_kill_9_inside_a_tool_leaves_the_effect_done_once(tmp_path):
    def start(step):
        return subprocess.Popen([sys.executable, "-c", PROGRAM, step], cwd=tmp_path, stdout=-1)

    with start("send") as first:
        assert first.stdout.readline() == b"in the tool\n"
        with pytest.raises(SessionBusy):
            await scripted([], store=tmp_path / "s.db")[0].session("s").resume()
        first.kill()
    assert as_json("sessions", "--store", tmp_path / "s.db")[0]["status"] == "interrupted"
    resumed = json.loads(start("resume").communicate()[0])
    assert resumed["status"] == "waiting"
    assert "outcome unknown" in resumed["pending"][0]["question"]
    assert json.loads(start("deny").communicate()[0])["text"] == "Finished."
    assert (tmp_path / "ledger").read_text() == "charged\n"
