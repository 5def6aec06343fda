"""A declared type for a model's answer or a tool's result."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..contracts.errors import ConfigError
from .results import to_plain
from .schema import Checker, Schema, compact, fault

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL | re.IGNORECASE)
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.DOTALL)
_OPENING = re.compile(r"[\[{]")
_MAX_CANDIDATES = 200


class OutputType:
    """Wraps anything that pydantic can validate, or a JSON Schema given as a dict."""

    def __init__(self, kind: Any) -> None:
        self._adapter: Any = None
        if isinstance(kind, dict):
            self.schema: Schema = kind
        else:
            from pydantic import TypeAdapter

            try:
                self._adapter = TypeAdapter(kind)
                self.schema = compact(self._adapter.json_schema())
            except Exception as error:
                raise ConfigError(
                    f"{kind!r} cannot be an output type, because it has no JSON form. "
                    "Use a pydantic model, a dataclass, a built-in type or a JSON Schema."
                ) from error
        self._checker = Checker(self.schema)

    def parse(self, text: str) -> Any:
        """The value in a reply. The `ValueError` tells the model what to repair."""
        problem, size = "The reply holds no JSON.", 0
        for candidate in islice(_candidates(text), _MAX_CANDIDATES):
            try:
                return self.check(json.loads(candidate, strict=False))
            except (ValueError, RecursionError) as error:
                # The longest piece that looks like JSON is the one that was meant as the answer.
                broken = isinstance(error, json.JSONDecodeError | RecursionError)
                if len(candidate) > size and (not broken or _OPENING.match(candidate)):
                    verdict = "is not valid" if broken else "does not fit the schema"
                    problem, size = f"The JSON {verdict}: {error}.", len(candidate)
        if self.schema.get("type") == "string":  # a model rarely quotes a bare word
            try:
                return self.check(text.strip())
            except ValueError as error:
                problem = f"The reply does not fit the schema: {error}."
        raise ValueError(f"{problem} Reply with only the corrected JSON.")

    def check(self, value: Any) -> Any:
        """The value as this type, or a `ValueError` that lists its faults."""
        plain = self._checker.read(to_plain(value))
        if faults := self._checker.faults(plain):
            raise ValueError("; ".join(faults))
        return plain if self._adapter is None else convert(self._adapter, plain)

    def dump(self, value: Any) -> Any:
        """A checked value as plain JSON, which `check` turns back into the value."""
        if self._adapter is not None:
            value = self._adapter.dump_python(value, mode="json", by_alias=True, warnings=False)
        return to_plain(value)


def convert(adapter: Any, plain: Any, *path: str) -> Any:
    """Build a typed value from plain JSON. Pydantic's complaints become one `ValueError`."""
    from pydantic import ValidationError

    try:
        return adapter.validate_json(json.dumps(plain))
    except ValidationError as error:
        faults = (fault([*path, *item["loc"]], item["msg"]) for item in error.errors()[:20])
        raise ValueError("; ".join(faults)) from None


def _candidates(text: str) -> Iterator[str]:
    """The whole text, each fenced block, then each outermost bracketed span, the last first."""
    yield text.strip().removeprefix("\ufeff")
    yield from (block.strip() for block in reversed(_FENCED.findall(text)))
    spans, end = [], 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _BRACKETS.finditer(text, opening.start()):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth == 0:
                end = token.end()
                break
        # An unclosed span runs to the end, so a piece of a cut-off value never passes for a whole.
        spans.append(text[opening.start() : end])
    yield from reversed(spans)
