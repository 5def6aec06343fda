import json

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.messages import BEFORE_REQUEST, LLMResponse, Message, ToolCall
from minimal_agents.contracts.model import Request, Retrying, TextDelta
from minimal_agents.contracts.tools import ToolExample, ToolResponse, ToolSpec
from minimal_agents.providers.calling import as_sent, with_calling
from minimal_agents.threads import block_on

WEATHER = ToolSpec(
    "weather",
    "Weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}, "days": {}},
        "required": ["city"],
    },
    (
        ToolExample({"city": "Lima"}, "Is Lima dry?", "no rain", "Yes, Lima is dry."),
        ToolExample({"city": "Rome", "unit": "C"}),
    ),
)
OPENING = [Message("system", "Be brief."), Message("user", "奥斯陆下雨吗？")]
ASKED = Request(OPENING, [WEATHER])


class Says:
    name = "scripted"

    def __init__(self, *pieces, stop="stop"):
        self.pieces, self.stop, self.seen = pieces, stop, None

    async def window(self):
        return None

    async def respond(self, request, emit):
        self.seen, text = request, ""
        for piece in self.pieces:
            text = text + piece if isinstance(piece, str) else ""
            emit(TextDelta(piece) if isinstance(piece, str) else piece)
        return LLMResponse(text, stop=self.stop)


def ask(model, request=ASKED):
    deltas = []
    return block_on(with_calling(model, "constrained").respond(request, deltas.append)), deltas


def after(result):
    call = Message("assistant", "", tool_calls=(ToolCall("1", "weather", {"city": "Oslo"}),))
    return [*OPENING, call, Message("tool", result, tool_call_id="1")]


def test_native_calling_changes_nothing():
    model = Says()
    assert with_calling(model, "native") is model
    assert as_sent(ASKED, "native") is ASKED


def test_an_unknown_way_is_refused_with_the_choices():
    with pytest.raises(ConfigError, match="auto, native, text, constrained"):
        with_calling(Says(), "telepathy")


def test_an_action_becomes_a_tool_call_and_is_not_streamed():
    model = Says('{"tool": "weather", ', '"arguments": {"city": "Oslo"}}')
    reply, deltas = ask(model)
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("weather", {"city": "Oslo"})]
    assert (reply.content, reply.calling, deltas) == ("", "constrained", [])
    assert model.seen == as_sent(ASKED, "constrained")


def test_the_prompt_has_the_tool_list_and_worked_examples_in_alternating_turns():
    sent = as_sent(ASKED, "constrained")
    system, *turns = sent.messages
    assert not sent.tools
    assert system.content.startswith("Be brief.")
    assert 'weather(city, unit?: "C"|"F"): Weather in a city.' in system.content
    assert [turn.role for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    assert '{"tool": "weather", "arguments": {"city": "Lima"}}' in [turn.content for turn in turns]
    assert turns[-1] == OPENING[-1]


def test_each_request_extends_the_one_before():
    first = as_sent(ASKED, "constrained").messages
    second = as_sent(Request(after("rain"), [WEATHER]), "constrained").messages
    assert second[: len(first)] == first


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (ToolResponse.success('下雨\n"a lot"').to_message(), 'Result: 下雨\n"a lot"'),
        (ToolResponse.success('{"mm": 3}', {"mm": 3}).to_message(), 'Result: {"mm": 3}'),
        (ToolResponse.success("").to_message(), "Result: (empty)"),
        (ToolResponse.error("x", "No.", suggestion="Retry.").to_message(), "Error: No.\nRetry."),
        ('{"status": "success", "mm": 3}', 'Result: {"status": "success", "mm": 3}'),
        ("rain", "Result: rain"),
    ],
)
def test_results_are_shown_plainly(result, shown):
    sent = as_sent(Request(after(result), [WEATHER]), "constrained")
    assert sent.messages[-1].content.startswith(shown)


def test_with_tool_history_and_no_tools_only_an_answer_is_allowed():
    model = Says('{"answer": "Rain."}')
    reply, _ = ask(model, Request([*after("rain"), Message("user", "Sum up.")]))
    assert reply.content == "Rain."
    assert [m.role for m in model.seen.messages] == ["system", "user", "assistant", "user"]
    assert not jsonschema_rs.is_valid(model.seen.schema, {"tool": "weather", "arguments": {}})


def test_a_conversation_that_never_had_tools_is_left_alone():
    model, request = Says("Hello."), Request(OPENING)
    assert ask(model, request)[0].content == "Hello."
    assert model.seen is request


def test_tools_keep_their_own_definitions_and_lose_their_patterns():
    def tool(name, definition):
        fields = {"pattern": {"$ref": "#/$defs/Item"}}
        return ToolSpec(name, "", {"properties": fields, "$defs": {"Item": definition}})

    tools = [tool("a", {"type": "integer"}), tool("b", {"type": "string", "pattern": "(?=x)"})]
    allows = jsonschema_rs.validator_for(as_sent(Request(OPENING, tools), "constrained").schema)
    assert allows.is_valid({"tool": "a", "arguments": {"pattern": 1}})
    assert allows.is_valid({"tool": "b", "arguments": {"pattern": "y"}})
    assert not allows.is_valid({"tool": "a", "arguments": {"pattern": "y"}})
    assert not allows.is_valid({"tool": "c", "arguments": {}})


def test_a_typed_answer_comes_back_as_json():
    model = Says('{"answer": {"wet": true}}')
    reply, _ = ask(model, Request(OPENING, [WEATHER], schema={"type": "object"}))
    assert json.loads(reply.content) == {"wet": True}
    assert not jsonschema_rs.is_valid(model.seen.schema, {"answer": "wet"})


def test_a_cut_action_runs_nothing():
    reply, _ = ask(Says('{"tool": "weather", "arguments": {"city": "Os', stop="length"))
    assert reply.fault and not reply.tool_calls


def test_a_cut_answer_keeps_its_text():
    reply, _ = ask(Says('{"answer": "It rains in', stop="length"))
    assert (reply.content, reply.stop) == ("It rains in", "length")


def test_prose_from_a_server_that_ignores_the_schema_is_a_fault():
    assert "JSON action" in ask(Says("I would call weather."))[0].fault


def test_a_retry_starts_the_answer_again():
    _, deltas = ask(Says('{"answer": "Su', Retrying("cut"), '{"answer": "Rain."}'))
    assert deltas == [TextDelta("Su"), Retrying("cut"), TextDelta("Rain.")]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 9))
def test_an_answer_streams_exactly_however_it_is_split(answer, escaped, size):
    text = json.dumps({"answer": answer}, ensure_ascii=escaped)
    reply, deltas = ask(Says(*(text[i : i + size] for i in range(0, len(text), size))))
    assert "".join(delta.text for delta in deltas) == reply.content == answer


def test_only_a_mistake_of_the_model_asks_for_a_corrected_call():
    def shown(code):
        messages = after(ToolResponse.error(code, "No.").to_message())
        return as_sent(Request(messages, [WEATHER]), "constrained").messages[-1].content

    assert "corrected" in shown("invalid_input")
    assert "corrected" not in shown("permission_denied")


def file_tool(name, reads_only):
    example = ToolExample({"path": "a.txt"}, f"Use {name}.", "ok", "Done.")
    fields = {"path": {"type": "string"}, "start": {"type": "integer"}}
    return ToolSpec(name, "", {"properties": fields}, (example,), reads_only)


SUM = ToolSpec(
    "sum", "", {}, (ToolExample({}, "Add up b.txt.", "3", "3.", ("read", {}, "1 2")),), True
)
DESK = [file_tool("read", True), file_tool("write", False), SUM]


def after_reading(task, result, *more):
    call = Message("assistant", "", tool_calls=(ToolCall("1", "read", {"path": "a.txt"}),))
    return Request([Message("user", task), call, Message("tool", result, "read", "1"), *more], DESK)


def allowed(request):
    actions = as_sent(request, "constrained").schema["anyOf"]
    return [action["properties"].get("tool", {"const": "answer"})["const"] for action in actions]


@pytest.mark.parametrize(
    ("task", "answer", "then"),
    [
        ("Total of a.txt?", "1,250 and 0.5, in 2 lines.", None),
        ("In under 50 words, does a.txt name Node.js?", "No.", None),
        (f"- A hint (2026-12-25){BEFORE_REQUEST}Total of a.txt?", "1250.", None),
        ("Total of a.txt?", "It is 1251.", ["sum"]),
        ("Multiply a.txt by 37.", "1250.", ["sum"]),
        ("Copy a.txt to b.txt.", "Copied.", ["read", "write"]),
        ("Do not guess. Copy a.txt to b.txt.", "Copied.", ["read", "write"]),
        ("Read a.txt. Do not open b.txt or c.txt.", "Done.", None),
        ("读取 a.txt，不要动 b.txt。", "好了。", None),
    ],
)
def test_an_answer_that_comes_too_soon_is_sent_back(task, answer, then):
    says = Says(json.dumps({"answer": answer}))
    reply, deltas = ask(says, after_reading(task, "1250\n0.48"))
    assert (bool(reply.fault), reply.content) == ((True, "") if then else (False, answer))
    if then:
        assert isinstance(deltas[-1], Retrying)
        correction = Message("user", reply.fault)
        again = after_reading(task, "1250", correction)
        assert allowed(again) == then
        twice = after_reading(task, "1250", correction, correction, *again.messages[1:3])
        assert ask(says, twice)[0].content == answer


def test_after_a_first_mistake_it_must_read_again():
    missing = ToolResponse.error("not_found", "No.").to_message()
    once = after_reading("Go.", missing)
    assert allowed(once) == ["read", "sum"]
    assert "answer" in allowed(after_reading("Go.", missing, *once.messages[1:]))
    assert "answer" in allowed(after_reading("Go.", ToolResponse.error("x", "No.").to_message()))


def test_an_option_that_no_example_uses_opens_once_it_is_named():
    paging = {"tool": "read", "arguments": {"start": 9}}

    def fields(result):
        schema = as_sent(after_reading("Go.", result), "constrained").schema
        assert jsonschema_rs.is_valid(schema, paging)
        return list(schema["anyOf"][0]["properties"]["arguments"]["properties"])

    assert (fields("text"), fields("Next: start=9")) == (["path"], ["path", "start"])


def test_a_two_step_example_needs_both_of_its_tools():
    assert "Add up b.txt." in str(as_sent(Request(OPENING, DESK), "constrained").messages)
    assert "Add up b.txt." not in str(as_sent(Request(OPENING, DESK[1:]), "constrained").messages)


@pytest.mark.parametrize(
    ("pieces", "called", "shown"),
    [
        (
            ["Let me look.\n", '```json\n{"tool": "weather",', ' "arguments": {}}\n```'],
            1,
            "Let me look.",
        ),
        (['{"tool": "weather", "arguments": {}}\n{"tool": "weather"}'], 1, ""),
        (["Use\n", '{"city": 1}', " there."], 0, 'Use\n{"city": 1} there.'),
        (['{"tool": "weather", "argu'], 0, None),
    ],
)
def test_text_calling_reads_one_call_and_streams_only_prose(pieces, called, shown):
    deltas, model = [], Says(*pieces)
    reply = block_on(with_calling(model, "text").respond(ASKED, deltas.append))
    assert (len(reply.tool_calls), bool(reply.fault)) == (called, shown is None)
    assert shown is None or "".join(delta.text for delta in deltas) == shown
    assert (model.seen.tools, model.seen.schema) == ((), None)


@pytest.mark.parametrize(
    ("shows", "way"), [(True, "native"), (None, "native"), (False, "constrained")]
)
def test_auto_follows_what_the_server_says(shows, way):
    class Telling(Says):
        async def shows_tools(self):
            return shows

    reply = block_on(with_calling(Telling('{"answer": "a"}'), "auto").respond(ASKED, print))
    assert reply.calling == way
