import json
from decimal import Decimal
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator

from minimal_agents.tools.schema import OutputType


class Review(BaseModel):
    passed: bool
    notes: list[str] = []


@pytest.mark.parametrize(
    "text",
    [
        '{"passed": true}',
        'Sure:\n```json\n{"passed": true}\n```\nDone.',
        'As [1] says, {"passed": "true", "notes": null} is my verdict {sic}.',
        'Not {"passed": false} but {"passed": true}',
    ],
)
def test_json_is_found_in_a_reply(text):
    output = OutputType(Review)
    assert output.parse(text) == Review(passed=True)
    assert output.dump(output.parse(text)) == {"passed": True, "notes": []}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Looks fine.", "no JSON"),
        ('Here: {"notes": [1]}', "passed: missing"),
        ('{"all": [{"passed": true}, {"pas', "not valid"),
        pytest.param("[" * 50_000, "not valid", id="deep"),
    ],
)
def test_a_bad_reply_says_what_to_repair(text, words):
    with pytest.raises(ValueError, match=words):
        OutputType(Review).parse(text)


def test_a_bare_word_fits_a_string_schema():
    assert OutputType({"type": "string", "enum": ["yes", "no"]}).parse("yes\n") == "yes"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(st.text(), st.lists(st.text())))
def test_any_object_is_recovered_from_prose(value):
    assert OutputType({"type": "object"}).parse(f"It is {json.dumps(value)}, I think.") == value


def test_a_reply_keeps_long_decimals_and_reaches_before_validators():
    class Bill(BaseModel):
        total: Decimal
        rate: float
        cents: Annotated[int, BeforeValidator(lambda text: text.replace(",", ""))]

    text = '{"total": 1.000000000000000001, "rate": 0.5000000000000000001, "cents": "1,200"}'
    bill = OutputType(Bill).parse(text)
    assert (bill.total, bill.rate, bill.cents) == (Decimal("1.000000000000000001"), 0.5, 1200)
