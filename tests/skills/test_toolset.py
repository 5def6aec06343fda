import pytest

from minimal_agents import MinimalAgent, ScriptedLLMBackend
from minimal_agents.context.tokens import estimate
from minimal_agents.skills import Skill
from minimal_agents.tools.builtin import CalculatorTool
from tests.support.scripts import call, calls, results, tool_names
from tests.support.ways import PAY, WIRE, bank

BASE = Skill("base", "Basics", "Be exact.", tools=["look", "calculator"])
BANK = Skill(
    "bank",
    "Moves money",
    "Send $ARGUMENTS.",
    tools=["pay", "wire"],
    requires=["base"],
    aliases=["银行"],
    keywords=["转账"],
    counter_examples=["river banks"],
)


def make(script, skills=(BASE, BANK), ledger=None, **more):
    backend, tools = ScriptedLLMBackend(script), bank([] if ledger is None else ledger)
    own = [*tools, CalculatorTool()]
    return MinimalAgent("a", backend, tools=own, skills=skills, **more), backend


def system(backend, request=0):
    return backend.calls[request]["messages"][0]["content"]


async def test_body_and_tools_appear_on_loading_and_outlast_a_restart(tmp_path):
    script, ledger = [PAY, call("load_skill", name="bank"), WIRE, "ok"], []
    agent, backend = make(script, ledger=ledger, store=tmp_path / "s.db")
    assert (await agent.session("s").send("go")).status == "waiting"
    assert ledger == []  # hidden at first, and then in need of approval all the same
    assert tool_names(backend, 0) == ["calculator", "load_skill"]
    assert tool_names(backend) == ["calculator", "load_skill", "pay", "wire", "look"]
    assert "Not for: river banks" in system(backend) and "Be exact" not in system(backend)
    assert system(backend) == system(backend, -1)
    assert results(backend)[-1]["text"].startswith("Be exact.\n\nSend ")

    agent, backend = make(["ok"], ledger=ledger, store=tmp_path / "s.db")
    result = await agent.session("s").approve()
    assert (result.status, result.skill, ledger) == ("done", "bank", [2])
    await agent.session("s").replay()


@pytest.mark.parametrize(
    ("text", "options", "body"),
    [
        ("go", {"skill": "bank", "skill_args": "{input}"}, "Send {input}."),
        ("/银行 5 yuan", {}, "Send 5 yuan."),
        ("帮我转账", {}, "Send (the user's request)."),
    ],
)
async def test_a_person_activates_a_skill_for_one_run(text, options, body):
    agent, backend = make(["a", "b"])
    session = agent.session()
    assert (await session.send(text, **options)).skill == "bank"
    assert system(backend).endswith(f"Be exact.\n\n{body}") and "pay" in tool_names(backend)
    assert (await session.send("/etc/hosts is what?")).skill is None
    assert "pay" not in tool_names(backend)
    await session.replay()


def test_a_missing_tool_or_folder_is_named(tmp_path):
    with pytest.warns(UserWarning, match="names the tool gone"):
        make([], [Skill("a", tools=["gone"])])
    with pytest.warns(UserWarning, match="nowhere"):
        make([], tmp_path / "nowhere")


def test_a_long_menu_is_cut_and_the_rest_are_found():
    many = [Skill(f"s{n}", "Does one of many ordinary things. " * 3) for n in range(500)]
    script = [call("find_skills", query="怎么报销"), "ok"]
    agent, backend = make(script, [*many, Skill("zz", "差旅费用报销流程")])
    agent.run("go")
    assert estimate(system(backend)) < 2100 and "zz" not in system(backend)
    assert results(backend)[0]["text"] == "- zz: 差旅费用报销流程"


def test_bundled_files_are_read_only_from_the_folder_of_the_skill(tmp_path):
    (folder := tmp_path / "pdf").mkdir()
    for name in ("SKILL.md", "guide.md", ".env", "../outside"):
        (folder / name).write_text(f"text of {name}")
    (folder / "link").symlink_to(tmp_path / "outside")
    paths = ["guide.md", ".env", "../outside", "link", str(tmp_path / "outside")]
    reads = calls(*(call("read_skill_file", skill="pdf", path=path) for path in paths))
    agent, backend = make([call("load_skill", name="pdf"), reads, "ok"], tmp_path)
    agent.run("go")
    loaded, read, *refused = results(backend)
    assert "read_skill_file: guide.md. " in loaded["text"] and str(folder) in loaded["text"]
    assert read["text"] == "text of guide.md"
    assert [result["status"] for result in refused] == ["error"] * 4


def test_a_manual_skill_is_for_people_only(tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: ship\ndisable-model-invocation: true\n---\nGo!")
    agent, backend = make([call("load_skill", name="ship"), "no", "ok"], [BASE, tmp_path])
    agent.run("hi")
    assert "ship" not in system(backend) and results(backend)[0]["status"] == "error"
    agent.run("/ship")
    assert system(backend, -1).endswith("Go!")


def test_a_published_skill_keeps_its_samples_and_gets_its_placeholders(tmp_path):
    samples = "```py\nprint(f'{input}')\n```\nUse `awk '{print $1}'`. It costs $1.50 or $9."
    body = f"Move $0 to $ARGUMENTS[1] with ${{CLAUDE_SKILL_DIR}}/go.py.\n{samples}"
    (tmp_path / "SKILL.md").write_text(f"---\nname: move\ncompatibility: Needs git\n---\n{body}")
    agent, backend = make(["ok"], skills=tmp_path)
    agent.run('/move a "b c"')
    assert f"Move a to b c with {tmp_path.resolve()}/go.py.\n{samples}" in system(backend)
    assert "Limits: Needs git" in system(backend)


def test_descriptions_are_shortened_only_as_far_as_the_menu_needs():
    about = "Makes files. " * 20 + "Use for slides. " + "More words. " * 50
    agent, backend = make(["ok"], skills=[Skill(f"s{n}", about, "Go.") for n in range(17)])
    agent.run("hi")
    assert system(backend).count("Use for slides") == 17
    assert estimate(system(backend)) < 2100
