"""Writes the reference pages from the source. Run it as `python -m scripts.reference`.

A class or function is described by its docstring. A field is described by the comment at the end
of its line, or on the lines just above it. Each page is kept as it is down to `MARK`.
"""

import ast
import copy
import enum
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import msgspec

from minimal_agents import events
from tests.compatibility import surface

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- `python -m scripts.reference` writes the rest of this page from the source. -->\n"
WIDTH = 100
MADE_BY_THE_RUNTIME = {"Run", "Session", "ToolContext", "Connections"}  # so no constructor is shown
EVENTS = (*get_args(events.AnyEvent), *get_args(events.Delta))

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Entry:
    """A class, function, method or field, as the reference shows it."""

    name: str
    text: str
    signature: str = ""  # for a field, its type
    default: str = ""
    base: type | None = None  # the public class that it derives from
    fields: list["Entry"] = field(default_factory=list)
    methods: list["Entry"] = field(default_factory=list)
    mentions: list[type] = field(default_factory=list)  # the classes that its types name


# Reading the source.


@cache
def source_of(module: ModuleType) -> tuple[list[str], ast.Module]:
    text = inspect.getsource(module)
    return text.splitlines(), ast.parse(text)


def definition(value: Any) -> tuple[ModuleType, Any]:
    """Return the last definition with this name, since any before it are overloads."""
    module = sys.modules[value.__module__]
    named = [n for n in source_of(module)[1].body if getattr(n, "name", "") == value.__name__]
    return module, named[-1]


def look_up(module: ModuleType, name: str) -> tuple[ModuleType, ast.AST | None]:
    """Follow a name through imports, also those under TYPE_CHECKING, to a class or an alias."""
    for node in source_of(module)[1].body:
        for inner in node.body if isinstance(node, ast.If) else [node]:
            match inner:
                case ast.ClassDef() if inner.name == name:
                    return module, inner
                case ast.Assign([ast.Name(id)], value) if id == name:
                    return module, value
                case ast.ImportFrom(path, names, level) if level and path:
                    if name in (alias.name for alias in names):
                        home = importlib.import_module("." * level + path, module.__package__)
                        return look_up(home, name)
    return module, None


class PlainTypes(ast.NodeTransformer):
    """Removes module paths and quotes from a type, and replaces each alias by what it means."""

    def __init__(self, module: ModuleType, mentions: list[type]) -> None:
        self.module, self.mentions = module, mentions

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        home = vars(self.module).get(ast.unparse(node.value))
        ours = getattr(home, "__name__", "").startswith("minimal_agents")
        name = ast.Name(node.attr)
        return PlainTypes(home, self.mentions).visit(name) if ours else name

    def visit_Name(self, node: ast.Name) -> Any:
        home, meaning = look_up(self.module, node.id)
        if isinstance(meaning, ast.ClassDef):
            self.mentions.append(getattr(home, node.id))
        if isinstance(meaning, ast.BinOp | ast.Subscript) and node.id not in events.__all__:
            return PlainTypes(home, self.mentions).visit(copy.deepcopy(meaning))
        return ast.Name(node.id.removesuffix("_co"))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if (kind := ast.unparse(node.value)) == "Unpack":  # the docstring lists these keywords
            return ast.Name("Any")
        return node if kind == "Literal" else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> Any:
        quoted = isinstance(node.value, str)
        return self.visit(ast.parse(node.value, mode="eval").body) if quoted else node


def type_text(module: ModuleType, node: ast.expr, mentions: list[type]) -> str:
    return ast.unparse(PlainTypes(module, mentions).visit(copy.deepcopy(node))).replace("'", '"')


def default_text(module: ModuleType, node: ast.expr | None) -> str:
    match node:
        case None:
            return ""
        case ast.Call(keywords=[ast.keyword("default_factory", ast.Name(factory))]):
            return {"dict": "{}", "list": "[]"}.get(factory, f"{factory}()")
        case ast.Name(name) if isinstance(value := vars(module).get(name), int | float | str):
            node = ast.Constant(value)
    return ast.unparse(node).replace("'", '"')


def signature(module: ModuleType, node: Function, name: str, mentions: list[type]) -> str:
    def written(arg: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        hint = f": {type_text(module, arg.annotation, mentions)}" if arg.annotation else ""
        return f"{stars}{arg.arg}{hint}" + (f" = {default_text(module, default)}" * bool(default))

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(written, positional, defaults))
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    parts += [written(given.vararg, stars="*")] if given.vararg else ["*"] * bool(given.kwonlyargs)
    parts += map(written, given.kwonlyargs, given.kw_defaults)
    parts += [written(given.kwarg, stars="**")] if given.kwarg else []
    parts = [part for part in parts if part not in ("self", "cls")]
    returns = node.returns and node.name != "__init__"
    end = f" -> {type_text(module, node.returns, mentions)}" if returns else ""
    if isinstance(node, ast.AsyncFunctionDef):
        name = f"async for item in {name}" if "AsyncIterator" in end else f"await {name}"
    if any("contextmanager" in ast.unparse(mark) for mark in node.decorator_list):
        name, end = f"with {name}", ""
    line = f"{name}({', '.join(parts)}){end}"
    lines = "".join(f"    {part},\n" for part in parts)
    return line if len(line) <= WIDTH else f"{name}(\n{lines}){end}"


def comment_on(module: ModuleType, node: ast.stmt) -> str:
    """Return a field's comment as a sentence."""
    lines = source_of(module)[0]
    text = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode().strip(" #")
    above = node.lineno - 2
    while lines[above].lstrip().startswith("#"):
        text, above = f"{lines[above].strip(' #')} {text}".strip(), above - 1
    return text and f"{text[0].upper()}{text[1:].removesuffix('.')}."


def is_public(name: str) -> bool:
    return not name.startswith("_") or name in surface.PROTECTED


def describe(value: Any) -> Entry:
    module, node = definition(value)
    entry = Entry(node.name, ast.get_docstring(node) or "")
    if not isinstance(value, type):
        entry.signature = signature(module, node, node.name, entry.mentions)
        return entry
    # What a class inherits from a public class is shown there, and not again.
    base = next((base for base in value.__mro__[1:] if base in public()), object)
    members: dict[str, Entry] = {}
    for owner in reversed(value.__mro__):
        if owner.__module__.startswith("minimal_agents") and owner not in base.__mro__:
            members |= {member.name: member for member in members_of(owner, entry)}
    for name, member in members.items():
        if not hasattr(base, name.rpartition(".")[2]):
            (entry.methods if "." in name else entry.fields).append(member)
    if base is not object and value not in EVENTS:
        entry.base = base
    return entry


def members_of(owner: type, entry: Entry) -> Iterator[Entry]:
    """Yield the public fields and methods that a class defines, and note its constructor."""
    module, body = definition(owner)

    def hint(node: ast.expr | None) -> str:
        return type_text(module, node, entry.mentions) if node else ""

    for node in body.body:
        marks = list(map(ast.unparse, getattr(node, "decorator_list", ())))
        if "overload" in marks or any(mark.endswith(".setter") for mark in marks):
            continue
        match node:
            case ast.AnnAssign(ast.Name(name), kind, value) if is_public(name):
                if not ast.unparse(kind).startswith("ClassVar"):
                    default = default_text(module, value)
                    yield Entry(name, comment_on(module, node), hint(kind), default)
            case ast.Assign([ast.Name(name)], value) if is_public(name):
                kind_of = owner if issubclass(owner, enum.Enum) else type(getattr(owner, name))
                default = default_text(module, value)
                yield Entry(name, comment_on(module, node), kind_of.__name__, default)
            case ast.FunctionDef("__init__"):
                if entry.name not in MADE_BY_THE_RUNTIME:
                    entry.signature = signature(module, node, entry.name, entry.mentions)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if is_public(name):
                text = inspect.getdoc(getattr(owner, name)) or ""
                if {"property", "cached_property"} & set(marks):
                    yield Entry(name, " ".join(text.split()), hint(node.returns), "property")
                else:
                    called_on = entry.name if "classmethod" in marks else instance_name(entry.name)
                    line = signature(module, node, f"{called_on}.{name}", entry.mentions)
                    yield Entry(f"{entry.name}.{name}", text, line)


def instance_name(kind: str) -> str:
    """Return what a variable of this class would be called: its last word, in lower case."""
    return re.findall(r"[A-Z][a-z]+|LLM", kind.removesuffix("Base"))[-1].lower()


@cache
def public() -> dict[Any, list[str]]:
    """Return every public class and function, with the modules that offer it."""
    found: dict[Any, list[str]] = {}
    for path, name in surface.exported():
        value = getattr(importlib.import_module(f"minimal_agents{path}"), name)
        if not get_args(value):  # AnyEvent and Delta are unions of the classes
            found.setdefault(value, []).append(f"minimal_agents{path}")
    return found


@cache
def entries() -> dict[Any, Entry]:
    """Describe the public names, and then the records that only their types name."""
    found, waiting = {}, list(public())
    while waiting:
        if (value := waiting.pop(0)) not in found:
            found[value] = entry = describe(value)
            waiting += [kind for kind in entry.mentions if issubclass(kind, msgspec.Struct)]
    return found


def undescribed() -> list[str]:
    missing = []
    for entry in entries().values():
        missing += [part.name for part in (entry, *entry.methods) if not part.text]
        missing += [f"{entry.name}.{part.name}" for part in entry.fields if not part.text]
    return missing


# Writing the pages.


def link(value: Any) -> str:
    """Link to a public name. GitHub numbers the anchors of names that differ only in case."""
    anchor = value.__name__.lower()
    place = [other for other in public() if other.__name__.lower() == anchor].index(value)
    return f"[`{value.__name__}`](#{anchor}{f'-{place}' if place else ''})"


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def code(text: str) -> str:
    return text if text in ("", "property") else f"`{text}`"


def body_of(entry: Entry) -> Iterator[str]:
    if entry.signature:
        yield f"```pyi\n{entry.signature}\n```"
    yield entry.text
    if entry.base:
        same = entries()[entry.base].signature and not entry.signature
        yield f"It is a subclass of {link(entry.base)}{', with the same arguments' * bool(same)}."
    if entry.fields:
        rows = [[code(f.name), code(f.signature), code(f.default), f.text] for f in entry.fields]
        yield table(["Field", "Type", "Default", "Meaning"], rows)
    for method in entry.methods:
        yield f"#### {code(method.name)}"
        yield from body_of(method)


def api_page() -> Iterator[str]:
    modules: dict[str, list[Entry]] = {}
    for value, entry in entries().items():
        homes = public().get(value, [""])
        if homes[0] != events.__name__:
            modules.setdefault(homes[0], []).append(entry)
    returned = sorted(modules.pop(""), key=lambda entry: entry.name)
    offered: dict[str, list[str]] = {}
    for value, homes in public().items():
        for home in homes:
            offered.setdefault(home, []).append(link(value))
    offered[events.__name__] = ["the classes of the [events and deltas](events.md)"]
    yield "## Where to import from"
    yield table(["Module", "Names"], [[code(m), ", ".join(n)] for m, n in sorted(offered.items())])
    for module, found in (*modules.items(), ("", returned)):
        yield f"## {code(module) or 'Other records'}"
        if not module:
            yield "Methods return these records, or events hold them. You need not import them."
        for entry in found:
            yield f"### {code(entry.name)}"
            yield from body_of(entry)


def example_run(head: str) -> list[list[str]]:
    """Run the program at the top of the page, and list the events of its `session`."""
    names: dict[str, Any] = {}
    exec(head.partition("```python\n")[2].partition("```")[0], names)
    rows = []
    for event in names["session"].events():
        fields = msgspec.to_builtins(event)
        rest = {k: v for k, v in fields.items() if k not in ("type", "seq", "time", "step")}
        text = re.sub(r'(key|id)":"[^"]*"', r'\1":"..."', msgspec.json.encode(rest).decode())
        shown = msgspec.json.format(text, indent=0)[1:-1]
        kind = f"[`{event.type}`](#{event.type})"
        rows.append([str(event.seq), code(event.step), kind, code(shown)])
    return rows


def events_page(head: str) -> Iterator[str]:
    yield table(["seq", "step", "type", "Other fields"], example_run(head))
    yield "## Fields of every event"
    yield from body_of(entries()[events.Event])
    for title, kinds in (("Events", events.AnyEvent), ("Deltas", events.Delta)):
        yield f"## {title}"
        for kind in get_args(kinds):
            yield f"### {code(kind.__struct_config__.tag)}"
            entry = entries()[kind]
            first, *rest = body_of(
                replace(entry, fields=[f for f in entry.fields if f.name != "type"])
            )
            yield from (f"Class `{kind.__name__}`. {first}", *rest)


def pages() -> dict[Path, str]:
    api, log = DOCS / "api.md", DOCS / "events.md"
    heads = {path: path.read_text("utf-8").partition(MARK)[0] for path in (api, log)}
    parts = {api: api_page(), log: events_page(heads[log])}
    return {path: f"{heads[path]}{MARK}\n" + "\n\n".join(parts[path]) + "\n" for path in heads}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
    if missing := undescribed():
        sys.exit(f"These have no docstring or comment: {', '.join(missing)}")
