import asyncio
import io
import itertools
import json
import sqlite3
import subprocess
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import ConfigError, MinimalAgent, ScriptedLLMBackend
from minimal_agents.tools import Tool, ToolError, ToolRegistry, tool
from minimal_agents.tools.response import ToolResponse
from minimal_agents.tools.results import to_plain, to_response


@dataclass
class Point:
    x: float


class Broken:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Point(float("nan")), {"x": "NaN"}),
        ({1: {10, 9}, (1, 2): b"ok"}, {"1": [9, 10], "[1, 2]": "ok"}),
        (b"\xff\0", "<2 bytes of binary data>"),
        ((date(2020, 1, 2), Decimal("1.10")), ["2020-01-02", "1.10"]),
        ("a\ud83d", "a\ufffd"),
        (Broken(), "<Broken>"),
    ],
)
def test_any_value_becomes_plain(value, plain):
    assert to_plain(value) == plain


def test_a_cycle_is_cut_and_a_repeat_is_not():
    row = [1]
    loop = [row, row]
    loop.append(loop)
    assert to_plain(loop) == [[1], [1], "<circular reference>"]


def test_a_dict_is_the_data_and_other_values_are_said_once():
    response = to_response({"text": "晴", "high": 20})
    assert (response.text, response.data) == ("晴", {"text": "晴", "high": 20})
    assert to_response(["晴"]).data == {"output": ["晴"]}
    assert to_response(["晴"]).to_message().count("晴") == 1


leaves = st.none() | st.floats() | st.integers() | st.binary() | st.text(st.characters())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(leaves, inner)))
def test_plain_values_survive_the_log(value):
    plain = to_plain(value)
    assert json.loads(msgspec.json.encode(plain)) == plain


def respond(function):
    return tool(function, name="work").run({})


SALES = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "sold": [40, 27, 1]})
BY_CITY = SALES.set_index("city")


def table(columns, *rows):
    return {"columns": columns, "row_count": len(rows), "rows": list(rows)}


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (SALES.groupby("city")["sold"].sum(), table(["city", "sold"], ["Oslo", 41], ["Rome", 27])),
        (SALES["sold"], [40, 27, 1]),
        (SALES["sold"][1:], {"1": 27, "2": 1}),
        (
            pd.Series([0, 0, 1], name="late").value_counts(),
            table(["late", "count"], [0, 2], [1, 1]),
        ),
        (SALES.iloc[1], {"city": "Rome", "sold": 27}),
        (SALES[:1], {"city": {"0": "Oslo"}, "sold": {"0": 40}}),
        (BY_CITY, {"sold": {"Oslo": 40, "Rome": 27, "Oslo (2)": 1}}),
        (pd.concat([BY_CITY[:1]] * 2, axis=1), {"sold": {"Oslo": 40}, "sold (2)": {"Oslo": 40}}),
        (
            SALES[:1].groupby(["city", "sold"]).size(),
            table(["city", "sold", "value"], ["Oslo", 40, 1]),
        ),
        (pd.Series({("华东", 1): 5}), table(["level_0", "level_1", "value"], ["华东", 1, 5])),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series([5], pd.to_datetime(["2024-03-08"])), {"2024-03-08T00:00:00": 5}),
        (pd.Series([1.5, None]), [1.5, None]),
        (pd.Series([None], dtype="M8[ns]"), [None]),
        (pd.DataFrame({"a": [np.nan], "b": [pd.NaT]}), {"a": {"0": None}, "b": {"0": None}}),
        (pd.Series([5], pd.Index([np.nan], name="size")), table(["size", "value"], [None, 5])),
        (pd.Categorical(["a", None]), ["a", None]),
        (pd.MultiIndex.from_tuples([("a", 1)]), [["a", 1]]),
        ([pd.NA, pd.NaT], [None, None]),
        (SALES.columns, ["city", "sold"]),
        (np.array(["2024-03-08", "NaT"], "M8[ns]"), ["2024-03-08T00:00:00.000000000", None]),
        (np.datetime64("2024-03-08"), "2024-03-08"),
        (np.timedelta64(5, "ns"), "5 nanoseconds"),
        (np.array([[0.1]], "f4"), [[0.1]]),
        (np.longdouble("0.5"), 0.5),
        (np.rec.array([(1, 2.5)], names="id,price"), [{"id": 1, "price": 2.5}]),
        ([{1: "a", "1": "b"}], [{"1": "a", "1 (2)": "b"}]),
        (Decimal("0.12345678901234567890123456789012"), "0.12345678901234567890123456789012"),
        (object(), "<object object>"),
    ],
)
def test_a_result_keeps_its_labels_rows_and_units(value, output):
    assert respond(lambda: value).data == {"output": output}


@pytest.mark.parametrize(
    ("frame", "shown"),
    [
        (SALES[:1], table(["city", "sold"], ["Oslo", 40])),
        (SALES[:0], table(["city", "sold"])),
        (SALES[2:], table(["index", "city", "sold"], [2, "Oslo", 1])),
        (
            pd.crosstab(SALES.city[:2], SALES.sold[:2]),
            table(["city", "sold=27", "sold=40"], ["Oslo", 0, 1], ["Rome", 1, 0]),
        ),
        (
            SALES[:1].groupby("city").agg({"sold": ["min", "max"]}),
            table(["city", "sold, min", "sold, max"], ["Oslo", 40, 40]),
        ),
    ],
)
def test_the_model_sees_a_data_frame_as_rows_under_their_names(frame, shown):
    assert json.loads(respond(lambda: frame).text) == shown
    assert json.loads(respond(lambda: {"found": [frame]}).text) == {"found": [shown]}


def test_a_data_frame_that_is_cut_keeps_its_column_names_and_whole_rows():
    def orders():
        return pd.DataFrame({"id": range(3000), "paid": 2.5, "items": 7})

    backend = ScriptedLLMBackend([{"tool_calls": [{"name": "orders", "arguments": {}}]}, "ok"])
    MinimalAgent("clerk", backend, tools=[orders]).run("List the orders.")
    seen = json.loads(backend.calls[-1]["messages"][-1]["content"])["text"]
    assert "cut at offset" in seen
    assert '["id", "paid", "items"], "row_count": 3000, "rows": [[0, 2.5, 7], ' in seen


@pytest.mark.parametrize("value", [SALES, [SALES], {"sales": SALES}])
def test_the_model_gets_a_data_frame_once(value):
    response = tool(lambda: value, name="sales").run({})
    assert response.to_message().count("Rome") == str(response.data).count("Rome") == 1


async def count_to_two():
    yield 1
    yield 2


class Pages:
    def __iter__(self):
        yield from (1, 2)


def written():
    (buffer := io.StringIO()).write("text")
    return buffer


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda: map(int, "12"), {"output": [1, 2]}),
        (lambda: count_to_two(), {"output": [1, 2]}),
        (lambda: Pages(), {"output": [1, 2]}),
        (lambda: written(), {"output": "text"}),
        (lambda: {"rows": sqlite3.connect(":memory:").execute("SELECT 7")}, {"rows": [[7]]}),
        (lambda: [(sqlite3.connect("").execute("SELECT 7"),)], {"output": [[[[7]]]]}),
        (lambda: ToolResponse.success("ok", {"a": [reversed("xy")]}), {"a": [["y", "x"]]}),
    ],
)
def test_a_lazy_result_is_read(function, data):
    assert respond(function).data == data


def test_a_run_method_that_yields_is_run():
    class Counter(Tool):
        def run(self, parameters):
            yield 1

    assert ToolRegistry([Counter("count")]).execute_tool("count", {}).data == {"output": [1]}


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: (1 / n for n in (1, 0)), "ZeroDivisionError"),
        (lambda: [[(1 / n for n in (1, 0))]], "ZeroDivisionError"),
        (lambda: itertools.count(), "over 100,000 items"),
        (lambda: {"rows": count_to_two()}, "did not await count_to_two()"),
    ],
)
def test_an_iterator_that_fails_or_never_ends_fails_the_call(function, words):
    response = respond(function)
    assert not response.ok and words in response.text


@pytest.mark.parametrize(
    "groups",
    [
        SALES.groupby("city"),
        {"sold": SALES.groupby("city").sold},
        SALES.sold.rolling(2),
        pd.Series([5], pd.to_datetime(["2024-03-08"])).resample("D"),
    ],
)
def test_groups_with_no_aggregate_fail_the_call(groups):
    response = respond(lambda: groups)
    assert not response.ok and "no aggregate" in response.text


def test_an_iterator_that_is_no_result_is_not_used_up():
    to_plain({"option": (letters := iter("ab"))})
    assert list(letters) == ["a", "b"]


def failing_together(*errors):
    async def fail(error):
        raise error

    async def work():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    return respond(work)


def test_a_group_of_errors_names_each_cause_that_is_safe_to_show():
    alone = failing_together(ExceptionGroup("inner", [FileNotFoundError("no depot 7")]))
    assert (alone.text, alone.error_info["code"]) == ("FileNotFoundError: no depot 7", "not_found")
    secret = ToolError("not_found", "hunter2", safe=False)
    assert failing_together(ValueError("closed"), secret).text == "ValueError: closed\nToolError"
    assert "hunter2" not in failing_together(secret).to_message()
    assert failing_together(ValueError("closed"), TimeoutError()).error_info["cut_off"]


def test_an_error_that_says_little_shows_its_cause():
    (silent := RuntimeError()).__cause__ = KeyError("depot")
    assert failing_together(silent).text == "RuntimeError: KeyError: 'depot'"
    exited = subprocess.CalledProcessError(1, "git", stderr=b"not a repository")
    assert failing_together(exited).text.endswith("\nnot a repository")


def test_the_model_sees_the_field_names_of_named_tuples():
    response = respond(lambda: SALES[:1].itertuples(index=False))
    assert response.text == '[{"city": "Oslo", "sold": 40}]'
    assert response.data == {"output": [["Oslo", 40]]}


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (pd.Series({"rows": 10, "columns": 3}), {"rows": 10, "columns": 3}),
        (pd.Series([0.1], dtype="float32"), [0.1]),
        (pd.DataFrame({"a": [0.1, None]}, dtype="Float32"), {"a": {"0": 0.1, "1": None}}),
        (np.ma.array([5, 6], "m8[ns]", mask=[0, 1]), ["5 nanoseconds", None]),
    ],
)
def test_a_label_or_a_data_type_does_not_change_the_values(value, plain):
    assert to_plain(value) == plain


@pytest.mark.parametrize("function", [Pages().__iter__, count_to_two])
def test_a_generator_function_cannot_be_a_tool(function):
    with pytest.raises(ConfigError, match="Return a list"):
        tool(function)
