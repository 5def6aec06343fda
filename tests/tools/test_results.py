import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
