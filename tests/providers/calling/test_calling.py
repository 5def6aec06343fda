import json

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.messages import LLMResponse, Message, ToolCall, Usage
from minimal_agents.contracts.model import ReasoningDelta, Request, Retrying, TextDelta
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
    return block_on(with_calling(model, "reasoned").respond(request, deltas.append)), deltas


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
    assert (reply.content, reply.calling, deltas) == ("", "reasoned", [])
    assert model.seen == as_sent(ASKED, "reasoned")


def test_the_prompt_has_the_tool_list_and_worked_examples_in_alternating_turns():
    sent = as_sent(ASKED, "reasoned")
    system, *turns = sent.messages
    assert not sent.tools
    assert system.content.startswith("Be brief.")
    assert [turn.role for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    call = '{"thought": "I need weather.", "tool": "weather", "arguments": {"city": "Lima"}}'
    assert call in [turn.content for turn in turns]
    listing = 'Tools:\n- weather(city, unit?: "C"|"F"): Weather in a city.'
    assert turns[-1].content == f"{listing}\n\n{OPENING[-1].content}"


def test_an_examples_own_thoughts_go_with_its_calls_and_its_answer():
    first = ("weather", {"city": "Lima"}, "dry")
    example = ToolExample({}, "Pack.", "ok", "Packed.", first, ("Look.", "No coat.", "Done."))
    sent = as_sent(Request(OPENING, [WEATHER, ToolSpec("pack", "", {}, (example,))]), "reasoned")
    actions = [json.loads(turn.content) for turn in sent.messages if turn.role == "assistant"]
    assert [(action["thought"], action.get("tool")) for action in actions[-3:]] == [
        ("Look.", "weather"),
        ("No coat.", "pack"),
        ("Done.", None),
    ]


def test_agents_whose_tools_have_no_examples_share_the_start_of_their_prompts():
    def sent(*tools):
        return as_sent(Request(OPENING, tools), "reasoned").messages

    one, other = sent(ToolSpec("a", "", {})), sent(ToolSpec("b", "", {}))
    assert one[:-1] == other[:-1] and "list_loans" in str(one)
    assert "list_loans" not in str(sent(WEATHER))
    mixed = Request(OPENING, [WEATHER, ToolSpec("a", "", {})])
    assert "list_loans" in str(as_sent(mixed, "reasoned"))
    assert "list_loans" not in str(as_sent(mixed, "constrained"))


def test_the_model_sees_its_own_thought_again():
    reply, _ = ask(Says('{"thought": "Look it up.", "tool": "weather", "arguments": {}}'))
    request = Request([*OPENING, reply.to_message(), Message("tool", "rain")], [WEATHER])
    assert reply.reasoning == "Look it up."
    assert "Look it up." in as_sent(request, "reasoned").messages[-2].content
    assert "Look it up." not in str(as_sent(request, "text").messages)


def test_each_request_extends_the_one_before():
    first = as_sent(ASKED, "reasoned").messages
    second = as_sent(Request(after("rain"), [WEATHER]), "reasoned").messages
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
    sent = as_sent(Request(after(result), [WEATHER]), "reasoned")
    assert sent.messages[-1].content.startswith(shown)


def test_with_tool_history_and_no_tools_only_an_answer_is_allowed():
    model = Says('{"answer": "Rain."}')
    reply, _ = ask(model, Request([*after("rain"), Message("user", "Sum up.")]))
    assert reply.content == "Rain."
    assert [m.role for m in model.seen.messages] == ["system", "user", "assistant", "user"]
    assert not jsonschema_rs.is_valid(
        model.seen.schema, {"thought": "", "tool": "weather", "arguments": {}}
    )


def test_a_conversation_that_never_had_tools_is_left_alone():
    model, request = Says("Hello."), Request(OPENING)
    assert ask(model, request)[0].content == "Hello."
    assert model.seen is request


def test_tools_keep_their_own_definitions_and_lose_their_patterns():
    def tool(name, definition):
        fields = {"pattern": {"$ref": "#/$defs/Item"}}
        return ToolSpec(name, "", {"properties": fields, "$defs": {"Item": definition}})

    tools = [tool("a", {"type": "integer"}), tool("b", {"type": "string", "pattern": "(?=x)"})]
    allows = jsonschema_rs.validator_for(as_sent(Request(OPENING, tools), "reasoned").schema)
    assert allows.is_valid({"thought": "", "tool": "a", "arguments": {"pattern": 1}})
    assert allows.is_valid({"thought": "", "tool": "b", "arguments": {"pattern": "y"}})
    assert not allows.is_valid({"thought": "", "tool": "a", "arguments": {"pattern": "y"}})
    assert not allows.is_valid({"thought": "", "tool": "c", "arguments": {}})


def test_a_typed_answer_comes_back_as_json():
    model = Says('{"answer": {"wet": true}}')
    reply, _ = ask(model, Request(OPENING, [WEATHER], schema={"type": "object"}))
    assert json.loads(reply.content) == {"wet": True}
    assert not jsonschema_rs.is_valid(model.seen.schema, {"thought": "", "answer": "wet"})


def test_a_cut_action_runs_nothing():
    reply, _ = ask(Says('{"tool": "weather", "arguments": {"city": "Os', stop="length"))
    assert reply.fault and not reply.tool_calls


def test_a_cut_answer_keeps_its_text():
    reply, _ = ask(Says('{"thought": "Wet.", "answer": "It rains in', stop="length"))
    assert (reply.content, reply.stop) == ("It rains in", "length")


def test_prose_from_a_server_that_ignores_the_schema_is_a_fault():
    assert "JSON action" in ask(Says("I would call weather."))[0].fault


def test_a_retry_starts_the_answer_again():
    _, deltas = ask(Says('{"answer": "Su', Retrying("cut"), '{"answer": "Rain."}'))
    assert deltas == [TextDelta("Su"), Retrying("cut"), TextDelta("Rain.")]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text() | st.just('", "answer": "'), st.text(), st.booleans(), st.integers(1, 9))
def test_a_reply_streams_exactly_however_it_is_split(thought, answer, escaped, size):
    text = json.dumps({"thought": thought, "answer": answer}, ensure_ascii=escaped)
    reply, deltas = ask(Says(*(text[i : i + size] for i in range(0, len(text), size))))
    thinks, says = (
        "".join(delta.text for delta in deltas if isinstance(delta, kind))
        for kind in (ReasoningDelta, TextDelta)
    )
    assert (thinks, says) == (reply.reasoning, reply.content) == (thought, answer)


def test_only_a_mistake_of_the_model_asks_for_a_corrected_call():
    def shown(code):
        messages = after(ToolResponse.error(code, "No.").to_message())
        return as_sent(Request(messages, [WEATHER]), "reasoned").messages[-1].content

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


def test_an_option_that_no_example_uses_opens_once_it_is_named():
    paging = {"thought": "", "tool": "read", "arguments": {"start": 9}}

    def fields(result):
        schema = as_sent(after_reading("Go.", result), "reasoned").schema
        assert jsonschema_rs.is_valid(schema, paging)
        return list(schema["anyOf"][0]["properties"]["arguments"]["properties"])

    assert (fields("text"), fields("Next: start=9")) == (["path"], ["path", "start"])


def test_a_two_step_example_needs_both_of_its_tools():
    assert "Add up b.txt." in str(as_sent(Request(OPENING, DESK), "reasoned").messages)
    assert "Add up b.txt." not in str(as_sent(Request(OPENING, DESK[1:]), "reasoned").messages)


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


class SaysInTurn(Says):
    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    async def respond(self, request, emit):
        self.requests.append(request)
        return LLMResponse(json.dumps(self.replies.pop(0)), usage=Usage(10, 1))


PLAIN = ToolSpec(WEATHER.name, WEATHER.description, WEATHER.parameters)
GUESS = {"tool": "weather", "arguments": {"city": "Paris", "unit": "C"}}


@pytest.mark.parametrize("chosen", ["none", "weather"])
def test_a_first_call_with_an_invented_value_needs_a_separate_choice(chosen):
    model = SaysInTurn(GUESS, chosen, {"answer": "Water."})
    reply, deltas = ask(model, Request([Message("user", "What is rain?")], [PLAIN]))
    assert model.requests[1].messages[-1].content.endswith("city.\n\nRequest: What is rain?")
    assert reply.usage.input_tokens == 10 * len(model.requests)
    if chosen == "none":
        assert (reply.content, reply.tool_calls, type(deltas[-1])) == ("Water.", [], Retrying)
        assert not jsonschema_rs.is_valid(model.requests[2].schema, {"thought": ""} | GUESS)
    else:
        assert (reply.tool_calls[0].name, len(model.requests)) == ("weather", 2)


@pytest.mark.parametrize(
    "asked",
    [
        Request([Message("user", "Rain in paris?")], [PLAIN]),
        Request([Message("user", "What is rain?")], [WEATHER]),
        Request(
            [*OPENING, Message("assistant", "And in France?"), Message("user", "Yes.")], [PLAIN]
        ),
    ],
)
def test_a_given_value_a_worked_example_or_a_history_needs_no_separate_choice(asked):
    assert ask(SaysInTurn(GUESS), asked)[0].tool_calls


def test_constrained_calling_is_the_same_without_thoughts():
    model = Says('{"answer": "Rain."}')
    reply = block_on(with_calling(model, "constrained").respond(ASKED, print))
    assert (reply.content, reply.calling) == ("Rain.", "constrained")
    assert model.seen == as_sent(ASKED, "constrained") and "thought" not in str(model.seen)
    assert jsonschema_rs.is_valid(model.seen.schema, {"answer": "Rain."})


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("auto", ["weather", "sum", "answer"]),
        ("none", ["answer"]),
        ("required", ["weather", "sum"]),
        ({"type": "function", "function": {"name": "sum"}}, ["sum"]),
    ],
)
def test_the_grammar_follows_tool_choice(choice, allowed):
    sent = as_sent(Request(OPENING, [WEATHER, SUM], {"tool_choice": choice}), "constrained")
    actions = [action["properties"] for action in sent.schema["anyOf"]]
    assert [a["tool"]["const"] if "tool" in a else "answer" for a in actions] == allowed


def test_the_separate_choice_does_not_undo_a_forced_call():
    forced = Request([Message("user", "What is rain?")], [PLAIN], {"tool_choice": "required"})
    assert ask(SaysInTurn(GUESS, "none", {"answer": "Water."}), forced)[0].tool_calls


def test_a_text_that_the_model_has_to_write_needs_no_separate_choice():
    think = ToolSpec("think", "", {"properties": {"plan": {}}, "required": ["plan"]})
    action = {"tool": "think", "arguments": {"plan": "我先查看文件，然后再回答用户的问题。"}}
    assert ask(SaysInTurn(action), Request(OPENING, [think]))[0].tool_calls


def test_one_text_in_place_of_thoughts_is_refused():
    with pytest.raises(ConfigError, match="tuple of texts"):
        ToolExample({}, thoughts="I need it.")
