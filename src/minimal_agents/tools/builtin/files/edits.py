"""Changing a file's text and no other byte, and showing the change."""

import difflib
import re

from ....contracts.tools import ToolError, ToolErrorCode
from ..encoding import decode

_LINE_END = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MAX_DIFF_LINES = 20_000


def edited(raw: bytes, encoding: str, old: str | None, new: str) -> bytes:
    """`raw` with its one `old`, or else all of its text, replaced by `new`."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    try:
        text = raw.decode(encoding, errors)
        intact = text.encode(encoding, errors) == raw
    except UnicodeError:
        intact = False
    if not intact:
        message = f"The file is not valid {encoding}, so a change would damage it."
        raise _refusal(message, "Ask the user to save it as UTF-8.")
    try:
        new.encode(encoding)
    except UnicodeEncodeError as error:
        message = f"The file is saved as {encoding}, which has no {new[error.start]!a}."
        raise _refusal(message, "Write it without that character.") from None
    start, end = (int(text.startswith("\ufeff")), len(text)) if old is None else _find(text, old)
    nearest = _LINE_END.search(text, start) or _LINE_END.search(text)
    if nearest:
        new = _with_line_ends(text[start:end], new, nearest[0])
    return (text[:start] + new + text[end:]).encode(encoding, errors)


def diff(path: str, before: bytes | None, after: bytes | None) -> str:
    """A unified diff. None stands for no file."""
    old, new = decode(before or b""), decode(after or b"")
    header = f"--- {'/dev/null' if before is None else path}\n"
    header += f"+++ {'/dev/null' if after is None else path}\n"
    if old is None or new is None:
        return f"{header}[Binary data]\n"
    a, b = _LINE.findall(old[0]), _LINE.findall(new[0])
    # Comparing is quadratic at worst, so the lines that both start and end with are left out.
    skip = max(_shared(a, b) - 3, 0)
    tail = max(_shared(a[skip:][::-1], b[skip:][::-1]) - 3, 0)
    a, b = a[skip : len(a) - tail], b[skip : len(b) - tail]
    if min(len(a), len(b)) > _MAX_DIFF_LINES:
        return f"{header}[{len(a)} lines become {len(b)}: too many to compare]\n"
    lines = list(difflib.unified_diff(a, b))[2:]
    for index, line in enumerate(lines):
        if line.startswith("@@"):
            lines[index] = re.sub(r"(?<=[-+])\d+", lambda n: str(int(n[0]) + skip), line)
    return header + "".join(line.rstrip("\r\n") + "\n" for line in lines)


def _shared(a: list[str], b: list[str]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _find(text: str, old: str) -> tuple[int, int]:
    if not old and text.lstrip("\ufeff"):
        raise _refusal("old is empty.", "Give the text to replace, or use write_file.")
    if not old:
        return len(text), len(text)
    exact = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)".join(map(re.escape, _LINE_END.split(old)))
    for form in (exact, re.sub(r"\\ |\xa0", "[ \xa0]", exact)):
        pattern = re.compile(form)
        if first := pattern.search(text):
            if second := pattern.search(text, first.start() + 1):
                a, b = (len(_LINE_END.findall(text, 0, m.start())) + 1 for m in (first, second))
                message = f"old occurs more than once, first at lines {a} and {b}."
                raise _refusal(message, "Add the lines around it to old and to new.")
            return first.span()
    wanted = old.strip().partition("\n")[0][:200]
    lines = {line[:200] for line in _LINE_END.split(text, 5_000)[:5_000]}
    near = "".join(f" A similar line: {x}" for x in difflib.get_close_matches(wanted, lines, 1))
    raise _refusal("old is not in the file.", f"Copy it exactly from read_file.{near}")


def _with_line_ends(original: str, new: str, usual: str) -> str:
    """`new`, with the ends that its unchanged lines had, and the usual end on the others."""
    ends: dict[str, list[str]] = {}
    for line in reversed(_LINE.findall(original)):
        body = line.rstrip("\r\n")
        ends.setdefault(body, []).append(line[len(body) :] or usual)
    *whole, last = _LINE_END.split(new)
    return "".join(body + (ends.get(body) or [usual]).pop() for body in whole) + last


def _refusal(message: str, advice: str) -> ToolError:
    return ToolError(ToolErrorCode.INVALID_PARAM, f"{message} Nothing changed.", suggestion=advice)
