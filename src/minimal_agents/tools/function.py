"""Tools made from plain functions: the `tool` decorator, its settings and their checks."""

import copy
import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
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
from .langchain import LangChainTool, is_langchain_tool
from .schema import OutputType, Schema
from .signature import Signature, takes_self

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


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
        self._signature = Signature(func, name)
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
        if instance is None or not takes_self(self.func):
            return self
        bound = copy.copy(self)
        for key in ("func", "reconcile", "_description", "__wrapped__"):
            if takes_self(method := getattr(self, key)):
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
    if isinstance(made, FunctionTool) and takes_self(made.func):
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
            wanted = wanted[takes_self(function) :]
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
