"""Splits a function's docstring into the tool's description and those of its parameters."""

import re
from collections.abc import Container

_HEADING = re.compile(
    r"(?i)((keyword |other )?(args|arguments|parameters|params)|attributes|receives):?"
)
_RULE = re.compile(r"-{3,}")
_ENTRY = re.compile(r"\*{0,2}(\w+) *(\(.*\))? *(:.*)?")  # Google and NumPy
_FIELD = re.compile(r"[:@](?:param|parameter|arg|argument|key|keyword|type) [^:]*?(\w+) *:.*")


def read_docstring(text: str, names: Container[str]) -> tuple[str, dict[str, str]]:
    """Return the text without the entries for these parameters, and what each entry says.

    All else stays as it was written, since a note or a "Returns" section instructs the model too.
    """
    if "\n" not in text:
        return text, {}
    from docstring_parser import ParseError, parse

    try:
        entries = parse(text).params
    except (ParseError, IndexError):
        return text, {}
    found = {p.arg_name.lstrip("*"): " ".join((p.description or "").split()) for p in entries}
    found = {name: description for name, description in found.items() if name in names}
    return _without_entries(text, found), found


def _without_entries(text: str, names: Container[str]) -> str:
    lines = text.splitlines()
    kept: list[str] = []
    heading: list[str] = []  # held back until a line of its section is kept
    section = entry = None  # the indentation of the parameters' entries, and of a removed entry
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        words, indent = line.strip(), len(line) - len(line.lstrip())
        if entry is not None and words and indent > entry:
            continue
        if not words or (heading and _RULE.fullmatch(words)):
            (heading if words else kept).append(line)
            continue
        entry, underlined = None, _RULE.fullmatch(below.strip())
        if _HEADING.fullmatch(words):
            heading, section = [line], indent + (not underlined)
            continue
        if section is not None and (underlined or indent < section):
            kept += heading if not names else []
            heading, section = [], None
        match = _FIELD.fullmatch(words) or (section is not None and _ENTRY.fullmatch(words))
        if match and match[1] in names:
            entry = indent
        else:
            kept += [*heading, line]
            heading = []
    return re.sub(r"\n\s*\n", "\n\n", "\n".join(kept)).strip()
