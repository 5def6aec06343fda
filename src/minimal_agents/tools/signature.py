"""A function's annotations and docstring, read as a tool's description and parameters."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolContext
from .output import convert
from .results import to_plain
from .schema import Schema, compact

# These need no pydantic, which takes longer to import than the rest of this package.
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean"}
_DICT_NAMES = {"parameters", "params", "arguments", "args", "payload", "data", "p"}
_CONTEXT = re.compile(r"\bToolContext\b")


def wants_context(parameter: Parameter) -> bool:
    hint = parameter.annotation
    if isinstance(hint, str):  # not evaluated, so that an import under TYPE_CHECKING is enough
        return bool(_CONTEXT.search(hint))
    return hint is ToolContext or ToolContext in get_args(hint)


def wants_whole_dict(parameter: Parameter) -> bool:
    """Whether a lone parameter is meant to receive all of the arguments as one dict."""
    hint = parameter.annotation
    if hint is Parameter.empty:
        return parameter.name in _DICT_NAMES
    if isinstance(hint, str):
        return hint.partition("[")[0] in ("dict", "Dict", "Mapping")
    return (get_origin(hint) or hint) in (dict, Mapping)


def takes_self(function: Any) -> bool:
    """Whether this is a method that has no instance yet."""
    if not inspect.isfunction(function):
        return False
    return next(iter(inspect.signature(function).parameters), "") in ("self", "cls")


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name, self._source = name, _innermost(function)
        try:
            every = list(inspect.signature(function).parameters.values())[takes_self(function) :]
        except ValueError:
            raise ConfigError(f"{name} has no signature. Wrap it in your own function.") from None
        self._bound = bound = function.keywords if isinstance(function, functools.partial) else {}
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
        self.contexts = [p.name for p in named if wants_context(p)]
        self.parameters = {p.name: p for p in named if p.name not in (*self.contexts, *bound)}
        self.description, notes = _read_docstring(inspect.getdoc(self._source) or "")
        self._casts: dict[str, Callable[[Any], Any]] = {}
        self.schema = self._build_schema(notes)
        if any(p.kind is p.VAR_KEYWORD for p in every):
            self.schema["additionalProperties"] = True

    def convert(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Arguments that fit the schema, as the annotated types."""
        values = dict(plain)
        faults = [f"{name}: cannot be set" for name in plain if name in self._bound]
        for name, cast in self._casts.items():
            try:
                if name in plain:
                    values[name] = cast(plain[name])
            except ValueError as error:
                faults.append(str(error))
        if faults:
            raise ValueError("; ".join(faults))
        return values

    def with_defaults(self, values: dict[str, Any]) -> dict[str, Any]:
        return {k: _default(p) for k, p in self.parameters.items() if k not in values} | values

    def bind(self, values: dict[str, Any], context: Any) -> tuple[list[Any], dict[str, Any]]:
        keywords = self.with_defaults(values) | dict.fromkeys(self.contexts, context)
        return [keywords.pop(name) for name in self._positional], keywords

    def _build_schema(self, notes: dict[str, str]) -> Schema:
        fields: dict[str, Schema] = {}
        adapters, required = {}, []
        for name, parameter in self.parameters.items():
            hint = self._hint(parameter)
            if get_origin(hint) is Annotated:
                texts = (note for note in get_args(hint)[1:] if isinstance(note, str))
                notes[name] = next(texts, notes.get(name, ""))
            if isinstance(hint, type) and hint in _SIMPLE:
                fields[name], self._casts[name] = {"type": _SIMPLE[hint]}, hint
            else:
                fields[name] = {}
                if hint is not Any:
                    adapters[name] = self._adapter(name, hint)
        schema: Schema = {"type": "object", "properties": fields}
        if adapters:
            from pydantic import TypeAdapter

            # Generated together, so that two models with one name get distinct definitions.
            parts, shared = TypeAdapter.json_schemas(
                (k, "validation", a) for k, a in adapters.items()
            )
            fields |= {name: part for (name, _), part in parts.items()}
            schema = compact(schema | shared)
        for name, field in schema["properties"].items():
            default = _default(self.parameters[name])
            field.pop("default", None)
            if default is Parameter.empty:
                required.append(name)
            elif default is None:
                _drop_null(field)
            elif default != "" and isinstance(default, str | int | float | list | tuple):
                field["default"] = to_plain(default)
            if notes.get(name):
                field["description"] = notes[name]
        return schema | {"required": required}

    def _hint(self, parameter: Parameter) -> Any:
        hint = parameter.annotation
        if hint is Parameter.empty:
            hint = Any
        elif not isinstance(hint, type):
            holder = SimpleNamespace(__annotations__={"hint": hint})
            scopes = getattr(self._source, "__globals__", {}), _enclosing_names(self._source)
            try:
                hint = get_type_hints(holder, *scopes, include_extras=True)["hint"]
            except Exception as error:
                raise ConfigError(
                    f"The annotation of {parameter.name!r} in the tool {self._name} cannot be "
                    f"read: {error}. Define or import that type at the top of the module."
                ) from None
        return Annotated[hint, parameter.default] if _is_field(parameter.default) else hint

    def _adapter(self, name: str, hint: Any) -> Any:
        from pydantic import TypeAdapter

        try:
            adapter = TypeAdapter(hint)
            adapter.json_schema()
        except Exception as error:
            raise ConfigError(
                f"A model cannot supply {name!r} of the tool {self._name}: {hint!r} has no JSON "
                "form. Use a built-in type, an enum, a dataclass or a pydantic model, or bind the "
                "value with functools.partial."
            ) from error
        self._casts[name] = lambda plain: convert(adapter, plain, name)
        return adapter


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function) or function.__doc__):
        function = function.__call__
    return inspect.unwrap(function)


def _enclosing_names(function: Any) -> dict[str, Any]:
    """The local names around a nested function, which postponed annotations may refer to."""
    if "<locals>" in getattr(function, "__qualname__", ""):
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if getattr(function, "__code__", ...) in frame.f_code.co_consts:
                return dict(frame.f_locals)
    return {}


def _is_field(default: Any) -> bool:
    return type(default).__name__ == "FieldInfo"


def _default(parameter: Parameter) -> Any:
    given = parameter.default
    if not _is_field(given):
        return given
    return Parameter.empty if given.is_required() else given.get_default(call_default_factory=True)


def _drop_null(field: Schema) -> None:
    """Null means "not given" for any optional parameter, so the menu need not offer it."""
    if others := [form for form in field.pop("anyOf", ()) if form != {"type": "null"}]:
        field.update((others[0] if len(others) == 1 else {"anyOf": others}) | field)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if "\n" not in text:
        return text, {}
    from docstring_parser import ParseError, parse

    try:
        parsed = parse(text)
    except (ParseError, IndexError):
        return text, {}
    notes = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    return (parsed.description or "").strip(), notes
