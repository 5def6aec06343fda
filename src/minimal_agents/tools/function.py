"""Tools made from plain functions, whose annotations and docstring give the schema."""

import copy
import difflib
import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import SimpleNamespace
from typing import (
    Annotated,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    ParamSpecArgs,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from ..contracts.errors import ConfigError
from ..contracts.tools import Risk, ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from .base import (
    Tool,
    ToolParameter,
    as_example,
    call_code,
    parameters_of,
    wants_context,
    wants_whole_dict,
)
from .direct import run_directly
from .docstrings import read_docstring
from .langchain import LangChainTool, is_langchain_tool
from .results import to_plain
from .schema import OutputType, Schema, compact, convert

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# These need no pydantic, which takes longer to import than the rest of this package.
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean"}


class _Settings(TypedDict, total=False):
    risk: Risk | None
    confirm: bool | Callable[..., bool]
    zone: str
    untrusted: bool
    outbound: bool
    idempotent: bool
    polling: bool
    background: bool
    timeout: float | None
    max_output: int
    reconcile: Callable[..., Any] | None
    examples: Sequence[ToolExample | dict[str, Any]]
    output_type: Any


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool: `FunctionTool(func)` or `FunctionTool(name, description, func)`.

    The settings are those of the `tool` decorator.
    """

    output_type: Any = None  # a type or JSON Schema that the result must fit

    def __init__(
        self,
        func_or_name: Callable[P, R] | str | None = None,
        description: str | Callable[..., str] | None = None,
        func: Callable[P, R] | None = None,
        *,
        name: str | None = None,
        **settings: Unpack[_Settings],
    ) -> None:
        if isinstance(func_or_name, str):
            name = name or func_or_name
        elif func_or_name is not None:
            func = func_or_name
        if isinstance(func, FunctionTool):  # a renamed tool keeps its risk and other settings
            kept: Any = {key: getattr(func, key) for key in _Settings.__annotations__}
            settings, name = kept | settings, name or func.name
            description, func = description or func._description, func.func
        if not callable(func):
            raise ConfigError(f"A tool needs a function, and got {func!r}.")
        if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
            raise ConfigError(f"{func.__name__} yields, and a tool has one result. Return a list.")
        functools.update_wrapper(self, func, updated=())
        self.func: Callable[P, R] = func
        name = name or _name_of(func)
        self._signature = _Signature(func, name)
        super().__init__(name, description or self._signature.description)
        self._configure(dict(settings))
        self._output = None if self.output_type is None else OutputType(self.output_type)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.func(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "FunctionTool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not _takes_self(self.func):
            return self
        bound = copy.copy(self)
        for key in ("func", "reconcile", "_description", "__wrapped__"):
            if _takes_self(method := getattr(self, key)):
                setattr(bound, key, method.__get__(instance, owner))
        return bound

    def get_schema(self) -> Schema:
        return self._signature.schema

    def get_parameters(self) -> list[ToolParameter]:
        return parameters_of(self.get_schema())

    def run(self, parameters: dict[str, Any]) -> ToolResponse:
        """Validate the arguments, call the function and wait for its response."""
        return run_directly(self, parameters)

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        args, kwargs = self._signature.bind(values, context)
        result = await call_code(self, self.func, *args, **kwargs)
        if self._output is None or isinstance(result, ToolResponse):
            return result
        try:
            return self._output.dump(self._output.adopt(result))
        except ValueError as error:
            message = f"{self.name} ran, but its result does not fit its output type: {error}."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message) from None

    def _rename(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A function of one parameter also takes it as "input", or as the whole dict."""
        if len(self._signature.named) == 1 and "additionalProperties" not in self.get_schema():
            ((name, parameter),) = self._signature.named.items()
            if name not in arguments and wants_whole_dict(parameter):
                required = parameter.default is parameter.empty
                return {name: arguments} if arguments or required else {}
            if arguments.keys() == {"input"}:
                return {name: arguments["input"]}
        return arguments

    def _convert(self, plain: dict[str, Any]) -> dict[str, Any]:
        return self._signature.convert(plain)

    def _with_defaults(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._signature.with_defaults(values)

    def _lenient_schema(self, schema: Schema) -> Schema:
        return self._signature.lenient if schema is self._signature.schema else schema

    def _lists_every_name(self, schema: Schema) -> bool:
        return True

    def _configure(self, settings: dict[str, Any]) -> None:
        for key in settings.keys() - _Settings.__annotations__.keys():
            near = difflib.get_close_matches(key, _Settings.__annotations__, 1)
            valid = ", ".join(near or _Settings.__annotations__)
            raise ConfigError(f"The tool {self.name} has no setting {key!r}. Try: {valid}.")
        vars(self).update(settings)
        self.examples = tuple(map(as_example, self.examples))
        _check_settings(self)
        _warn_of_unknown_parameters(self)
        for example in self.examples:
            if unknown := example.arguments.keys() - self._signature.parameters.keys():
                if "additionalProperties" in self.get_schema():
                    continue
                raise ConfigError(
                    f"An example of the tool {self.name} has {', '.join(sorted(unknown))}, "
                    f"but the parameters are: {', '.join(self._signature.parameters)}."
                )


class _Options(_Settings, total=False):
    name: str | None
    description: str | Callable[..., str] | None


@overload
def tool(function: Callable[P, R], /, **settings: Unpack[_Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**settings: Unpack[_Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **settings: Any) -> Any:
    """Make a tool of a function, which stays callable. Write `@tool`, or `@tool(risk="read")`.

    The function's name, docstring and annotations describe the tool to the model. The settings are
    `name`, `description`, `output_type`, and these fields of `Tool`: `risk`, `confirm`, `zone`,
    `untrusted`, `outbound`, `idempotent`, `polling`, `background`, `timeout`, `max_output`,
    `reconcile` and `examples`.
    """
    if isinstance(function, str):
        raise ConfigError(f"Give a tool's name by keyword: @tool(name={function!r}).")
    if function is None:
        return functools.partial(tool, **settings)
    return FunctionTool(function, **settings)


def as_tool(source: Tool | Callable[..., Any]) -> Tool:
    """A tool as it is, or a plain function or a LangChain tool as a tool."""
    if not isinstance(source, Tool) and is_langchain_tool(source):
        return LangChainTool(source)
    if isinstance(source, type) and issubclass(source, Tool):
        raise ConfigError(f"{source.__name__} is a class. Pass an instance: {source.__name__}().")
    made = source if isinstance(source, Tool) else FunctionTool(None, func=source)
    if isinstance(made, FunctionTool) and _takes_self(made.func):
        raise ConfigError(f"{made.name} is a method. Take it from an instance, not from the class.")
    _check_settings(made)
    if not isinstance(made, FunctionTool):  # which was checked when it was made
        _warn_of_unknown_parameters(made)
    return made


def _check_settings(made: Tool) -> None:
    if not getattr(made, "name", ""):
        raise ConfigError(
            f"{type(made).__name__} has no name. Call super().__init__(name, description)."
        )
    seconds, size = made.timeout, made.max_output
    rules = {
        "risk": (made.risk in (None, *get_args(Risk)), f"one of {', '.join(get_args(Risk))}"),
        "timeout": (
            seconds is None or (isinstance(seconds, int | float) and seconds > 0),
            "a positive number of seconds, or None",
        ),
        "max_output": (isinstance(size, int) and size > 0, "a positive number of characters"),
        "reconcile": (made.reconcile is None or callable(made.reconcile), "a function"),
    }
    for key, (holds, wanted) in rules.items():
        if not holds:
            raise ConfigError(
                f"The tool {made.name} has {key}={getattr(made, key)!r}. Use {wanted}."
            )


def _warn_of_unknown_parameters(made: Tool) -> None:
    """Warn if `confirm` or `reconcile` needs an argument that no call of the tool will have."""
    for setting, function in (("confirm", made.confirm), ("reconcile", made.reconcile)):
        if not callable(function):
            continue
        schema = made.get_schema()
        if schema.get("additionalProperties"):
            continue
        try:
            wanted = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            continue
        if setting == "reconcile":  # it can be a method, and can take the context or one dict
            wanted = wanted[_takes_self(function) :]
            wanted = [p for p in wanted if not (wants_context(p) or wants_whole_dict(p))]
        names = schema.get("properties", {})
        for p in wanted:
            is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if is_required and p.name not in names:
                warnings.warn(
                    f"The {setting} function of the tool {made.name} needs {p.name!r}, but the "
                    f"tool's parameters are: {', '.join(names) or 'none'}. The function will "
                    "fail, and a person will be asked instead. Use the tool's own names.",
                    stacklevel=1,
                )


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        raise ConfigError('A lambda has no name. Give it one: tool(function, name="...").')
    return name


def _takes_self(function: Any) -> bool:
    """Whether this is a method that has no instance yet."""
    if not inspect.isfunction(function):
        return False
    return next(iter(inspect.signature(function).parameters), "") in ("self", "cls")


class _Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name, self._source = name, _innermost(function)
        try:
            every = list(inspect.signature(function).parameters.values())[_takes_self(function) :]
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
        return {k: _default(p) for k, p in self.named.items() if k not in values} | values

    def bind(self, values: dict[str, Any], context: Any) -> tuple[list[Any], dict[str, Any]]:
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
    """Null means "not given" for any optional parameter, so the schema can omit it."""
    if others := [form for form in field.pop("anyOf", ()) if form != {"type": "null"}]:
        field.update((others[0] if len(others) == 1 else {"anyOf": others}) | field)


def _is_unpacked(hint: Any) -> bool:
    return getattr(get_origin(hint), "_name", "") == "Unpack"  # `typing_extensions` has its own


def _with_types(schema: Schema, adapters: dict[str, Any], **options: Any) -> Schema:
    from pydantic import TypeAdapter

    # Generated together, so that two models with one name get distinct definitions.
    inputs: Any = [(name, "validation", adapter) for name, adapter in adapters.items()]
    parts, shared = TypeAdapter.json_schemas(inputs, **options)
    fields = schema["properties"] | {name: part for (name, _), part in parts.items()}
    return compact(schema | {"properties": fields} | shared)
