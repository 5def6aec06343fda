import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minimal_agents import ConfigError
from minimal_agents.folder.settings import Settings, load_settings


@pytest.fixture
def load(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path)

    return read


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("name: a\nmodle: x", 2, "Did you mean model?"),
        ("limits:\n  max_turns: many", 2, "a whole number"),
        ("limits:\n  max_turns: 0", 2, "from 1 up"),
        ("permissions:\n  mode: readonly", 2, "Did you mean read-only?"),
        ("permissions:\n  deny:\n    - a\n    - 'b(c'", 4, "b(c"),
        ("mcp_servers:\n  - name: a\n    comand: x", 3, "Did you mean command?"),
        ("mcpServers:\n  a:\n    comand: x", 3, "Did you mean command?"),
        ("sub_agents:\n  - description: x", 2, "needs the key name"),
        ("\nmodel: ${NOBODY_SET_THIS}", 2, "NOBODY_SET_THIS"),
        ("mode: ask\npermissions: {mode: auto}", 2, "second time"),
        ("tool_routes:\n  a:\n    patterns:\n      - a\n      - (", 5, "(?P<argument>"),
        ("mcp_servers: [{name: a}]\nmcpServers:\n  a: {url: x}", 3, "two servers named a"),
        ('name: a\n{\n  "mcpServers": {\n    "a": {"comand": "x"}}\n}', 4, "mean command?"),
        ("system_prompt: Write ${price}", 1, "$${price}"),
        ("workspace: /", 1, "not a key"),
        ("model:x", 1, "space after the colon"),
        ("name: a\nmodel: [a", 2, "Close the bracket"),
        (
            'name: a\n{\n\t"servers": {\n\t\t// ours\n\t\t"a": {"url": "x"},\n\t}\n}',
            4,
            "// comment",
        ),
        ('name: a\n{\n  // ours\n  "servers": {}}', 3, "// comment"),
        ('name: a\n// ours\n{"servers": {}}', 2, "// comment"),
        ('"servers": {\n  // "off": {"command": "x"},\n}', 2, "// comment"),
        ('{"servers": {"a": {"args": ["x",\n  "y" /* why */]}}}', 2, "/* comment"),
    ],
)
def test_a_fault_names_the_file_the_line_and_a_fix(load, text, line, fix):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert f"config.yaml, line {line}" in str(caught.value)
    assert fix in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_values_are_read_as_they_were_meant(load, monkeypatch, encoding):
    monkeypatch.setenv("TURNS", "7")
    text = """
skill_keywords: {invoice: [发票, 3.10, no], one: 报销}
thinking: no
model:
max_turns: ${TURNS}
system_prompt: ${NOBODY_SET_THIS:-你好} $${HOME}
"""
    read = load(text.replace("\n", "\r\n"), encoding)
    assert read.skill_keywords == {"invoice": ("发票", "3.10", "no"), "one": ("报销",)}
    assert (read.thinking, read.model, read.max_turns) == (False, None, 7)
    assert (read.system_prompt, read.way_of_working) == ("你好 ${HOME}", "routed")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize(
    "around", ["%s", "mcp_servers: [{name: a}]\n%s\nname: b", "mcp_servers: %s"]
)
def test_a_block_is_pasted_whole_with_another_programs_keys(load, around, indent):
    entry = {"command": "uvx", "args": ["x", 1], "autoApprove": [], "transportType": "stdio"}
    server = load(around % json.dumps({"mcpServers": {"t": entry}}, indent=indent)).mcp_servers[-1]
    assert (server.name, server.command, server.args) == ("t", "uvx", ("x", "1"))


def test_trailing_commas_and_slashes_that_start_no_comment_are_read(load):
    block = (
        '{\n\t"servers": {\n\t\t# a // b\n\t\t"a": {"args": ["http://x", "\\" // y",],},\n\t},\n}'
    )
    read = load(f'name: a\n{block}\nhide: [/*]\nsystem_prompt: |\n  {{"a": 1}} // text\n')
    assert read.mcp_servers[0].args == ("http://x", '" // y')
    assert (read.hide, read.system_prompt) == (("/*",), '{"a": 1} // text\n')


def test_a_route_may_be_named_like_a_rule_and_its_arguments_expand_at_any_depth(load):
    text = (
        "tool_routes: {ask: {keywords: [问 一下], arguments: {to: [{a: '${NOBODY_SET:-b}'}, 1]}}}"
    )
    route = load(text).tool_routes["ask"]
    assert (route.keywords, route.arguments) == (("问 一下",), {"to": [{"a": "b"}, 1]})


def test_flags_add_to_rules_and_a_key_stays_with_its_server():
    base = Settings(model="deepseek:a", api_key="k", deny=("a",))
    assert base.overridden({"deny": ["b"]}).deny == ("a", "b")
    assert base.overridden({"model": "deepseek:b"}).api_key == "k"
    assert base.overridden({"model": "openai:b"}).api_key is None
    assert base.overridden({"base_url": "http://127.0.0.1:1"}).api_key is None


WORDS = ["limits", "mode", "deny", "mcp_servers", "mcpServers", "sub_agents", "tool_routes"]
WORDS += ["name", "arguments", "route_keywords", "env", "a", "1", "null", "${A:-}"]
TREES = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=6,
)


@given(TREES)
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
def test_any_shape_is_read_or_refused_in_words(load, tree):
    with contextlib.suppress(ConfigError):
        assert isinstance(load(repr(tree)), Settings)
