import contextlib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import ConfigError
from minimal_agents.yaml_text import parse_yaml, read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes("a: |\n  查发票\nb: 2\n".replace("\n", newline).encode(encoding))
    assert read_yaml(tmp_path / "a").data == {"a": "查发票\n", "b": 2}


def test_western_accents_are_not_taken_for_chinese(tmp_path):
    (tmp_path / "a").write_bytes("name: Größe\n".encode("cp1252"))
    assert read_yaml(tmp_path / "a").data == {"name": "Größe"}


def test_only_plain_values_are_typed():
    text = "[no, 007, 1.5, -2, False, ~, '1', 2024-01-02]"
    assert parse_yaml(text).data == ["no", "007", 1.5, -2, False, None, "1", "2024-01-02"]
    assert parse_yaml("[1, true]", strings=True).data == ["1", "true"]


def test_keys_have_lines_and_anchors_merge():
    document = parse_yaml("base: &b {x: 1, y: 1}\nall:\n  - <<: *b\n    y: 2\n---\n", "c.yaml")
    assert document.data["all"] == [{"x": 1, "y": 2}]
    assert (document.line("all", 0, "y"), document.line("all", 5)) == (4, 2)
    assert str(document.error("Wrong.", "all")) == "c.yaml, line 2: Wrong."


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a: 1\nb: x: y", "line 2.*quotes"),
        ("a:\n\t- b", "line 2.*tabs"),
        ("a: 1\nb: [x\nc: 2", "line 2.*bracket"),
        ('a: "C:\\Users"', "line 1.*single quotes"),
        ("a: 1\nb：2\nc: 3", "line 2.*ASCII colon"),
        ("a:\xa0x\nb: 2", "no-break"),
        ("```yaml\na: 1\n```", "Remove the ```"),
        ("a: 1\na: 2", "line 2.*twice"),
        ("a: !!python/name:os.getcwd", "tag"),
        ("a: &a [*a]", "no anchor"),
        ("a: 1\n---\nb: 2", "second document"),
        pytest.param(BOMB, "aliases", id="bomb"),
        pytest.param("[" * 100_000, "Flatten", id="deep"),
        pytest.param("a" * 2_000_000, "larger", id="huge"),
    ],
)
def test_a_refusal_names_the_place_and_the_fix(text, complaint):
    with pytest.raises(ConfigError, match=f"c.yaml.*{complaint}"):
        parse_yaml(text, "c.yaml")


TEXT = st.text("ab 发:#'\n-")
DATA = st.recursive(
    TEXT | st.integers(-99, 99) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@settings(derandomize=True, database=None, deadline=None)
@given(DATA, st.text("a1:-[]{}&*!|>'\"\n\t ?<,%._e", max_size=20))
def test_data_comes_back_and_noise_raises_only_our_error(data, noise):
    assert parse_yaml(yaml.safe_dump(data, allow_unicode=True)).data == data
    with contextlib.suppress(ConfigError):
        parse_yaml(noise)


@pytest.mark.parametrize("newline", ["\r", "\r\n", "\r\r\n"])
def test_an_empty_line_is_kept_whatever_ends_it(tmp_path, newline):
    (tmp_path / "a.yaml").write_bytes("a: |\n  b\n\n  c\n".replace("\n", newline).encode())
    assert read_yaml(tmp_path / "a.yaml").data == {"a": "b\n\nc\n"}
