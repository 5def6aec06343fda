from __future__ import annotations

import asyncio
import copy
import functools
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.tools import Tool, ToolContext, ToolError, ToolParameter, tool
from minimal_agents.tools.direct import DirectContext
from minimal_agents.tools.function import as_tool


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Item(BaseModel):
    title: str
    size: Size = Size.SMALL

    @field_validator("title")
    @classmethod
    def not_blank(cls, title):
        if not title:
            raise ValueError("must not be blank")
        return title


@tool(examples=[{"items": [{"title": "kite"}], "count": 2}])
def order(items: list[Item], count: int = 1, note: str | None = None, rush: bool = False):
    return {"types": [type(items[0]).__name__, items[0].size.name], "rest": [count, note, rush]}


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: Where to look.",
        "Parameters\n----------\ncity : str\n    Where to look.",
        ":param city: Where to look.",
    ],
)
def test_schema_comes_from_annotations_and_docstring(section):
    def weather(city: str, context: ToolContext, unit: Literal["c", "f"] = "c"): ...

    weather.__doc__ = f"Current weather.\n\n{section}"
    spec = tool(weather).to_spec()
    assert spec.description == "Current weather."
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where to look."},
            "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
        },
        "required": ["city"],
    }


def test_models_are_inline_and_examples_show_in_the_schema():
    fields = order.to_spec().parameters["properties"]
    assert fields["items"]["items"]["properties"]["title"] == {"type": "string"}
    assert fields["count"]["examples"] == [2]
    assert fields["note"] == {"type": "string"}


def test_local_types_field_defaults_and_positional_parameters_work():
    class Tree(BaseModel):
        children: list[Tree] = []

    @tool
    def count(tree: Tree, /, unit: Annotated[str, "A label."] = "", n: int = Field(3, ge=1)):
        return len(tree.children) * n

    assert count.run({"tree": {"children": [{}, {}]}}).data == {"output": 6}
    assert "minimum" in count.run({"tree": {}, "n": 0}).text
    assert count.get_schema()["properties"]["unit"]["description"] == "A label."


async def test_strings_are_decoded_only_where_no_string_is_allowed():
    arguments = {"items": '[{"title": "7", "size": null}]', "count": "2", "note": "[1]"}
    arguments["rush"] = "True"
    before = copy.deepcopy(arguments)
    response = await order.execute_call(arguments, DirectContext())
    assert response.data == {"types": ["Item", "SMALL"], "rest": [2, "[1]", True]}
    assert arguments == before


def test_every_fault_is_named_with_what_was_expected():
    with pytest.raises(ToolError) as caught:
        order.meaning_of({"items": [{"size": "huge"}], "count": "two", "cuont": 1})
    info = caught.value.response.error_info
    assert info["code"] == "invalid_input"
    assert "items[0].title: missing, expected string" in info["message"]
    assert 'items[0].size: expected one of "small", "large", got "huge"' in info["message"]
    assert 'count: expected integer, got "two"' in info["message"]
    assert "cuont: unknown name (valid: items, count, note, rush)" in info["message"]
    assert '{"items": [{"title": "kite"}], "count": 2}' in info["suggestion"]


def test_a_models_own_validator_is_part_of_the_check():
    with pytest.raises(ToolError, match=r"items\[0\].title: .*must not be blank"):
        order.meaning_of({"items": [{"title": ""}]})


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (FileNotFoundError("x"), "not_found"),
        (PermissionError("x"), "permission_denied"),
        (TimeoutError(), "timeout"),
        (KeyError("x"), "execution_failed"),
        (StopIteration(), "execution_failed"),
        (SystemExit(2), "execution_failed"),
        (ToolError("not_found", "x"), "not_found"),
    ],
)
async def test_an_exception_becomes_an_error_response(error, code):
    def fail():
        raise error

    info = (await tool(fail).execute_call({}, DirectContext())).error_info
    assert info["code"] == code
    assert "test_function.py:" in info["where"] or isinstance(error, StopIteration)


async def test_cancellation_passes_through():
    async def stop():
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await tool(stop).execute_call({}, DirectContext())


async def test_blocking_code_runs_off_the_loop_with_its_context():
    def where(context: ToolContext):
        return [threading.get_ident(), context.idempotency_key]

    context = DirectContext()
    thread, key = (await tool(where).execute_call({}, context)).data["output"]
    assert thread != threading.get_ident()
    assert key == context.idempotency_key


async def test_a_method_keeps_its_instance_in_call_description_and_reconcile():
    class Shop:
        def __init__(self):
            self.paid = {}

        def was_paid(self, size, cents):
            return size in self.paid and f"paid {cents}"

        @tool(reconcile=was_paid, description=lambda self: f"{len(self.paid)} paid")
        def pay(self, size: Size, note: str, cents: int = 5):
            self.paid[size] = cents

    shop, arguments = Shop(), {"size": "large", "note": ""}
    assert await shop.pay.reconcile_call(arguments, DirectContext()) is None
    shop.pay(Size.LARGE, "")
    assert (await shop.pay.reconcile_call(arguments, DirectContext())).text == "paid 5"
    assert (shop.pay.description, Shop().pay.description) == ("1 paid", "0 paid")
    with pytest.raises(ConfigError, match="instance"):
        as_tool(Shop.pay)


@pytest.mark.parametrize("setting", ["reconcile", "confirm"])
def test_a_misspelt_parameter_of_reconcile_or_confirm_gives_one_warning(setting):
    class Pay(Tool):
        def get_parameters(self):
            return [ToolParameter("amount", "integer", "")]

    subclass = Pay("pay")
    setattr(subclass, setting, lambda amout: None)
    for make in (
        lambda: tool(lambda amount: None, name="pay", **{setting: lambda amout: None}),
        lambda: subclass,
    ):
        with pytest.warns(UserWarning, match=f"{setting} .* pay needs 'amout'.*: amount") as given:
            as_tool(make())
        assert len(given) == 1


def test_a_reconcile_or_confirm_that_can_be_called_gives_no_warning():
    def with_context(amount, context: ToolContext): ...

    def method(self, amount): ...

    either = [lambda: None, lambda amount, limit=5: None, lambda *args, **rest: None]
    with warnings.catch_warnings(action="error"):
        for function in (*either, with_context, method, lambda parameters: None):
            tool(lambda amount: None, name="pay", reconcile=function)
        for function in (*either, True):
            tool(lambda amount: None, name="pay", confirm=function)
        tool(lambda **any_name: None, name="pay", confirm=lambda amount: True)


async def test_a_failing_reconcile_raises():
    made = tool(lambda: None, name="pay", reconcile=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await made.reconcile_call({}, DirectContext())


def test_the_spec_is_one_object_until_it_changes_and_outlives_a_failing_description():
    texts = ["one"]
    made = tool(lambda: None, name="live", description=lambda: texts[0])
    assert made.to_spec() is made.to_spec()
    texts[0] = "two"
    changed = made.to_spec()
    texts.clear()
    assert made.to_spec() is changed
    assert changed.description == "two"


def test_values_bound_by_partial_are_out_of_the_models_reach():
    def send(to: str, token: str, **extra): ...

    made = tool(functools.partial(send, token="t"))
    assert made.run({"to": "a", "cc": "b"}).ok
    assert not made.run({"to": "a", "token": "mine"}).ok
    assert "token" not in str(made.to_spec())


def test_the_output_type_is_checked():
    made = tool(lambda value: value, name="echo", output_type=Item)
    assert made.run({"value": {"title": "a"}}).data == {"title": "a", "size": "small"}
    assert "ran, but" in made.run({"value": {}}).text


def locked(lock: threading.Thread): ...
def unknown(thing: Missing): ...  # noqa: F821
def plain(city: str): ...


@pytest.mark.parametrize(
    ("function", "settings", "words"),
    [
        (plain, {"risk": "high"}, "read, write, execute, network"),
        (plain, {"timeout": 0}, "positive"),
        (plain, {"confrim": True}, "confirm"),
        (plain, {"examples": [{"town": "x"}]}, "town"),
        (locked, {}, "'lock'.*no JSON form"),
        (unknown, {}, "Missing"),
        (lambda: 1, {}, "name"),
    ],
)
def test_a_bad_definition_is_refused_at_once(function, settings, words):
    with pytest.raises(ConfigError, match=words):
        tool(function, **settings)


def test_built_in_tools_do_not_import_pydantic():
    code = (
        "import sys; from minimal_agents.tools.builtin import file_tools; "
        "assert file_tools('.')[1].run({}).ok; assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("entries", "rest"),
    [
        ("Args:\n    city (str): Where\n        to look.", "Returns:\n    city: In cents."),
        ("Args:\n    city: Where to look.", "Never ask twice.\n\nExample:\n    >>> plain('Oslo')"),
        ("Args:\n    city: Where to look.\n    token: Hidden.", "Note: No gift cards."),
        (
            "Parameters\n----------\ncity : str\n    Where to look.",
            "Returns\n-------\ncity\n  One.",
        ),
        (":param str city: Where to look.\n:type city: str", ":returns: Cents.\n\nAsk once."),
    ],
)
def test_all_of_a_docstring_reaches_the_model_once(entries, rest):
    def weather(city: str, token: str): ...

    weather.__doc__ = f"Weather.\n\n{entries}\n\n{rest}"
    spec = tool(functools.partial(weather, token="t")).to_spec()
    assert spec.description == f"Weather.\n\n{rest}"
    assert spec.parameters["properties"]["city"]["description"] == "Where to look."


def test_an_entry_for_no_parameter_stays_in_the_description():
    def send(to: str, **more):
        """Send.

        Args:
            to: Whom.
            cc: Who else.
        """

    assert tool(send).description == "Send.\n\nArgs:\n    cc: Who else."


class Stop(TypedDict):
    city: str
    then: NotRequired[Stop]


@dataclass
class Trip:
    stops: list[Stop]


def test_a_standard_typed_dict_works_at_any_depth():
    @tool(output_type=list[Stop])
    def plan(trip: Trip):
        return trip.stops

    stops = [{"city": "Oslo", "then": {"city": "Rome"}}]
    assert plan.run({"trip": {"stops": stops}}).data == {"output": stops}
    assert "stops[0].city: missing" in plan.run({"trip": {"stops": [{}]}}).text


class Booking(TypedDict):
    guests: int
    size: NotRequired[Size]


def test_the_keys_of_unpacked_keywords_are_parameters():
    @tool
    def reserve(**booking: Unpack[Booking]):
        return repr(booking)

    assert reserve.get_schema()["required"] == ["guests"]
    assert reserve.run({"guests": "2"}).text == "{'guests': 2}"
    assert "Size.LARGE" in reserve.run({"guests": 2, "size": "large"}).text
    assert "unknown name" in reserve.run({"guests": 2, "sise": "large"}).text


def test_variadic_arguments_are_a_list_unless_they_are_only_passed_on():
    @tool
    def total(start: int, *numbers: int, times: int = 1):
        return (start + sum(numbers)) * times

    assert total.run({"start": 1, "numbers": [2, 3], "times": 2}).text == "12"
    assert total.meaning_of({"start": 1}) == {"start": 1, "times": 1}
    assert not tool(lambda *args, **kwargs: 1, name="any").get_schema()["properties"]


class Post(BaseModel):
    tags: Annotated[list[str], BeforeValidator(lambda tags: tags.split(","))]
    likes: int = 0


class Point(BaseModel):
    x: int

    @model_validator(mode="before")
    @classmethod
    def from_number(cls, given):
        return {"x": given} if isinstance(given, int) else given


def test_a_before_validator_gets_the_input_that_it_was_written_for():
    @tool
    def publish(post: Post, at: Point | None = None):
        return [post.tags, at and at.x]

    assert publish.run({"post": {"tags": "a,b"}, "at": 3}).data == {"output": [["a", "b"], 3]}
    assert publish.get_schema()["properties"]["post"]["properties"]["tags"]["type"] == "array"
    assert "likes: expected integer" in publish.run({"post": {"tags": "a", "likes": True}}).text
    assert not publish.run({"post": {"tags": "a"}, "at": "far"}).ok
    assert not publish.run({"post": {"tags": "a"}, "att": 3}).ok


Cents = Annotated[int, BeforeValidator(lambda v: round(float(v) * 100) if type(v) is str else v)]
Ids = Annotated[list[str], BeforeValidator(lambda v: v.split(",") if type(v) is str else v)]


class Bill(BaseModel):
    amounts: list[Cents]
    copies: int = 1
    parts: list[Bill] = []


@pytest.mark.parametrize(
    ("kind", "sent", "meant"),
    [
        (Cents, "1200.00", 120000),
        (Cents | None, "12.50", 1250),
        (Ids, "1001", ["1001"]),
        (Ids, "none", ["none"]),
        (Ids, '["a", "b"]', ["a", "b"]),
        (Point, '{"x": "3"}', {"x": 3}),
        (
            Bill,
            {"amounts": '["1"]', "copies": "null", "parts": [{"amounts": ["2"], "copies": "3"}]},
            {
                "amounts": [100],
                "copies": 1,
                "parts": [{"amounts": [200], "copies": 3, "parts": []}],
            },
        ),
    ],
)
def test_a_before_validator_gets_a_string_that_looks_like_a_json_value(kind, sent, meant):
    @tool
    def echo(value: kind):
        return [value]

    assert echo.run({"value": sent}).data == {"output": [meant]}
    assert echo.meaning_of({"value": sent}) == {"value": meant}


def test_a_long_decimal_is_exact_or_refused():
    @tool
    def pay(amounts: list[Decimal], rate: float = 1):
        return amounts

    exact = {"amounts": ["12345678901234567.89", 0.1], "rate": 0.1 + 0.2}
    assert pay.run(exact).data == {"output": ["12345678901234567.89", "0.1"]}
    assert "Give it as a string" in pay.run({"amounts": [12345678901234567.89]}).text


@dataclass
class Price:
    amount: int

    def __post_init__(self):
        self.amount *= 100


@pytest.mark.parametrize("price", [Price(5), {"amount": 5}])
def test_a_result_is_built_once(price):
    made = tool(lambda: [price], name="prices", output_type=list[Price])
    assert made.run({}).data == {"output": [{"amount": 500}]}


def test_a_result_of_another_class_is_still_cut_down_to_the_output_type():
    class Row(BaseModel):
        x: int
        password: str

    made = tool(lambda: Row(x=1, password="p"), name="point", output_type=Point)
    assert made.run({}).data == {"x": 1}
