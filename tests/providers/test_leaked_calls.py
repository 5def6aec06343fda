import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.messages import LLMResponse, ToolCall
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.repair.reply import recover_calls

PARAMETERS = {"properties": {"p": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [ToolSpec("read", "Read.", PARAMETERS)]
JSON = '{"name":"read","arguments":{"p":"7","n":2}}'
DSML = (
    '<｜DSML｜tool_calls><｜DSML｜invoke name="read">'
    '<｜DSML｜parameter name="p" string="true">7</｜DSML｜parameter>'
    '<｜DSML｜parameter name="n" string="false">2</｜DSML｜parameter>'
    "</｜DSML｜invoke></｜DSML｜tool_calls>"
)
LEAKS = [
    f"<tool_call>\n{JSON}\n</tool_call>",
    f"<tools>{JSON}</tools>",
    "<function=read>\n<parameter=p>\n7\n</parameter>\n<parameter=n>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    "<tool_call>read<arg_key>p</arg_key><arg_value>7</arg_value>"
    "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
    DSML,
    DSML.replace("｜", "|"),
    DSML.replace("｜", "｜｜"),
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>"
    '{"p":"7","n":2}<|tool_call_end|><|tool_calls_section_end|>',
]


def recover(*fields, **named):
    return recover_calls(LLMResponse(*fields, **named), TOOLS)


@pytest.mark.parametrize("leak", LEAKS)
def test_markup_becomes_calls_typed_by_the_schema(leak):
    reply = recover(f"我来读。\n{leak}\n{leak}")
    assert (reply.content, reply.fault) == ("我来读。", "")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("read", {"p": "7", "n": 2})] * 2
    assert len({call.id for call in reply.tool_calls}) == 2


@pytest.mark.parametrize("leak", LEAKS)
def test_markup_in_code_or_for_another_tool_is_text(leak):
    for text in (f"So:\n```\n{leak}\n```", leak.replace("read", "erase")):
        assert recover(text) == LLMResponse(text)


@pytest.mark.parametrize("leak", LEAKS)
def test_a_half_written_call_or_one_in_reasoning_is_asked_for_again(leak):
    for reply in (recover(leak + leak[: leak.index("7")]), recover(reasoning=leak)):
        assert not reply.tool_calls
        assert "again" in reply.fault


def test_a_value_may_hold_code_and_markup():
    text = "```\\n</tool_call>"
    [call] = recover(LEAKS[0].replace("7", text)).tool_calls
    assert call.arguments["p"] == "```\n</tool_call>"


def test_markup_beside_a_parsed_call_fills_it_and_does_not_repeat_it():
    reply = recover(DSML, [ToolCall("c1", "read</arg_value>")])
    assert reply == LLMResponse("", [ToolCall("c1", "read", {"p": "7", "n": 2})])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(LEAKS), st.integers(0, 40), st.integers(0, 250))))
def test_scraps_of_markup_never_call_an_unoffered_tool(scraps):
    reply = recover("".join(leak[start:end] for leak, start, end in scraps))
    assert {call.name for call in reply.tool_calls} <= {"read"}
    assert not (reply.fault and reply.tool_calls)


def test_a_reply_that_ends_at_an_opening_tag_is_asked_for_again():
    assert "again" in recover("I will read it.\n<tool_call>\n").fault
    assert not recover("Calls begin with <tool_call>").fault
