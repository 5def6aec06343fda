import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.providers.repair.request import legal_name, simplified

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sets(st.text("a1._-读", max_size=4) | st.text("a.", min_size=60, max_size=70)))
def test_names_become_legal_and_stay_distinct(names):
    legal = {legal_name(name) for name in names}
    assert len(legal) == len(names)
    assert all(re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}", name) for name in legal)


def test_a_union_at_the_root_becomes_one_object():
    first = {"properties": {"id": TEXT, "a": TEXT}, "required": ["id", "a"]}
    second = {"properties": {"id": NUMBER}, "required": ["id"]}
    schema = {"oneOf": [{"$ref": "#/$defs/first"}, second], "$defs": {"first": first}}
    properties = {"id": {"anyOf": [TEXT, NUMBER]}, "a": TEXT}
    expected = {"type": "object", "properties": properties, "required": ["id"]}
    assert simplified(schema, "whole") == expected


@pytest.mark.parametrize(
    ("level", "given", "expected"),
    [
        ("whole", {"type": ["string", "null"]}, {"type": ["string", "null"]}),
        ("simple", {"$ref": "#/definitions/t", "title": "mine"}, {**TEXT, "title": "mine"}),
        ("simple", {**TEXT, "anyOf": [{"enum": ["a"]}]}, {"anyOf": [{**TEXT, "enum": ["a"]}]}),
        ("simple", {"items": {"type": ["string", "null"]}}, {"items": TEXT}),
        ("simple", {"type": ["string", "number"]}, {"anyOf": [TEXT, NUMBER]}),
        ("simple", True, {}),
        ("simple", {"pattern": "a"}, {"pattern": "a"}),
        ("grammar", {"pattern": "(?=a)", "minLength": 1, "maxLength": 10_000}, {"minLength": 1}),
        (
            "grammar",
            {"type": "object"},
            {"type": "object", "properties": {}, "additionalProperties": True},
        ),
    ],
)
def test_a_copy_loses_what_servers_refuse(level, given, expected):
    schema = {"properties": {"pattern": given}, "definitions": {"t": {**TEXT, "title": "its"}}}
    original = copy.deepcopy(schema)
    assert simplified(schema, level)["properties"] == {"pattern": expected}
    assert schema == original


def test_cycles_and_references_that_multiply_are_cut_short():
    def pair(to):
        return {"properties": {side: {"$ref": f"#/$defs/{to}"} for side in "ab"}}

    schema = {**pair(0), "$defs": {str(n): pair((n + 1) % 30) for n in range(30)}}
    text = json.dumps(simplified(schema, "simple"))
    assert "$ref" not in text and len(text) < 20_000
