"""The class behind every tool."""

import contextlib
import inspect
import logging
import re
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, get_args, get_origin

from msgspec import Struct

from ..contracts.errors import ConfigError
from ..contracts.tools import (
    Risk,
    ToolContext,
    ToolError,
    ToolErrorCode,
    ToolExample,
    ToolResponse,
    ToolSpec,
)
from ..threads import call_either, call_for
from .results import read_async_items, read_items, to_failure, to_plain, to_response
from .schema import Checker, Schema, brief

# Context managers that every tool call runs in. Tracing adds one.
AROUND_CALLS: list[Callable[[ToolContext], contextlib.AbstractContextManager[object]]] = []

_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_OPEN_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
}
_DICT_NAMES = {"parameters", "params", "arguments", "args", "payload", "data", "p"}
_CONTEXT = re.compile(r"\bToolContext\b")


class ToolParameter(Struct):
    """One parameter of a `Tool` subclass."""

    name: str  # the argument's name
    type: str = "string"  # a JSON type such as "string" or "integer", or "any"
    description: str = ""  # what the model is told about it
    required: bool = True  # whether the model must give it
    default: Any = None  # the value that is used when it is not given

    def to_schema(self) -> Schema:
        """Return this parameter as a JSON Schema."""
        kind = _TYPE_NAMES.get(self.type.lower(), self.type.lower())
        schema: Schema = {} if kind == "any" else {"type": kind}
        if kind == "array":
            schema["items"] = {}  # some servers refuse an array without it
        if self.description:
            schema["description"] = self.description
        if self.default is not None:
            schema["default"] = to_plain(self.default)
        return schema


class Tool:
    """Subclass this with `get_parameters` and `run`, or make one from a function with `@tool`."""

    # What the tool does. With None it runs without an approval, one call at a time, and is unsafe
    # to repeat.
    risk: Risk | None = None
    # Whether a call needs an approval in every mode. It may be a function of some of the arguments.
    confirm: bool | Callable[..., bool] = False
    also_called: tuple[str, ...] = ()  # other names by which rules can refer to it
    zone: str = ""  # a group that rules can name, such as "files"
    untrusted: bool = False  # whether its results are outside content
    outbound: bool = False  # whether it can send data out. With the risk "network" it always can
    idempotent: bool = False  # whether it is safe to run again after a crash
    polling: bool = False  # whether the model may repeat a call that keeps giving the same result
    background: bool = False  # whether the conversation goes on while a call runs
    lasting: bool = False  # whether it is always offered, and its results are never summarised
    timeout: float | None = 120.0  # the most seconds that a call may take
    max_output: int = 12_000  # the most characters of a result that the model sees
    examples: Sequence[ToolExample] = ()  # sample calls, which help small models
    # A function that finds out whether an interrupted call had its effect. It gets the arguments
    # that it names, and returns the result, or None or False if there was no effect.
    reconcile: Callable[..., Any] | None = None
    usage_notes: str = ""  # text for the system prompt, added once for all tools that share it

    _description: str | Callable[[], str] = ""
    _spec: ToolSpec | None = None
    _spec_source: tuple[Any, ...] = ()
    _checker: tuple[Schema, Checker] | None = None

    def __init__(self, name: str, description: str | Callable[[], str] = "") -> None:
        self.name = name
        self._description = description

    @property
    def description(self) -> str:
        """The text that tells the model what the tool does. It is read again every turn."""
        return self._description() if callable(self._description) else self._description

    @description.setter
    def description(self, description: str) -> None:
        self._description = description

    def get_parameters(self) -> list[ToolParameter]:
        """Return the tool's parameters. Override this, or `get_schema` for nested ones."""
        return []

    def get_schema(self) -> Schema:
        """Return the parameters as a JSON Schema. Override it where a flat list is not enough."""
        parameters = self.get_parameters()
        return {
            "type": "object",
            "properties": {p.name: p.to_schema() for p in parameters},
            "required": [p.name for p in parameters if p.required],
        }

    def run(self, parameters: dict[str, Any]) -> Any:
        """Do the work, and return a `ToolResponse` or any value. It may be async."""
        raise NotImplementedError(f"{type(self).__name__} must define run(self, parameters).")

    def to_spec(self) -> ToolSpec:
        """Return the definition that the model sees. It is the same object until it changes."""
        source = (self.name, self._describe(), self.get_schema(), tuple(self.examples))
        if self._spec is None or source != self._spec_source:
            name, description, schema, given = self._spec_source = source
            examples = tuple(as_example(example) for example in given)
            schema = _with_examples(schema, examples)
            self._spec = ToolSpec(name, description, schema, examples, self.risk == "read")
        return self._spec

    def to_openai_schema(self) -> dict[str, Any]:
        """Return the definition in the format of OpenAI's `tools` list."""
        entry: dict[str, Any] = to_plain(self.to_spec().to_dict())  # a copy that is safe to edit
        return entry

    def read_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as JSON data, with common mistakes corrected but not validated."""
        read: dict[str, Any] = self._get_checker().read(self._rename(to_plain(arguments)))
        return read

    def meaning_of(self, arguments: dict[str, Any]) -> Any:
        """Validate the arguments, and return them as JSON with defaults. Rules match this form."""
        return to_plain(self._with_defaults(self._prepare(arguments)))

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        """Return what a person sees before approving, such as a diff. It must have no effect.

        A `ToolError` goes to the model instead, so nobody is asked about a call that cannot work.
        """
        return ""

    async def execute_call(self, arguments: dict[str, Any], context: ToolContext) -> ToolResponse:
        """Validate the arguments and run the tool. A failure becomes an error response."""
        try:
            with contextlib.ExitStack() as stack:
                for around in AROUND_CALLS:
                    stack.enter_context(around(context))
                return to_response(await self.run_in_context(self._prepare(arguments), context))
        except (Exception, SystemExit) as error:
            return to_failure(error)

    async def reconcile_call(
        self, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResponse | None:
        """Return the result of an interrupted call if its effect happened, or else None."""
        if self.reconcile is None:
            raise ConfigError(f"The tool {self.name} has no reconcile function.")
        values = self._with_defaults(self._prepare(arguments))
        accepted: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.reconcile).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                accepted = values | accepted
            elif name in values:
                accepted[name] = values[name]
            elif wants_context(parameter):
                accepted[name] = context
            elif wants_whole_dict(parameter):
                accepted[name] = values
        found = await call_either(self.reconcile, **accepted)
        return None if found is None or found is False else to_response(found)

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        """Run with validated arguments. Override this instead of `run` to get the context."""
        return await call_code(self, self.run, self._with_defaults(values))

    def _rename(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    def _convert(self, plain: dict[str, Any]) -> dict[str, Any]:
        # JSON Schema counts 2.0 as an integer, and `range` does not.
        fields = self._get_checker().schema.get("properties", {})
        whole = {k for k, v in fields.items() if isinstance(v, dict) and v.get("type") == "integer"}
        return {k: int(v) if k in whole else v for k, v in plain.items()}

    def _with_defaults(self, values: dict[str, Any]) -> dict[str, Any]:
        return {p.name: p.default for p in self.get_parameters() if p.default is not None} | values

    def _prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checker = self._get_checker()
        except ConfigError as error:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, f"{self.name}: {error}") from None
        plain = self.read_arguments(arguments) if isinstance(arguments, dict) else arguments
        if not (faults := checker.faults(plain)):
            try:
                return self._convert(plain)
            except Exception as error:  # a user's validator may raise anything
                faults = [str(error)]
        examples = self.examples
        example = as_example(examples[0]).arguments if examples else checker.sample(checker.schema)
        raise ToolError(
            ToolErrorCode.INVALID_PARAM,
            f"Invalid arguments for {self.name}. {'; '.join(faults)}.",
            suggestion=f"Call again with arguments shaped like {brief(example, 400)}",
        )

    def _get_checker(self) -> Checker:
        schema = self.get_schema()
        if self._checker is None or self._checker[0] != schema:
            # A misspelt name must not be dropped in silence. Only the checker has this rule.
            closed = self._lists_every_name(schema) and not schema.keys() & _OPEN_KEYWORDS
            rule = {"additionalProperties": False} if closed else {}
            self._checker = schema, Checker(schema | rule, self._lenient_schema(schema) | rule)
        return self._checker[1]

    def _lenient_schema(self, schema: Schema) -> Schema:
        """What arguments must fit. It is wider than `schema` where validators read raw input."""
        return schema

    def _lists_every_name(self, schema: Schema) -> bool:
        return bool(schema.get("properties"))

    def _describe(self) -> str:
        try:
            return str(self.description or "")
        except Exception:
            logging.getLogger(__name__).info("%s has no description now", self.name, exc_info=True)
            if self._spec is not None:
                return self._spec.description
            return self._description if isinstance(self._description, str) else ""


async def call_code(tool: Tool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a tool's own code. An iterator that it returns is read as part of the call."""
    if inspect.iscoroutinefunction(function):
        result = read_items(await function(*args, **kwargs))
    else:  # in the function's own thread, since reading may block, or use a database cursor
        result = await call_for(tool, lambda: read_items(function(*args, **kwargs)))
    return await read_async_items(result) if isinstance(result, AsyncIterable) else result


def as_example(example: ToolExample | dict[str, Any]) -> ToolExample:
    return example if isinstance(example, ToolExample) else ToolExample(to_plain(example))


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


def parameters_of(schema: Schema, defaults: bool = True) -> list[ToolParameter]:
    """List the top-level properties of a JSON Schema as parameters."""
    return [
        ToolParameter(
            name,
            field.get("type", "any"),
            field.get("description", ""),
            name in schema.get("required", ()),
            field.get("default") if defaults else None,
        )
        for name, field in schema["properties"].items()
        if isinstance(field, dict)
    ]


def _with_examples(schema: Schema, examples: Sequence[ToolExample]) -> Schema:
    if not examples:
        return schema
    fields = dict(schema.get("properties", {}))
    for name, field in fields.items():
        values = {
            repr(e.arguments[name]): e.arguments[name] for e in examples if name in e.arguments
        }
        if values and isinstance(field, dict):
            fields[name] = field | {"examples": to_plain(list(values.values()))}
    return schema | {"properties": fields}
