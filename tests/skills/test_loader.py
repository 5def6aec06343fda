import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import ConfigError
from minimal_agents.search import best_match
from minimal_agents.skills import Skill, SkillLoader


def write(folder, name, text, encoding="utf-8"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))


@pytest.mark.parametrize(
    ("front", "description"),
    [
        ("description: Review: bugs\nargument-hint: [file] [mode]", "Review: bugs"),
        ("description: >-\n  Two\n  lines.\nmetadata:\n  name: other", "Two lines."),
        ("description: fix issue #12 now", "fix issue #12 now"),
        ("description:\n  Use when: asked\n# a comment", "Use when: asked"),
        ('description: "Tidy" means short', '"Tidy" means short'),
        ("description: '[beta] it''s new'\nallowed-tools: Bash(git *)", "[beta] it's new"),
        ("description: no\nrequires:\n  bins: [jq]", "no"),
        ("description: 写作\nrequires: [node >= 18]", "写作"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_front_matter_loads_as_it_is_published(tmp_path, front, description, encoding):
    write(tmp_path, "a/SKILL.md", f"---\n{front}\n---".replace("\n", "\r\n"), encoding)
    assert list(SkillLoader(tmp_path)) == [Skill("a", description, source=tmp_path / "a/SKILL.md")]


def test_links_are_followed_once_and_the_earlier_source_wins(tmp_path):
    write(tmp_path, "far/group/a/SKILL.md", "far")
    write(tmp_path, "near/b.yaml", "prompt: 回答 {input}\ntools: x, y\ncounter-examples: [a, b]")
    for name, target in [("one", "far"), ("two", "far"), ("loop", "near")]:
        (tmp_path / "near" / name).symlink_to(tmp_path / target)
    loader = SkillLoader(Skill("a", body="mine"), tmp_path / "near")
    assert ([s.body for s in loader], loader.errors) == (["mine", "回答 {input}"], [])
    assert SkillLoader(tmp_path / "near").get_skill("a").body == "far"
    assert loader.get_skill("B").tools == ("x", "y")
    assert loader.get_skill("b").counter_examples == ("a", "b")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("bad/SKILL.md", "---\nname: x\nBody", "never ends"),
        ("bad/SKILL.md", "---\nname: [x\n---\n", "line 2: name"),
        ("bad/SKILL.md", "\0\1\0\0", "not text"),
        ("bad.yaml", "name: x\npromt: y", "line 2: unknown key promt. Did you mean prompt?"),
        ("bad.yaml", "prompt: {input}", "line 1: prompt must be text"),
        ("bad.yaml", "prompt: x\nrequires: [bad]", "cycle of requirements: bad -> bad"),
        ("bad.yaml", "prompt: x\nrequires: [good, gone]", "requires gone"),
    ],
)
def test_one_bad_file_is_reported_and_the_rest_load(tmp_path, file, text, cause):
    write(tmp_path, file, text)
    write(tmp_path, "good/SKILL.md", "Fine.")
    loader = SkillLoader(tmp_path)
    [error] = loader.errors
    assert (loader.list_skills(), error.name, error.path) == (["good"], "bad", tmp_path / file)
    assert cause in error.cause
    with pytest.raises(ConfigError, match="bad"):
        loader.resolve("bad")


def test_requirements_come_first_and_once():
    needs = {"top": ["right", "left"], "left": ["base"], "right": ["base"], "base": []}
    loader = SkillLoader(*(Skill(name, requires=names) for name, names in needs.items()))
    assert [skill.name for skill in loader.resolve("top")] == ["base", "right", "left", "top"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["name:", "tools:", "requires:", "limits:", *"a[]'|-#& \n\n"])))
def test_any_front_matter_gives_a_skill_or_an_error(tmp_path_factory, pieces):
    folder = tmp_path_factory.mktemp("any")
    write(folder, "a/SKILL.md", f"---\n{''.join(pieces)}\n---\nBody")
    loader = SkillLoader(folder)
    assert len(loader.errors) + len(loader.list_skills()) == 1


@pytest.mark.parametrize(
    ("text", "match"),
    [("查ＩＮＶＯＩＣＥ吧", 1), ("invoices", None), ("开发票", 1), ("发票抬头", 2), ("C++?", 2)],
)
def test_keywords_ignore_case_and_width_and_the_longest_wins(text, match):
    assert best_match(text, [(1, ["invoice", "发票", ""]), (2, ["发票抬头", "c++"])]) == match
