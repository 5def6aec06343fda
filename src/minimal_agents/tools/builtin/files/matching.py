"""Finds the lines of one text that match a pattern, within limits of time and size."""

import math
import re
import time
from typing import Any

from ....contracts.tools import ToolError, ToolErrorCode

MAX_MATCHES = 50
_MAX_LINE = 200
_MAX_PATTERN = 1_000
_MAX_REPEATS = 100_000
_RECURSION = re.compile(r"(?<!\\)\(\?(?:R|[-+]?\d|&|P[>&])")
_SECONDS_PER_FILE = 2.0


def compile_pattern(pattern: str) -> list[Any]:
    """The pattern as a regular expression and as plain text, since models send either."""
    import regex

    # Compiling has no time limit, and unrolls counted repeats. Recursion has no memory limit.
    start = pattern[:_MAX_PATTERN]
    forms = start, re.sub(r"\s|#.*", "", start), re.sub(r"\s|(?<=[{\d\s])#.*", "", start)  # (?x)
    repeats = max(math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", form)) for form in forms)
    if not 0 < len(pattern) <= _MAX_PATTERN or repeats > _MAX_REPEATS or _RECURSION.search(start):
        message = (
            f"pattern must have 1 to {_MAX_PATTERN} characters, no recursion, and {{n}} counts "
            f"that multiply to at most {_MAX_REPEATS}."
        )
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    flags = regex.MULTILINE | regex.IGNORECASE
    literal = regex.escape(pattern, literal_spaces=True)
    try:
        return [regex.compile(form, flags) for form in dict.fromkeys((pattern, literal))]
    except (regex.error, RecursionError):
        return [regex.compile(literal, flags)]


def matches(matchers: list[Any], text: str, entry: str, most: int) -> dict[int, str]:
    """The matching lines by their numbers, in order. A long one is cut around its match."""
    found: dict[int, str] = {}
    text = text.replace("\xa0", " ")  # nobody can see the difference, or type it
    deadline = time.monotonic() + _SECONDS_PER_FILE + len(text) / 4e6
    for matcher in matchers:
        position, number, count = 0, 1, 0
        while position < len(text) and count <= most:
            try:
                match = matcher.search(
                    text, position, timeout=max(deadline - time.monotonic(), 1e-3)
                )
            except (TimeoutError, MemoryError):
                message = f"The pattern takes too long on {entry}."
                advice = "Use plain text, or a pattern without nested repeats."
                raise ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice) from None
            if match is None or (start := text.rfind("\n", 0, match.start()) + 1) == len(text):
                break
            end = text.find("\n", match.start())
            end = len(text) if end < 0 else end
            number += text.count("\n", position, start)
            left = start if end - start <= _MAX_LINE else max(start, match.start() - _MAX_LINE // 4)
            right = min(end, left + _MAX_LINE)
            excerpt = "..." * (left > start) + text[left:right].strip() + "..." * (right < end)
            found[number] = excerpt
            position, number, count = end + 1, number + 1, count + 1
    return dict(sorted(found.items()))


def with_context(found: dict[int, str], text: str, entry: str, around: int) -> list[str]:
    """Show matches as grep does: `file:3: match`, `file-4- context`, and `--` after a group."""
    if not (around and found):
        return [f"{entry}:{number}: {line}" for number, line in found.items()]
    lines, shown = text.removesuffix("\n").split("\n", max(found) + around), []
    near = {
        n for hit in found for n in range(max(hit - around, 1), min(hit + around, len(lines)) + 1)
    }
    for number in sorted(near):
        line, mark = lines[number - 1], ":" if number in found else "-"
        if len(line) > _MAX_LINE:
            line = found.get(number, f"{line[:_MAX_LINE]}...")
        shown += [f"{entry}{mark}{number}{mark} {line}", *["--"] * (number + 1 not in near)]
    return shown
