"""Reads a function's annotations and docstring as a tool's description and JSON Schema."""

import functools
import inspect
import traceback
from collections.abc import Callable
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, ParamSpecArgs, get_args, get_origin, get_type_hints

from ..contracts.errors import ConfigError
from .base import wants_context
from .docstrings import read_docstring
from .results import to_plain
from .schema import Schema, compact, convert

# These need no pydantic, which takes longer to import than the rest of this package.
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean"}


def takes_self(function: Any) -> bool:
    """Whether this is a method that has no instance yet."""
    if not inspect.isfunction(function):
        return False
    return next(iter(inspect.signature(function).parameters), "") in ("self", "cls")


class Signature:
    """The parameters that a model may give to a function, and the way to pass them on.

    `schema` is shown to the model. `lenient` checks its arguments, and accepts more where a type
    has a validator that reads raw input. Neither has `self`, the `ToolContext`, or what
    `functools.partial` has bound.
    """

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
        self.named = {p.name: p for p in named if p.name not in (*self.contexts, *bound)}
        self.parameters = dict(self.named)  # with `*args`, and the keys of `**kwargs`
        self._omissible: set[str] = set()  # optional, yet with no default to pass
        self._casts: dict[str, Callable[[Any], Any]] = {}
        self._rest, is_open = "", False
        for parameter in every:
            if parameter.kind is parameter.VAR_KEYWORD:
                is_open = not self._add_keys(parameter)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                self._add_rest(parameter, every)
        hidden = (*self.contexts, *bound)
        text = inspect.getdoc(self._source) or ""
        self.description, descriptions = read_docstring(text, {*self.parameters, *hidden})
        self.schema, self.lenient = self._build_schemas(descriptions)
        if is_open:
            self.schema["additionalProperties"] = self.lenient["additionalProperties"] = True

    def _add_rest(self, rest: Parameter, every: list[Parameter]) -> None:
        """Offer `*args` as a list, unless it only passes arguments on, beside `**kwargs`."""
        hint = self._variadic_hint(rest)
        if hint is Any and every[-1].kind is rest.VAR_KEYWORD:
            return
        hint = get_args(hint)[0] if _is_unpacked(hint) else list[hint]  # type: ignore[valid-type]
        try:
            self._adapter(rest.name, hint)
        except ConfigError:
            return  # a model cannot supply it, and the function does not need it
        self.parameters[rest.name] = Parameter(rest.name, rest.KEYWORD_ONLY, annotation=hint)
        self._omissible.add(rest.name)
        self._rest, self._positional = rest.name, [p.name for p in every[: every.index(rest)]]

    def _add_keys(self, keywords: Parameter) -> bool:
        """Offer the keys of `**kwargs: Unpack[SomeTypedDict]`, and return whether it was one."""
        if not _is_unpacked(hint := self._variadic_hint(keywords)):
            return False
        from .adapters import keys_of

        try:
            keys = keys_of(get_args(hint)[0])
        except (NameError, AttributeError) as error:
            raise self._unreadable(keywords, error) from None
        for key, (kind, required) in keys.items():
            if key not in self._bound:  # a key may be no name for a parameter, such as "from"
                self.parameters[key] = Parameter("key", keywords.KEYWORD_ONLY, annotation=kind)
                self._omissible |= set() if required else {key}
        return True

    def _variadic_hint(self, parameter: Parameter) -> Any:
        """The type of `*args` or `**kwargs`, or `Any` if it cannot be read or names no type."""
        try:
            hint = self._hint(parameter)
        except ConfigError:
            return Any
        return Any if isinstance(hint, ParamSpecArgs) or hint is object else hint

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
        """Add the default of each named parameter that has no value."""
        return {k: _default(p) for k, p in self.named.items() if k not in values} | values

    def bind(self, values: dict[str, Any], context: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments of a call, with defaults and the context."""
        keywords = self.with_defaults(values) | dict.fromkeys(self.contexts, context)
        rest = keywords.pop(self._rest, ()) if self._rest else ()
        return [*(keywords.pop(name) for name in self._positional), *rest], keywords

    def _build_schemas(self, descriptions: dict[str, str]) -> tuple[Schema, Schema]:
        """The schema that the model sees, and the one that its arguments must fit."""
        fields: dict[str, Schema] = {}
        adapters, required = {}, list[str]()
        for name, parameter in self.parameters.items():
            hint = self._hint(parameter)
            if get_origin(hint) is Annotated:
                texts = (extra for extra in get_args(hint)[1:] if isinstance(extra, str))
                descriptions[name] = next(texts, descriptions.get(name, ""))
            if isinstance(hint, type) and hint in _SIMPLE:
                fields[name], self._casts[name] = {"type": _SIMPLE[hint]}, hint
            else:
                fields[name] = {}
                if hint is not Any:
                    adapters[name] = self._adapter(name, hint)
        schema: Schema = {"type": "object", "properties": fields}
        lenient = None
        if adapters:
            from .adapters import LenientSchema, reads_raw_input

            if any(map(reads_raw_input, adapters.values())):
                lenient = _with_types(schema, adapters, schema_generator=LenientSchema)
            schema = _with_types(schema, adapters)
        for name, field in schema["properties"].items():
            default = _default(self.parameters[name])
            field.pop("default", None)
            if default is Parameter.empty:
                required += [] if name in self._omissible else [name]
            elif default is None:
                _drop_null(field)
            elif default != "" and isinstance(default, str | int | float | list | tuple):
                field["default"] = to_plain(default)
            if descriptions.get(name):
                field["description"] = descriptions[name]
        return schema | {"required": required}, (lenient or schema) | {"required": required}

    def _hint(self, parameter: Parameter) -> Any:
        """Return a parameter's type. A postponed annotation is evaluated where it was written."""
        hint = parameter.annotation
        if hint is Parameter.empty:
            hint = Any
        elif not isinstance(hint, type):
            holder = SimpleNamespace(__annotations__={"hint": hint})
            scopes = getattr(self._source, "__globals__", {}), _enclosing_names(self._source)
            try:
                hint = get_type_hints(holder, *scopes, include_extras=True)["hint"]
            except Exception as error:
                raise self._unreadable(parameter, error) from None
        return Annotated[hint, parameter.default] if _is_field(parameter.default) else hint

    def _unreadable(self, parameter: Parameter, error: Exception) -> ConfigError:
        return ConfigError(
            f"The annotation of {parameter.name!r} in the tool {self._name} cannot be "
            f"read: {error}. Define or import that type at the top of the module."
        )

    def _adapter(self, name: str, hint: Any) -> Any:
        """Return the pydantic adapter of a type, and keep its conversion for `convert`."""
        from .adapters import adapter_for, rounded_decimal, uses

        try:
            adapter = adapter_for(hint)
            adapter.json_schema()
        except Exception as error:
            raise ConfigError(
                f"A model cannot supply {name!r} of the tool {self._name}: {hint!r} has no JSON "
                "form. Use a built-in type, an enum, a dataclass or a pydantic model, or bind the "
                "value with functools.partial."
            ) from error
        has_decimals = uses(adapter, "decimal")

        def cast(plain: Any) -> Any:
            value = convert(adapter, plain, name)
            if has_decimals and (number := rounded_decimal(adapter, plain, value)):
                raise ValueError(f"{name}: {number} may have been rounded. Give it as a string")
            return value

        self._casts[name] = cast
        return adapter


def _innermost(function: Any) -> Any:
    """Return the function behind partials, decorators or a callable object, for its docstring."""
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
    """Whether a default is a pydantic `Field(...)`. The test by name avoids importing pydantic."""
    return type(default).__name__ == "FieldInfo"


def _default(parameter: Parameter) -> Any:
    """Return a parameter's default, also from a `Field(...)`, or else `Parameter.empty`."""
    given = parameter.default
    if not _is_field(given):
        return given
    return Parameter.empty if given.is_required() else given.get_default(call_default_factory=True)


def _drop_null(field: Schema) -> None:
    """Null means "not given" for any optional parameter, so the schema can omit it."""
    if others := [form for form in field.pop("anyOf", ()) if form != {"type": "null"}]:
        field.update((others[0] if len(others) == 1 else {"anyOf": others}) | field)


def _is_unpacked(hint: Any) -> bool:
    return getattr(get_origin(hint), "_name", "") == "Unpack"  # `typing_extensions` has its own


def _with_types(schema: Schema, adapters: dict[str, Any], **options: Any) -> Schema:
    """Return the schema with the schema of each adapter's type as that parameter's property."""
    from pydantic import TypeAdapter

    # Generated together, so that two models with one name get distinct definitions.
    inputs: Any = [(name, "validation", adapter) for name, adapter in adapters.items()]
    parts, shared = TypeAdapter.json_schemas(inputs, **options)
    fields = schema["properties"] | {name: part for (name, _), part in parts.items()}
    return compact(schema | {"properties": fields} | shared)
