"""Reads a script without running it: finds its mistakes, and prepares it for a rehearsal."""

import ast
import difflib
import keyword
import re
import symtable
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....contracts.tools import ToolError
from ...base import Tool

MAX_CHARACTERS = 100_000
Mistake = tuple[int, str]  # a line, and what is wrong there

OWN = "_run_code_"  # begins each name that we add to a script, so that the script has none of them
_CALL_BACK = ("map", "filter", "reduce", "sorted", "min", "max", "sort")
_HARMLESS = (  # functions and methods that change nothing
    *("print", "str", "repr", "bool", "len", "isinstance", "round", "int", "float"),
    *("get", "format", "join", "dumps", "lower", "upper", "strip", "startswith", "endswith"),
)


def with_own_names(code: str) -> str:
    """Replace the underscore that begins a name by `OWN`."""
    return re.sub(r"\b_(?=[A-Za-z])", OWN, code)


def as_functions(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Give each tool a function name of its own. A name that is valid as it is stays."""
    functions: dict[str, Tool] = {}
    for tool in sorted(tools, key=lambda tool: function_name(tool.name) != tool.name):
        name = function_name(tool.name)
        while name in functions:
            name += "_"
        functions[name] = tool
    return functions


def function_name(tool: str) -> str:
    name = re.sub(r"\W", "_", tool)
    return f"{name}_" if keyword.iskeyword(name) else name if name.isidentifier() else f"_{name}"


def bind(tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name positional arguments by the order of the tool's parameters, or raise `TypeError`."""
    names = list(tool.get_schema().get("properties", ())) if args else []
    if len(args) > len(names):
        raise TypeError(f"{signature(tool)} got {len(args)} arguments by position.")
    if twice := [name for name in names[: len(args)] if name in kwargs]:
        raise TypeError(f"{signature(tool)} got {twice[0]} twice.")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def signature(tool: Tool) -> str:
    schema = tool.get_schema()
    required = schema.get("required", ())
    names = (name if name in required else f"{name}=..." for name in schema.get("properties", ()))
    return f"{function_name(tool.name)}({', '.join(names)})"


def mistakes(tree: ast.Module, tools: Mapping[str, Tool]) -> Iterator[Mistake]:
    """Find what is wrong with the script's use of tools, which are given by function name."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    called = dict[ast.AST, set[str]]()  # for each node, the names that its function calls
    for scope in ast.walk(tree):  # the outer ones come first
        if isinstance(scope, ast.Module | ast.FunctionDef):
            inside = list(ast.walk(scope))
            names = {getattr(node.func, "id", "") for node in inside if isinstance(node, ast.Call)}
            if not any(isinstance(node, ast.Global) for node in inside) or scope is tree:
                called |= dict.fromkeys(inside, names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Await | ast.AsyncFunctionDef):
            yield node.lineno, "Do not use async or await: tools are plain functions."
        elif (name := _defined_by(node, called[node])) in tools:
            line = getattr(node, "lineno", 0)
            yield line, f"{name} is a tool and is already defined. Call it; do not define it."
    has_own_open = any(_defined_by(node, {"open"}) == "open" for node in ast.walk(tree))
    for call in calls:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        if isinstance(call.func, ast.Name) and name in tools:
            if wrong := _wrong_arguments(call, tools[name]):
                yield call.lineno, wrong
        elif isinstance(call.func, ast.Name) and name == "open" and not has_own_open:
            modes = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "mode")]
            writer = signature(tools["write_file"]) if "write_file" in tools else "a tool"
            if "read_file" not in tools:
                yield call.lineno, "There is no open(). A script reaches files only through tools."
            elif any(
                isinstance(mode, ast.Constant) and mode.value not in ("r", "rt") for mode in modes
            ):
                yield call.lineno, f"open() only reads text. To write, use {writer}."
        elif name in _CALL_BACK:
            given = [k.value for k in call.keywords if k.arg == "key"]
            given += call.args[:1] if name in _CALL_BACK[:3] else []
            passed = (getattr(node, "id", "") for one in given for node in ast.walk(one))
            if tool := next((used for used in passed if used in tools), None):
                yield call.lineno, f"{name}() cannot call the tool {tool}. Use a for loop."


def _defined_by(node: ast.AST, called: set[str]) -> str | None:
    """A variable may have a tool's name, as long as that name is not called in its scope."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.alias() if (node.asname or node.name) in called:
            return node.asname or node.name
        case ast.Name(id=name, ctx=ast.Store()) if name in called:
            return name
    return None


def _wrong_arguments(call: ast.Call, tool: Tool) -> str:
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        return ""
    try:
        given = bind(tool, call.args, {str(k.arg): k.value for k in call.keywords})
    except TypeError as error:
        return str(error)
    known, unknown = {}, []
    for name, node in given.items():
        try:
            known[name] = ast.literal_eval(node)
        except (ValueError, TypeError):
            unknown.append(name)
    if not unknown:
        try:
            tool.meaning_of(known)
        except ToolError as error:
            return f"{error} It is {signature(tool)}."
        return ""
    schema = tool.get_schema()
    names = schema.get("properties", {})
    if names and not schema.get("additionalProperties") and (extra := given.keys() - names.keys()):
        return f"{signature(tool)} has no parameter {min(extra)}."
    missing = [name for name in schema.get("required", ()) if name not in given]
    return f"{signature(tool)} needs {', '.join(missing)}." if missing else ""


def needs(code: str, tree: ast.Module) -> Iterator[tuple[int, str]]:
    """List, by line, small programs that fail if a name or module of the script is absent."""
    tables, used, defined = [symtable.symtable(code, "script", "exec")], set[str](), set[str]()
    for table in tables:
        tables += table.get_children()
        for symbol in (s for s in table.get_symbols() if s.is_global()):
            is_set = symbol.is_assigned() or symbol.is_imported()
            (defined if is_set else used).add(symbol.get_name())
    tries = (node for node in ast.walk(tree) if isinstance(node, ast.Try))
    optional = {inner for node in tries for inner in node.body}
    modules, seen = dict[str, str](), set(defined)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and node not in optional:
            yield node.lineno, ast.unparse(node)
            if isinstance(node, ast.Import):
                modules |= {alias.asname or alias.name: alias.name for alias in node.names}
    stored = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    stored |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in used and node.id not in seen:
            seen.add(node.id)
            yield node.lineno, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name, text = node.value.id, ast.unparse(node)
            if name in modules and name not in stored and text not in seen:
                seen.add(text)
                yield node.lineno, text


def advice_for(name: str, tools: Mapping[str, Tool]) -> str:
    close = difflib.get_close_matches(name, list(tools), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(signature(tools[one]) for one in close)}?" if close else ""


def for_rehearsal(code: str) -> str:
    """Rewrite a script so that it stops where a held-back result would decide what happens.

    Such a result may be stored, printed and added up. A condition may read it only in a statement
    that keeps a record. That statement is left out, and what it would set counts as held back.
    """
    return ast.unparse(ast.fix_missing_locations(_Guard().visit(ast.parse(code))))


class _Guard(ast.NodeTransformer):
    def __init__(self) -> None:
        self._in_a_record = False
        self._in_a_class = set[ast.AST]()  # Monty allows no `try` there

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.ClassDef):
            self._in_a_class.update(node.body)
        if self._in_a_record or node in self._in_a_class or not _keeps_a_record(node):
            return self.generic_visit(node)
        instead = ["pass"]
        for inner in ast.walk(node):
            match inner:
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(ast.Name(id=name)):
                    instead.append(f"{name} = {OWN}Held()")
                case ast.Attribute(value=ast.Name(id=name), attr="append"):
                    instead.append(f"{OWN}may_have_grown({name})")
        self._in_a_record = True
        guarded = self.generic_visit(node)
        self._in_a_record = False
        return _catching(guarded, f"{OWN}Skip", "; ".join(instead))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        match node:
            case ast.If() | ast.While() | ast.IfExp() | ast.Assert():
                node.test = self._known(node.test)
            case ast.comprehension():
                node.ifs = list(map(self._known, node.ifs))
            case ast.BoolOp():
                node.values = list(map(self._known, node.values))
            case ast.UnaryOp(op=ast.Not()):
                node.operand = self._known(node.operand)
            case ast.Compare():
                node.left, *node.comparators = map(self._known, (node.left, *node.comparators))
            case ast.Call(ast.Name(id="bool" | "isinstance" | "type" | "len" as name), [first, *_]):
                node.args[0] = self._known(first, may_skip=name == "len")
            case ast.ExceptHandler():
                node.body[:0] = ast.parse(f"{OWN}caught({node.lineno})").body
            case ast.Expr(value=ast.Call(func=ast.Name(id="print"))):  # it may fail to format one
                return _catching(node, f"(TypeError, ValueError, {OWN}Skip)", "pass")
        return node

    def _known(self, value: ast.expr, may_skip: bool = False) -> ast.expr:
        line = ast.Constant(None if may_skip or self._in_a_record else getattr(value, "lineno", 0))
        return ast.Call(ast.Name(f"{OWN}known", ast.Load()), [value, line], [])


def _keeps_a_record(node: ast.AST) -> bool:
    """Whether a statement does nothing but print, set variables and append to lists."""
    match node:
        case ast.If():
            if not all(map(_keeps_a_record, (*node.body, *node.orelse))):
                return False
        case ast.Expr() | ast.Pass() | ast.Assign(targets=[ast.Name()]) | ast.AugAssign(ast.Name()):
            pass
        case _:
            return False
    for inner in ast.walk(node):
        match inner:
            case ast.Call(ast.Attribute(value=ast.Name(), attr="append")):
                pass
            case ast.Call(ast.Name(id=name) | ast.Attribute(attr=name)) if name in _HARMLESS:
                pass
            case ast.Call() | ast.NamedExpr() | ast.Lambda() | ast.GeneratorExp():
                return False
    return True


def _catching(statement: ast.AST, errors: str, then: str) -> ast.Try:
    wrapper = ast.parse(f"try: pass\nexcept {errors}: {then}").body[0]
    assert isinstance(wrapper, ast.Try) and isinstance(statement, ast.stmt)
    wrapper.body = [statement]
    return wrapper
