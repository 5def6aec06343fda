"""The reference pages are what the source says, and the source describes everything public."""

import ast
import re

from scripts import reference
from tests.compatibility import surface


def test_the_pages_are_up_to_date():
    for page, text in reference.pages().items():
        assert page.read_text("utf-8") == text, "Run `python -m scripts.reference`."


def test_every_public_name_method_and_field_is_described():
    assert reference.undescribed() == []


def test_the_pages_have_every_member_that_is_promised_to_keep_working():
    """The listing finds members at run time, while the reference reads the source."""
    sections = {}
    for text in reference.pages().values():
        sections |= dict(re.findall(r"(?ms)^#{2,3} `?([\w ]+)`?\n(.*?)(?=^#{2,3} |\Z)", text))
    kinds = {value.__name__: value for value in reference.entries()}
    missing = []
    for fact in surface.facts():
        if found := re.match(r"(?:await )?(\w+)\.(\w+)", fact):
            if found[1] == "agent":  # a flag of agent.py
                continue
            shown_in = [kind.__name__ for kind in kinds[found[1]].__mro__]
        elif found := re.match(r"event (\w+): (\w+)", fact):
            shown_in = [found[1], "Fields of every event"]
        else:
            continue
        text = "".join(sections.get(name, "") for name in shown_in)
        if not re.search(rf"(?m)^(\| `|#### `\w+\.){found[2]}`", text):
            missing.append(fact)
    assert missing == []


def test_each_record_that_the_reference_describes_is_promised_to_keep_working():
    assert reference.entries().keys() - reference.public().keys() == set(surface.RECORDS)


def test_each_signature_is_well_formed_and_has_no_module_path():
    signatures = re.findall(r"(?ms)^```pyi\n[^(]*(.*?)\n```", "".join(reference.pages().values()))
    assert len(signatures) > 100
    for signature in signatures:
        nodes = ast.walk(ast.parse(f"def f{signature}: ..."))
        assert not any(isinstance(node, ast.Attribute) for node in nodes), signature
