"""Reads a shell command just far enough for rules to judge each part of it."""

import re
import sys
from itertools import dropwhile
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\n)
      | (?P<harmless>(?<![^ \t])[12]?>(?:&[12]|[ ]?/dev/null)(?![^ \t\n;&|]))
      | (?P<end>[;&|\n])
      | '(?P<single>[^']*)'
      | "(?P<double>(?:[^"\\]|\\.)*+)"
      | \\(?P<escaped>.)
      | (?P<plain>[^ \t\n;&|'"\\$`<>(){}\#]+)
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
# In cmd.exe, single quotes, backslashes and semicolons are ordinary characters.
_CMD_TOKEN = re.compile(
    r"""(?P<space>[ \t]+)
      | (?P<harmless>(?<![^ \t])[12]?>(?:&[12]|[ ]?(?i:nul))(?![^ \t\n&|]))
      | (?P<end>[&|\n])
      | "(?P<double>[^"\n]*)"
      | (?P<plain>[^ \t\r\n&|"^%!<>()]+)
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_EXPANDS = {_TOKEN: re.compile(r"[$`\\]"), _CMD_TOKEN: re.compile(r"[%!]")}
_ASSIGNMENT = re.compile(r"\w+\+?=")
_REDIRECTION = re.compile(r"\d*[<>]+")
# Words that run what follows them.
_WRAPPERS = re.compile(
    r"sudo|doas|env|command|builtin|exec|eval|nohup|nice|time|timeout|xargs|find|watch|setsid"
    r"|ionice|chrt|taskset|flock|trap|stdbuf|busybox|(ba|da|z|k)?sh"
    r"|if|then|elif|else|while|until|do|!"
)
_MAX_WORDS_AFTER_A_WRAPPER = 50
# Commands that only read their input and print. Each word ends in a NUL.
_GREP_OPTION = r"(?:-[ivEFwxocnq]+\0|-[ABCm]\0?\d+\0)"
_FILTER = re.compile(
    r"(?:head|tail)\0(?:-\d+\0|-[nc]\0?[-+]?\d+\0)?|wc\0(?:-[lwcm]+\0)?|cat\0"
    r"|sort\0(?:-[rnuh]+\0)*|uniq\0(?:-c\0)?"
    rf"|grep\0{_GREP_OPTION}*[^-\0][^\0]*\0{_GREP_OPTION}*"
)


class Command(NamedTuple):
    words: list[list[str]]  # of each simple command, unquoted
    understood: bool  # it has no substitution, file redirection, group or comment

    @property
    def parts(self) -> list[str]:
        """Each simple command as one text, with single spaces between its words."""
        return [" ".join(words) for words in self.words]


def parse(command: str) -> Command:
    """Read a command as this system's shell does, which is cmd.exe on Windows."""
    return _parse(command, _CMD_TOKEN if sys.platform == "win32" else _TOKEN)


def _parse(command: str, syntax: re.Pattern[str]) -> Command:
    parts: list[list[str]] = [[]]
    understood, in_word = True, False
    for token in syntax.finditer(command):
        kind = token.lastgroup or ""
        if kind == "end":
            parts.append([])
        if kind in ("space", "harmless", "end"):
            in_word = in_word and token[0] == "\\\n"
            continue
        if kind == "other" or (kind == "double" and _EXPANDS[syntax].search(token[kind])):
            understood = False
        if not in_word:
            parts[-1].append("")
        parts[-1][-1] += token[kind]
        in_word = True
    return Command([words for words in parts if words], understood)


def without_filters(command: str) -> list[list[str]]:
    """Return the words of each part, except later ones such as `tail -3` that name no file."""
    parts = parse(command).words
    later = dropwhile(lambda token: token.lastgroup != "end", _TOKEN.finditer(command))
    if any(re.search(r"[*?[]", token["plain"] or "") for token in later):
        return parts  # a glob can turn grep's pattern into files
    return parts[:1] + [w for w in parts[1:] if not _FILTER.fullmatch("\0".join([*w, ""]))]


def possible_commands(command: str) -> set[str]:
    """Return every piece that might run as a command. Deny and ask rules check them all."""
    found = _pieces(_parse(command, _TOKEN))
    if sys.platform == "win32":  # the POSIX reading stays, as the command may start such a shell
        found |= _pieces(parse(command)) | _pieces(parse(command.replace("^", "")))
    return found


def _pieces(parsed: Command) -> set[str]:
    parts = {*parsed.parts, *(" ".join(_from_program(words)) for words in parsed.words)} - {""}
    found, understood = set(parts), parsed.understood
    for part in parts:
        wraps = _WRAPPERS.fullmatch(part.partition(" ")[0].rpartition("/")[2])
        for piece in [part] if understood and not wraps else re.split(r"[;&|\n`(){}]", part):
            words = re.sub("[\"']", "", piece).split()
            while words and _ASSIGNMENT.match(words[0]):
                words.pop(0)
            runs = words and _WRAPPERS.fullmatch(words[0].rpartition("/")[2])
            for start in range(min(len(words), _MAX_WORDS_AFTER_A_WRAPPER if runs else 1)):
                found.add(" ".join([words[start].rpartition("/")[2], *words[start + 1 :]]))
    return found


def _from_program(words: list[str]) -> list[str]:
    """Leave out the assignments and redirections that come before the program's name."""
    start = 0
    while start < len(words) and (
        _ASSIGNMENT.match(words[start]) or _REDIRECTION.match(words[start])
    ):
        start += 2 if _REDIRECTION.fullmatch(words[start]) else 1
    return words[start:]
