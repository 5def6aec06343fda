import pytest

from minimal_agents import ConfigError, MinimalAgent, ScriptedLLMBackend
from minimal_agents.skills import SkillLoader, SkillResolver


def write(folder, name, text):
    (folder / name).mkdir()
    (folder / name / "SKILL.md").write_text(text, encoding="utf-8")


def test_a_loader_lists_describes_and_reloads(tmp_path):
    write(tmp_path, "b", "---\nname: writing\ndescription: 写作\n---\nBe clear.\n")
    loader = SkillLoader(tmp_path)
    assert loader.get_descriptions() == "- writing: 写作"
    write(tmp_path, "a", "---\nname: zebra\n---\nStripes.")
    loader.reload()
    assert loader.list_skills() == ["writing", "zebra"]
    assert loader.get_skill("zebra").body == "Stripes."


def test_a_skill_joins_the_one_system_message_and_adds_no_tool(tmp_path):
    write(tmp_path, "tone", "Speak to $ARGUMENTS for $5.")
    backend, skills = ScriptedLLMBackend(["a", "b"]), SkillResolver(SkillLoader(tmp_path))
    agent = MinimalAgent("a", backend, system_prompt="Base.", skill_resolver=skills)
    agent.run("hi", skill="tone", skill_args="kids")
    agent.run("again")
    assert backend.calls[0]["messages"] == [
        {"role": "system", "content": "Base.\n\nSpeak to kids for $5."},
        {"role": "user", "content": "hi"},
    ]
    assert not backend.calls[0]["tools"]
    assert backend.calls[1]["messages"][0]["content"] == "Base."
    with pytest.raises(ConfigError, match="The skills are: tone"):
        agent.run("hi", skill="tune")


@pytest.mark.parametrize(
    ("body", "arguments", "text"),
    [
        ("$ARGUMENTS[1] from $ARGUMENTS[0]", 'C:\\it\'s "New York"', "New York from C:\\it's"),
        ("$ARGUMENTS[0], $ARGUMENTS[1]", "$ARGUMENTS", "$ARGUMENTS, $ARGUMENTS[1]"),
        (
            "写$ARGUMENTS的诗 $ARGUMENTS_FILE `${input}`",
            "茶",
            "写茶的诗 $ARGUMENTS_FILE `${input}`",
        ),
        ("${CLAUDE_SKILL_DIR}/a {baseDir}/b", "", "FOLDER/a FOLDER/b"),
    ],
)
def test_a_placeholder_is_filled_whole_or_stays(tmp_path, body, arguments, text):
    write(tmp_path, "go", body)
    backend = ScriptedLLMBackend(["ok"])
    MinimalAgent("a", backend, skills=tmp_path).run(f"/go {arguments}")
    folder = str((tmp_path / "go").resolve())
    assert backend.calls[0]["messages"][0]["content"].endswith(text.replace("FOLDER", folder))
