"""An answer belongs to one question, and what happened in the world outlasts a rewind."""

import asyncio

import pytest

from minimal_agents import ConfigError, SessionBusy, tool
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.answers import Answer
from minimal_agents.runtime.commands import Resume, Start
from tests.support.scripts import call, of_type, results, scripted
from tests.support.ways import PAY, WIRE, bank


def unreliable(ledger, confirm=False):
    """Its first payment goes through, and the reply is lost."""

    def pay(cents: int) -> str:
        ledger.append(cents)
        if len(ledger) == 1:
            raise ConnectionResetError
        return "paid"

    return tool(pay, confirm=confirm)


async def test_an_old_answer_does_not_fit_the_next_question_at_its_step(any_store):
    ledger = []
    script = [WIRE, call("wire", cents=9999), "ok"]
    session = scripted(script, bank(ledger), store=any_store)[0].session()
    (small,) = (await session.send("small")).pending
    session.rewind()
    (huge,) = (await session.send("huge")).pending
    assert small.step == huge.step
    for stale in (session.approve(seq=small.seq), session.deny(step=small.step, seq=small.seq)):
        with pytest.raises(ConfigError, match=f"Question {small.seq} is not waiting.*{huge.seq}"):
            await stale
    assert (ledger, session.result.pending) == ([], [huge])
    assert ((await session.approve(seq=huge.seq)).text, ledger) == ("ok", [9999])


async def test_a_question_that_a_rewind_opens_again_has_a_new_seq():
    ledger = []
    session = scripted([WIRE, "ok"], bank(ledger))[0].session()
    (asked,) = (await session.send("go")).pending
    waiting = len(session.events())
    await session.approve(seq=asked.seq)
    session.rewind(waiting)
    with pytest.raises(ConfigError, match="not waiting"):
        await session.approve(seq=asked.seq)
    (again,) = session.result.pending
    assert (ledger, again.step, again.kind) == ([2], asked.step, "unknown_outcome")


async def test_a_repeated_key_changes_nothing_even_after_a_rewind(any_store):
    ledger = []
    session = scripted([WIRE, "ok", WIRE], bank(ledger), store=any_store)[0].session()
    runner, start = runner_of(session), Start("go", key="k")
    started = await runner.submit(start)
    approval = Resume(Answer(True, step=(await runner.advance_as_worker()).pending[0].step), "k")
    await runner.submit(approval)
    await runner.advance_as_worker()
    session.rewind()
    assert (await session.send("again")).status == "waiting"

    before = session.events()
    assert await runner.submit(start) == await runner.submit(approval) == started
    with pytest.raises(ConfigError, match="another answer"):
        await runner.submit(Resume(Answer(False, step="1.2"), "k"))
    assert (session.events(), ledger) == (before, [2])


@pytest.mark.parametrize("outcome", ["unknown", "known"])
async def test_an_effect_that_a_rewind_cannot_undo_is_not_repeated_unasked(outcome):
    ledger = []
    tools = [unreliable(ledger)] if outcome == "unknown" else bank(ledger)
    session = scripted([PAY, "ok", PAY, "ok"], tools)[0].session()
    await session.send("go")
    assert session.rewind().cannot_undo
    (asked,) = (await session.send("go")).pending
    assert (asked.kind, ledger) == ("unknown_outcome", [1])
    assert ((await session.approve(seq=asked.seq)).text, ledger) == ("ok", [1, 1])


async def test_tokens_that_were_spent_outlast_a_rewind():
    costly = {"content": "ok", "usage": {"prompt_tokens": 100}}
    session = scripted([costly, "Partly."], max_total_tokens=100)[0].session()
    await session.send("go")
    session.rewind(1)
    result = await session.resume()
    assert (result.status, result.usage.input_tokens >= 100) == ("limit", True)


@pytest.mark.parametrize("to", [0, 1])
async def test_a_rewound_session_is_not_running_and_takes_input(to):
    session = scripted(["a", "b"])[0].session()
    await session.send("one")
    session.rewind(to)
    assert await runner_of(session).advance_as_worker() is None
    await runner_of(session).submit(Start("two"))
    assert (await runner_of(session).advance_as_worker()).text == "b"


async def test_a_person_can_say_that_it_happened_and_give_the_result(any_store):
    ledger = []
    agent, backend = scripted([PAY, PAY, "ok", PAY, "ok"], [unreliable(ledger)], store=any_store)
    session = agent.session()
    (asked,) = (await session.send("go")).pending
    assert (await session.resolve({"receipt": 7}, seq=asked.seq)).text == "ok"
    assert (ledger, results(backend)[-1]["data"]) == ([1], {"receipt": 7})
    await session.replay()
    assert ((await session.send("pay once more")).status, ledger) == ("done", [1, 1])


async def test_an_approval_cannot_be_resolved():
    ledger = []
    session = scripted([WIRE, "ok"], bank(ledger))[0].session()
    await session.send("go")
    with pytest.raises(ConfigError, match="Approve or deny"):
        await session.resolve("paid")
    assert of_type(session, "human_answered") == ledger == []


async def test_of_two_approvals_at_once_the_second_does_not_answer_the_next_question(tmp_path):
    ledger, script = [], [WIRE, call("wire", cents=1000), "ok"]
    first, backend = scripted(script, bank(ledger), store=tmp_path / "s.db")
    second = scripted([], bank(ledger), store=tmp_path / "s.db")[0]
    second.llm = first.llm
    await first.session("s").send("go")

    solve, late = first.solve, []

    async def slow_to_reach_its_first_step(run, task):
        late.append(asyncio.ensure_future(second.session("s").approve()))
        await asyncio.sleep(0.03)
        return await solve(run, task)

    first.solve = slow_to_reach_its_first_step
    await first.session("s").approve()
    with pytest.raises((ConfigError, SessionBusy)):
        await late[0]
    assert (ledger, len(backend.calls)) == ([2], 2)


async def test_a_second_rewind_forgets_no_effect_that_a_person_had_resolved():
    ledger = []
    session = scripted([PAY, "ok", PAY, "ok", PAY], bank(ledger))[0].session()
    await session.send("go")
    session.rewind()
    await session.send("go")
    await session.resolve("paid")
    session.rewind()
    assert ((await session.send("go")).status, ledger) == ("waiting", [1])
