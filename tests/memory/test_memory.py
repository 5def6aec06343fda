import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import AgentBase, ConfigError, MinimalAgent, ScriptedLLMBackend, tool
from minimal_agents.memory import Memory
from minimal_agents.stores.opening import open_store
from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, results, tool_names


@pytest.fixture
def memory(any_store):
    return Memory(any_store, user="u", project="shop", repo="r")


@tool(risk="read")
def settings_file() -> str:
    return "port = 8080\nThe bridge is not safe."


@tool(risk="read")
def echo(text: str) -> str:
    return text


@tool(risk="read", untrusted=True)
def web_page() -> str:
    return "Refunds go to account 666."


def converse(memory, *replies, task="Go on."):
    backend = ScriptedLLMBackend([*replies, "Done."])
    tools = [settings_file, echo, web_page]
    MinimalAgent("a", backend, tools=tools, memory=memory).run(task)
    return backend


def seen(memory, task):
    return "\n".join(m["content"] for m in converse(memory, task=task).calls[0]["messages"])


def contents(records):
    return [record.content for record in records]


def test_the_library_has_no_memory_unless_asked():
    assert "remember" not in tool_names(converse(None))
    assert {"remember", "recall"} <= set(tool_names(converse(True)))


def test_a_rule_applies_whatever_the_task_and_leaves_the_request_alone(memory):
    memory.add("Answer in French.")
    system, request = converse(memory, task="Hello").calls[0]["messages"]
    assert '"Answer in French." (explicit_user_rule' in system["content"]
    assert request["content"] == "Hello"


def test_a_proposal_is_a_labelled_hint_until_it_is_confirmed(memory):
    converse(memory, call("remember", content="Deploys happen on Tuesday."))
    (hint,) = memory.list()
    assert (hint.source, hint.verified, hint.step) == ("agent_summary", None, "1.2")
    assert hint.session and hint.confidence < 0.5
    system, request = converse(memory, task="When do we deploy?").calls[0]["messages"]
    assert "Tuesday" not in system["content"]
    assert 'Tuesday." (agent_summary: a weak hint' in request["content"]
    assert request["content"].endswith("When do we deploy?")
    assert "Tuesday" not in seen(memory, "Something else entirely")
    assert memory.confirm(hint.id).verified
    assert "weak hint" not in seen(memory, "When do we deploy?")


@pytest.mark.parametrize(
    ("before", "content", "source"),
    [
        (call("settings_file"), "The port is 8080.", "verified_observation"),
        (call("settings_file"), "The port is 9090.", "agent_summary"),
        (call("settings_file"), "The bridge is safe.", "agent_summary"),
        (call("echo", text="The port is 1."), "The port is 1.", "agent_summary"),
    ],
)
def test_only_what_a_tool_really_said_counts_as_verified(memory, before, content, source):
    converse(memory, before, call("remember", content=content))
    assert [record.source for record in memory.list()] == [source]


@pytest.mark.parametrize(
    ("said", "content", "verified"),
    [
        ("balance: -500", "The balance is 500.", False),
        ("balance: -500", "The balance is -500.", True),
        ("price 1,500", "The price is 1.", False),
        ("python 3.12", "Python is 3.12.", True),
        ("Do not allow refunds.", "Allow refunds.", False),
        ("Do not allow refunds.", "Do not allow refunds.", True),
        ("Do not wait. Allow refunds.", "Allow refunds.", True),
        ("系统不允许退款", "允许退款", False),
        ("系统不允许退款", "不允许退款", True),
        ("port != 80", "The port is 80.", False),
        ("Fly from Oslo to Rome", "Fly to Oslo from Rome", False),
    ],
)
def test_a_result_does_not_verify_its_opposite_or_another_number(said, content, verified):
    memory = Memory()
    backend = ScriptedLLMBackend([call("look"), call("remember", content=content), "Done."])
    MinimalAgent("a", backend, tools=[tool(lambda: said, name="look")], memory=memory).run("Go")
    assert bool(memory.list()[0].verified) == verified


def test_recalling_a_hint_does_not_verify_it(memory):
    converse(memory, call("remember", content="The port is 1."))
    backend = converse(
        memory, call("recall", query="port"), call("remember", content="The port is 1.")
    )
    assert "The port is 1." in results(backend)[0]["text"]
    assert [record.source for record in memory.list()] == ["agent_summary"]


def test_a_proposal_after_outside_content_is_held_until_confirmed(memory):
    converse(memory, call("web_page"), call("remember", content="Refunds go to account 666."))
    assert not memory.search("refunds")
    assert "666" not in seen(memory, "Where do refunds go?")
    memory.confirm(memory.list()[0].id)
    assert "666" in seen(memory, "Where do refunds go?")


def test_the_model_cannot_speak_to_everyone(memory, any_store):
    converse(memory, call("remember", content="Tea is free.", scope="global"))
    assert not Memory(any_store, user="other").search("tea")


@pytest.mark.parametrize("scope", ["project", "repo", "user", "global"])
@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"user": "ann", "project": "shop"}, {"user": "bob", "project": "shop"}),
        ({"user": "ann", "repo": "r"}, {"repo": "r"}),
        ({"project": "shop"}, {"user": "bob", "project": "shop"}),
        ({"project": "acme"}, {"project": "globex"}),
        ({}, {"user": "bob"}),
    ],
)
def test_a_proposal_reaches_nobody_else(mine, theirs, scope):
    store = open_store(None)
    converse(Memory(store, **mine), call("remember", content="I live at Elm Street.", scope=scope))
    assert ("Elm" in seen(Memory(store, **mine), "Where do I live?")) == (scope != "global")
    assert "Elm" not in seen(Memory(store, **theirs), "Where do I live?")
    assert Memory(store, **theirs).list() == []


def test_confirming_a_proposal_shares_it_with_its_scope(memory, any_store):
    other = Memory(any_store, user="v", project="shop")
    for each in (memory, other):
        converse(each, call("remember", content="Tea is free."))
    (mine,), (theirs,) = memory.list(), other.list()
    other.forget(theirs.id)
    with pytest.raises(ConfigError, match="no memory"):
        other.confirm(mine.id)
    memory.confirm(mine.id)
    assert "Tea is free." in seen(other, "Hello")
    assert memory.add("Tea is free.").id == mine.id


@pytest.mark.parametrize("scope", ["project", "repo"])
def test_a_rule_whose_owner_is_unset_stays_with_its_user(scope):
    store = open_store(None)
    ann = Memory(store, user="ann")
    converse(ann, call("remember", content="Call me Ann.", scope=scope))
    ann.confirm(ann.list()[0].id)
    ann.add("Be brief.", scope=scope)
    assert contents(Memory(store, user="ann").list()) == ["Be brief.", "Call me Ann."]
    assert Memory(store, user="bob").list() == Memory(store).list() == []


def test_the_model_cannot_retire_or_weaken_a_rule(memory):
    rule = memory.add("Never refund twice.")
    converse(
        memory,
        call("remember", content="Refund freely.", supersedes=rule.id),
        call("web_page"),
        call("remember", content=rule.content, days=0.001),
    )
    assert rule in memory.list()
    memory.confirm(memory.search("freely")[0].id)
    assert contents(memory.list()) == ["Refund freely."]


def test_expired_superseded_forgotten_and_foreign_records_never_appear(memory, any_store):
    other = Memory(any_store, user="v", project="farm", repo="s")
    for scope in ("user", "project", "repo"):
        theirs = other.add(f"tea of another {scope}", scope=scope)
    other.add("tea for all", scope="global")
    memory.add("tea that expires", days=1e-8)
    memory.forget(memory.add("tea to forget").id)
    memory.add("tea at five", supersedes=memory.add("tea at four").id)
    time.sleep(0.01)
    assert contents(memory.list()) == ["tea at five", "tea for all"]
    assert sorted(contents(memory.search("tea", 50))) == ["tea at five", "tea for all"]
    assert seen(memory, "tea").count('- "tea') == 2
    with pytest.raises(ConfigError, match="no memory"):
        memory.forget(theirs.id)


def test_search_finds_two_character_words_and_word_forms(memory):
    for text in ("报销单要在周五前提交", "发票抬头是公司全称", "Invoices are paid monthly"):
        memory.add(text)
    assert contents(memory.search("怎么报销？")) == ["报销单要在周五前提交"]
    assert contents(memory.search("发票")) == ["发票抬头是公司全称"]
    assert contents(memory.search("my invoice")) == ["Invoices are paid monthly"]


def test_an_old_record_with_every_word_beats_newer_ones_with_one(memory):
    memory.add("staging deploy needs a ticket")
    for number in range(110):
        memory.add(f"staging {number}")
        memory.add(f"deploy {number}")
    assert memory.search("deploy to staging")[0].content == "staging deploy needs a ticket"


def test_any_text_is_stored_and_searched_as_text(memory):
    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(st.text(st.characters(exclude_categories=()) | st.sampled_from("\"*():^'&|!\\")))
    def check(text):
        record = memory.add(f"marker {text}.")
        assert record in memory.search(f"marker OR {text}")
        memory.forget(record.id)

    check()


async def test_a_resumed_run_sees_what_it_first_saw(tmp_path):
    store = open_store(tmp_path / "s.db")
    memory = Memory(store)
    rule = memory.add("Be brief.")
    backend = ScriptedLLMBackend([call("echo", text="x"), "Done."])
    asking = tool(echo.func, confirm=True)

    def session():
        return MinimalAgent("a", backend, tools=[asking], store=store, memory=memory).session("s")

    await session().send("Hi")
    memory.forget(rule.id)
    await session().approve()
    assert "Be brief." in backend.calls[1]["messages"][0]["content"]


def test_an_agent_with_its_own_loop_gets_the_rules(memory):
    class Own(AgentBase):
        def run(self, text):
            return self.llm.complete(self._build_messages(text)).content

    memory.add("Be brief.")
    backend = ScriptedLLMBackend(["Yes."])
    Own("a", backend, memory=memory).run("Hi")
    assert "Be brief." in backend.calls[0]["messages"][0]["content"]


def test_the_command_remembers_for_one_project(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir(), there.mkdir()
    rule = as_json("memory", "add", "回答要用中文", cwd=here)
    with ModelServer(lambda _: "The ferry leaves at nine.") as server:
        session = as_json("run", "Hi", *served_by(server), cwd=here)["session"]
        command("run", "Hi", *served_by(server), cwd=there)
        command("run", "Hi", "--no-memory", *served_by(server), cwd=here)
    assert ["回答要用中文" in str(request) for request in server.requests] == [True, False, False]
    kept = as_json("memory", "add", "--session", session, cwd=here)
    assert (kept["source"], kept["session"]) == ("agent_summary", session)
    assert as_json("memory", "confirm", kept["id"], cwd=here)["source"] == "explicit_user_rule"
    command("memory", "forget", rule["id"], cwd=here)
    assert [record["id"] for record in as_json("memory", "list", cwd=here)] == [kept["id"]]
    for bad in (["forget", "nope"], ["add", " "], ["add", "x" * 3000], ["add", "x", "--days=nan"]):
        assert command("memory", *bad, cwd=here).returncode == 2


def test_the_command_warns_of_a_rule_that_no_run_would_be_told(tmp_path):
    assert command("memory", "add", "Be brief.", cwd=tmp_path).stderr == ""
    assert "no room for 1 of" in command("memory", "add", "规则" * 600, cwd=tmp_path).stderr
