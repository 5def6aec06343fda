"""Finds and reads SKILL.md and YAML files."""

import difflib
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..contracts.errors import ConfigError
from ..yaml_text import parse_yaml, read_text, read_yaml
from .skill import LISTS, Skill

_YAML = (".yaml", ".yml")
_MAX_DEPTH = 4
_PROSE = ("description", "compatibility", "when_to_use", "examples", "counter_examples", "limits")
_FIELDS = (
    "name",
    "description",
    "compatibility",
    "when_to_use",
    "disable_model_invocation",
    *LISTS,
)
_OPENING = re.compile(r"\s*---[ \t]*\n")
_CLOSING = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)
_WORD = re.compile(r"[\w-]+")
_KEY = re.compile(r"""^["']?(\w[\w-]*)["']?[ \t]*[:：]""", re.MULTILINE)


def skill_files(folder: Path, seen: set[Path], depth: int = 0) -> Iterator[Path]:
    """Yield skill files, following each link once, and unreadable folders, to be reported."""
    try:
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        entries = sorted(folder.iterdir())
    except (OSError, RuntimeError):  # a file, or a broken or circular link
        yield folder
        return
    if main := [entry for entry in entries if entry.name.lower() == "skill.md"]:
        yield main[0]
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "node_modules":
            continue
        if (not depth and entry.suffix.lower() in _YAML) or (
            depth < _MAX_DEPTH and not entry.is_file()
        ):
            yield from skill_files(entry, seen, depth + 1)


def default_name(path: Path) -> str:
    return path.absolute().parent.name if path.name.lower() == "skill.md" else path.stem


def read_skill(path: Path) -> Skill:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file or folder that can be read. Check the path.")
    fields = _from_yaml(path) if path.suffix.lower() in _YAML else _from_markdown(path)
    fields = {key: v.strip() if isinstance(v, str) else v for key, v in fields.items()}
    manual = fields.pop("disable_model_invocation", "").lower() in ("true", "yes")
    for key in ("tools", "requires", "aliases", "keywords"):
        if isinstance(fields.get(key), str):
            fields[key] = list(filter(None, map(str.strip, re.split("[,，、]", fields[key]))))
    if path.suffix.lower() not in _YAML:  # published skills list programs here too: "node >= 18"
        fields["requires"] = [r for r in fields.get("requires", ()) if _WORD.fullmatch(r)]
    if needs := fields.pop("compatibility", ""):
        limits = fields.get("limits", [])
        fields["limits"] = [*([limits] if isinstance(limits, str) else limits), needs]
    name = fields.pop("name", "") or default_name(path)
    return Skill(name, **fields, source=path, manual=manual)


def _from_yaml(path: Path) -> dict[str, Any]:
    document, fields = read_yaml(path, strings=True), {}
    if not isinstance(document.data, dict):
        raise document.error('a skill is a mapping. Write "name: ..." and "prompt: ...".')
    known = (*_FIELDS, "prompt", "body")
    for key, value in document.data.items():
        if (field := key.lower().replace("-", "_")) in known:
            if not _fits(field, value):
                wanted = "a list of texts" if field in LISTS else "text. Put it in quotes"
                raise document.error(f"{key} must be {wanted}.", key)
            fields["body" if field == "prompt" else field] = value
        elif near := difflib.get_close_matches(field, known, 1, 0.8):
            raise document.error(f"unknown key {key}. Did you mean {near[0]}?", key)
    if not fields.keys() & {"body", "tools"}:
        raise document.error('the skill has no instructions. Add "prompt: ...".')
    return fields


def _from_markdown(path: Path) -> dict[str, Any]:
    """Read a SKILL.md key by key, because published front matter is often not valid YAML."""
    text = read_text(path)
    if not text.strip():
        raise ConfigError(f"{path} is empty. Write the skill's instructions in it.")
    if not (opening := _OPENING.match(text)):
        return {"body": text.strip()}
    if not (closing := _CLOSING.search(text, opening.end())):
        raise ConfigError(f"{path}, line 1: the front matter never ends. Close it with ---.")
    fields = {"body": text[closing.end() :].strip()}
    _, *parts = _KEY.split(textwrap.dedent(text[opening.end() : closing.start()]))
    for key, raw in zip(parts[::2], parts[1::2], strict=True):
        if (field := key.lower().replace("-", "_")) in _FIELDS:
            value = _value(field, raw)
            if field == "name" and (not isinstance(value, str) or value[:1] in ("[", "{")):
                line = text.count("\n", 0, text.find(raw)) + 1
                raise ConfigError(
                    f"{path}, line {line}: name must be plain text, such as my-skill."
                )
            if _fits(field, value):  # other programs give these keys other shapes
                fields[field] = value
    return fields


def _value(field: str, raw: str) -> Any:
    plain = " ".join(re.sub(r"\n#.*", "", raw).split())
    marks = ("'", '"', "|", ">", "- ", "#", *("[" if field in LISTS else ""))
    if field in _PROSE and not plain.startswith(marks):
        return plain  # YAML would cut "fix issue #12" at the #
    if _WORD.fullmatch(plain):
        return plain
    try:
        value = parse_yaml(f"key: {raw}", strings=True).data["key"]
    except ConfigError:
        return re.sub(r"^[|>][-+]? ", "", plain)
    return plain if field in _PROSE and not _fits(field, value) else value


def _fits(field: str, value: Any) -> bool:
    items = value if field in LISTS and isinstance(value, list) else [value]
    return all(isinstance(item, str) for item in items)
