"""The contents of one file: reading, decoding, editing, comparing and replacing them."""

import codecs
import contextlib
import difflib
import io
import os
import re
import shutil
import stat
import time
from codecs import BOM_UTF16_BE, BOM_UTF32_BE
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolError, ToolErrorCode
from ....decoding import Decoded, decode
from ..store_files import is_open_store
from .markers import marked

MAX_FILE_BYTES = 32 * 2**20
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{40}|[\w-]+: )")
_OPEN_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))

_LINE_END = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MAX_LINES = 2_000_000
_SHORT_FILE = 1_000  # characters
_MAX_DIFF_LINES = 20_000
_DIFF_SECONDS = 2.0
_SYSTEM_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin", "/opt/homebrew/bin")
_PROJECT_FOLDERS = {".venv", "venv", "node_modules"}


def read_bytes(real: str | Path, label: str) -> bytes:
    """Read a regular file within the size limit. `label` names it in errors."""
    status = os.stat(real)
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder: use list_files" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise _unreadable(f"{label} is {kind}.")
    if status.st_size > MAX_FILE_BYTES:
        limit = MAX_FILE_BYTES // 2**20
        raise _unreadable(f"{label} has {status.st_size} bytes, over the limit of {limit} MiB.")
    return contents(real)


def contents(real: str | Path) -> bytes:
    with _opened(real) as file:
        return file.readall()


def first_lines(real: str | Path, size: int) -> bytes:
    """About `size` bytes from the start of a file that is too large to read."""
    with _opened(real) as file:
        start = file.read(size)
    return start if b"\0" in start else start.rpartition(b"\n")[0]  # UTF-16 has NUL bytes


def _opened(real: str | Path) -> io.FileIO:
    if is_open_store(real):
        raise PermissionError(f"{real} belongs to a session store.")
    return io.FileIO(os.open(real, os.O_RDONLY | _OPEN_FLAGS))


def as_text(raw: bytes, label: str, encoding: str = "") -> Decoded:
    """Decode a file, with plain newlines. Refuse binary data and private keys."""
    try:
        "".encode(encoding or "utf-8")  # refuses a codec that is not for text, such as hex
        decoded = decode(raw, encoding and codecs.lookup(encoding).name)
    except (LookupError, ValueError):
        message, advice = f"{encoding[:40]!r} is not an encoding.", "Leave out encoding."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice) from None
    # The bytes are checked too, because a wrong encoding would disguise a key.
    if holds_key(raw) or (decoded and _PRIVATE_KEY.search(decoded.text)):
        raise hidden_error(label)
    if decoded is None:
        raise _unreadable(f"{label} looks binary ({len(raw)} bytes). If it is text, give encoding.")
    return Decoded(decoded.text.replace("\r\n", "\n").replace("\r", "\n"), decoded.encoding)


def check_lines(text: str, label: str) -> None:
    """Refuse a text with so many lines that a list of them would take too much memory."""
    if (count := _count_lines(text)) > _MAX_LINES:
        message = f"{label} has {count:,} lines, over the limit of {_MAX_LINES:,}."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Use search or a command.")


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def holds_key(raw: bytes) -> bool:
    raw = raw.replace(b"\0", b"")  # UTF-16
    return b"PRIVATE KEY" in raw and bool(_PRIVATE_KEY.search(raw.decode("latin-1")))


def stamp(status: os.stat_result) -> str:
    """Return a value that changes whenever the file does."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def replace_file(real: Path, raw: bytes, mode: int | None = None) -> None:
    """Write all of it or none. An existing file keeps its owner, and its mode if none is given."""
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
    with marked("draft", draft), contextlib.ExitStack() as cleanup:
        cleanup.callback(draft.unlink, missing_ok=True)
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError, AttributeError):  # a new file, or not ours to give
                status = real.stat()
                mode = stat.S_IMODE(status.st_mode) if mode is None else mode
                os.chown(draft, status.st_uid, status.st_gid)
            if mode is not None:
                draft.chmod(mode)
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)


def hidden_error(path: str) -> ToolError:
    return ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is hidden, as it may hold secrets.")


def _unreadable(message: str) -> ToolError:
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Choose a text file.")


def edited(
    raw: bytes, encoding: str, old: str | None, new: str, every: bool | None = None
) -> bytes:
    """Replace the one occurrence of `old`, or all the text if it is None. Keep every other byte.

    `every` replaces all occurrences. It is None where the tool has no such argument.
    """
    if encoding in ("utf-16", "utf-32") and raw.startswith((BOM_UTF16_BE, BOM_UTF32_BE)):
        encoding += "-be"  # Python would write the file back in this machine's byte order
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    try:
        text = raw.decode(encoding, errors)
        intact = not raw or text.encode(encoding, errors) == raw
    except UnicodeError:
        intact = False
    if not intact:
        message = f"The file is not valid {encoding}, so a change would damage it."
        raise _refusal(message, "Give the right encoding, or ask the user to save it as UTF-8.")
    try:
        new.encode(encoding)
    except UnicodeEncodeError as error:
        message = f"The file was read as {encoding}, which has no {new[error.start]!a}."
        raise _refusal(message, "Leave that character out, or give the right encoding.") from None
    whole = int(text.startswith("\ufeff")), len(text)
    changed, done, usual = io.StringIO(newline=""), 0, _LINE_END.search(text)
    nearest = usual
    for start, end in [whole] if old is None else _find(text, old, every):
        if nearest and nearest.start() < start:
            nearest = _LINE_END.search(text, start)
        line_end = nearest or usual
        changed.write(text[done:start])
        changed.write(_with_line_ends(text[start:end], new, line_end[0]) if line_end else new)
        done = end
        if changed.tell() > MAX_FILE_BYTES:
            break  # the caller refuses a file of this size
    return (changed.getvalue() + text[done:]).encode(encoding, errors)


def occurrences(text: str, old: str) -> int:
    return sum(1 for _ in _find(text, old, every=True))


def diff(path: str, before: bytes | None, after: bytes | None, encoding: str = "") -> str:
    """A unified diff. None stands for no file."""
    old, new = decode(before or b"", encoding), decode(after or b"", encoding)
    header = f"--- {'/dev/null' if before is None else path}\n"
    header += f"+++ {'/dev/null' if after is None else path}\n"
    if old is None or new is None:
        return f"{header}[Binary data]\n"
    if max(_count_lines(old.text), _count_lines(new.text)) > _MAX_LINES:
        return f"{header}[Over {_MAX_LINES:,} lines: too many to compare]\n"
    a, b = _LINE.findall(old.text), _LINE.findall(new.text)
    # Comparing is quadratic at worst, so the lines that both start and end with are left out.
    skip = max(_common_prefix(a, b) - 3, 0)
    tail = max(_common_prefix(a[skip:][::-1], b[skip:][::-1]) - 3, 0)
    a, b = a[skip : len(a) - tail], b[skip : len(b) - tail]
    too_many = f"{header}[{len(a)} lines become {len(b)}: too many to compare]\n"
    if min(len(a), len(b)) > _MAX_DIFF_LINES:
        return too_many
    try:
        lines = list(difflib.unified_diff(_TimedLines(a), b))[2:]
    except TimeoutError:
        return too_many
    for index, line in enumerate(lines):
        if line.startswith("@@"):
            lines[index] = re.sub(r"(?<=[-+])\d+", lambda n: str(int(n[0]) + skip), line)
    return header + "".join(line.rstrip("\r\n") + "\n" for line in lines)


class _TimedLines(list[str]):
    """Lines that cannot be read after a deadline, since difflib has no time limit of its own."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__(lines)
        self._deadline = time.monotonic() + _DIFF_SECONDS

    def __getitem__(self, index: Any) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return super().__getitem__(index)


def _common_prefix(a: list[str], b: list[str]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _find(text: str, old: str, every: bool | None) -> Iterable[tuple[int, int]]:
    if not old and text.lstrip("\ufeff"):
        raise _refusal("old is empty.", "Give the text to replace, or use write_file.")
    if not old:
        return [(len(text), len(text))]
    # A small model that has failed to quote a short file can usually still write all of it.
    is_short = every is None and len(text) <= _SHORT_FILE
    last_resort = " Or call write_file with the whole new text of the file." * is_short
    exact = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)".join(map(re.escape, _LINE_END.split(old)))
    for form in (exact, re.sub(r"\\ |\xa0", "[ \xa0]", exact)):
        pattern = re.compile(form)
        if first := pattern.search(text):
            if every:
                return (match.span() for match in pattern.finditer(text))
            if second := pattern.search(text, first.start() + 1):
                a, b = (len(_LINE_END.findall(text, 0, m.start())) + 1 for m in (first, second))
                message = f"old occurs more than once, first at lines {a} and {b}."
                other_way = "" if every is None else ", or set replace_all"
                advice = f"Add the lines around it to old and to new{other_way}."
                raise _refusal(message, advice + last_resort)
            return [first.span()]
    wanted = old.strip().partition("\n")[0][:200]
    lines = {line[:200] for line in _LINE_END.split(text, 5_000)[:5_000]}
    near = "".join(f" A similar line: {x}" for x in difflib.get_close_matches(wanted, lines, 1))
    raise _refusal("old is not in the file.", f"Copy it exactly from read_file.{last_resort}{near}")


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


def git_program() -> str:
    """Find the git that runs outside the sandbox, or return "" if there is none.

    A command can write a program of that name into a project's folder on PATH, such as that of an
    active virtual environment. So those are left out, and the system's folders come first.
    """
    folders = [p for p in os.get_exec_path() if _PROJECT_FOLDERS.isdisjoint(Path(p).parts)]
    folders.sort(key=lambda folder: folder not in _SYSTEM_FOLDERS)
    found = shutil.which("git", path=os.pathsep.join(folders)) or ""
    return found if os.path.isabs(found) else ""  # else it is in the current folder
