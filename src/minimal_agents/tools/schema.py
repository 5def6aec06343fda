"""JSON Schema and output types: a compact form, lenient reading, and errors for a model."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from .results import to_plain

Schema = dict[str, Any]

_MAX_FAULTS = 20
_MAX_OPTIONS = 30
_MAX_BRANCHING = 8
_SUBSCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"}
_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL | re.IGNORECASE)
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.DOTALL)
_OPENING = re.compile(r"[\[{]")
_MAX_CANDIDATES = 200


def compact(schema: Schema) -> Schema:
    """Pydantic's schema without titles, and with every definition inline unless it is recursive."""
    definitions, recursive = schema.get("$defs", {}), list[str]()

    def visit(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [visit(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        node = {k: v for k, v in node.items() if k not in ("title", "$defs", "discriminator")}
        for key in node.keys() & _SUBSCHEMAS:
            node[key] = visit(node[key], inside)
        for key in node.keys() & {"properties", "patternProperties"}:
            node[key] = {name: visit(child, inside) for name, child in node[key].items()}
        name = node.get("$ref", "").removeprefix("#/$defs/")
        if name in inside:
            recursive.extend({name}.difference(recursive))
        elif name in definitions:
            del node["$ref"]
            node = visit(definitions[name], (*inside, name)) | node
        return node

    result: Schema = visit(schema, ())
    for name in recursive:  # grows as it is read
        result.setdefault("$defs", {})[name] = visit(definitions[name], (name,))
    return result


def brief(value: Any, limit: int = 80) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[:limit] + "..."


def fault(path: Sequence[str | int], problem: str) -> str:
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return f"{place.removeprefix('.')}: {problem}" if place else problem


def _refuse_fetch(uri: str) -> NoReturn:
    raise ValueError("references to other documents are never fetched")


class Checker:
    """Reads values by one schema, and checks them against it, or else against `lenient`."""

    def __init__(self, schema: Schema, lenient: Schema | None = None) -> None:
        import jsonschema_rs

        self.schema, self._lenient = schema, schema if lenient is None else lenient
        try:
            self._validator = jsonschema_rs.validator_for(self._lenient, retriever=_refuse_fetch)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"The JSON Schema cannot be used: {cause}") from None

    @cached_property
    def _texts(self) -> set[str]:
        """The properties that may be strings."""
        is_plain = self._forms(self.schema) == [self.schema]
        fields = self.schema.get("properties", {}) if is_plain else {}
        return {name for name, node in fields.items() if _allows(self._forms(node), "string")}

    def read(self, value: Any) -> Any:
        """Correct two common slips: JSON inside a string, and null for "not given"."""
        if isinstance(value, dict) and all(
            isinstance(item, int | float) or (isinstance(item, str) and key in self._texts)
            for key, item in value.items()
        ):
            return dict(value)  # the usual case, in which neither slip is possible
        return self._read(value, self._forms(self.schema), _forms(self._lenient, self._lenient))

    def faults(self, value: Any) -> list[str]:
        if self._validator.is_valid(value):
            return []
        errors = self._validator.iter_errors(value)
        found = list(dict.fromkeys(line for error in errors for line in self._explain(error)))
        if len(found) > _MAX_FAULTS:
            found[_MAX_FAULTS:] = [f"and {len(found) - _MAX_FAULTS} more"]
        return found

    def sample(self, node: Any, depth: int = 0) -> Any:
        """A value that shows the shape that a schema wants."""
        form = self._forms(node)[0]
        for key in ("examples", "enum"):
            if form.get(key) and isinstance(form[key], list):
                return form[key][0]
        kind = next(iter(_types(form)), "string")
        if kind == "object" and depth < 4:
            fields = form.get("properties", {})
            return {k: self.sample(fields.get(k), depth + 1) for k in form.get("required", ())}
        if kind == "array" and depth < 4:
            return [self.sample(form.get("items"), depth + 1)]
        number = form.get("minimum", form.get("maximum", 1))
        by_kind = {"integer": number, "number": number, "boolean": True, "null": None}
        return form.get("const", by_kind.get(kind, "..."))

    def _forms(self, node: Any) -> list[Schema]:
        return _forms(node, self.schema)

    def _read(self, value: Any, forms: list[Schema], lenient: list[Schema]) -> Any:
        if isinstance(value, str) and not _allows(forms, "string"):
            word = value.strip().lower().replace("none", "null")
            with contextlib.suppress(ValueError, RecursionError):
                decoded = json.loads(word if word in ("true", "false", "null") else value)
                # A type's own validator may read "12.50" in another way than 12.5, so it gets
                # the string, unless that holds the array or object that the schema asks for.
                kind = "array" if isinstance(decoded, list) else "object"
                is_asked_for = isinstance(decoded, list | dict) and _allows(forms, kind)
                if is_asked_for or not _allows(lenient, "string"):
                    value = to_plain(decoded)
        if isinstance(value, list):
            items = _item_forms(forms, self.schema), _item_forms(lenient, self._lenient)
            return [self._read(item, *items) for item in value]
        if not isinstance(value, dict):
            return value
        result = {}
        for key, item in value.items():
            inner = _field_forms(forms, key, self.schema)
            item = self._read(item, inner, _field_forms(lenient, key, self._lenient))
            owners = [form for form in forms if key in form.get("properties", ())]
            optional = owners and not any(key in form.get("required", ()) for form in owners)
            if item is not None or not optional or _allows(inner, "null"):
                result[key] = item
        return result

    def _explain(self, error: Any) -> Iterator[str]:
        path, keyword, detail = error.instance_path, error.kind.name, error.kind.as_dict()
        if keyword == "required":
            path = [*path, detail["property"]]
            yield fault(path, f"missing, expected {_wanted(self._at(path))}")
        elif keyword == "additionalProperties":
            valid = ", ".join(k for form in self._at(path) for k in form.get("properties", ()))
            for name in detail["unexpected"]:
                yield fault([*path, name[:80]], f"unknown name (valid: {valid or 'none'})")
        elif near := [b for b in detail.get("context", ()) if b and not _wrong_kind(b, path)]:
            for inner in min(near, key=len):  # the alternative that the value came closest to
                yield from self._explain(inner)
        elif keyword in ("type", "enum", "const", "anyOf", "oneOf") and any(self._at(path)):
            yield fault(path, f"expected {_wanted(self._at(path))}, got {brief(error.instance)}")
        else:
            text = error.message
            yield fault(path, text if len(text) < 200 else f"{text[:60]}...{text[-99:]}")

    def _at(self, path: Sequence[str | int]) -> list[Schema]:
        forms = self._forms(self.schema)
        for step in path:
            nodes = [
                form.get("items")
                if isinstance(step, int)
                else form.get("properties", {}).get(step, form.get("additionalProperties"))
                for form in forms
            ]
            forms = [form for node in nodes if node for form in self._forms(node)]
        return forms


def _forms(node: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The alternatives that a schema allows, with references followed. `{}` is anything."""
    if not isinstance(node, dict) or depth > _MAX_BRANCHING:
        return [{}]
    if isinstance(reference := node.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _forms(target, root, depth + 1)
    branches = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
    if branches and "type" not in node:
        return [form for branch in branches for form in _forms(branch, root, depth + 1)]
    return [node]


def _item_forms(forms: list[Schema], root: Schema) -> list[Schema]:
    arrays = [form for form in forms if _allows([form], "array")]
    return [form for array in arrays for form in _forms(array.get("items"), root)] or [{}]


def _field_forms(forms: list[Schema], key: str, root: Schema) -> list[Schema]:
    objects = [form for form in forms if _allows([form], "object")]
    nodes = [form["properties"][key] for form in objects if key in form.get("properties", ())]
    nodes = nodes or [form.get("additionalProperties") for form in objects]
    return [form for node in nodes for form in _forms(node, root)] or [{}]


def _wrong_kind(errors: list[Any], path: list[str | int]) -> bool:
    return any(e.instance_path == path and e.kind.name in ("type", "enum", "const") for e in errors)


def _options(form: Schema) -> list[Any]:
    return [form["const"]] if "const" in form else form.get("enum", [])


def _types(form: Schema) -> list[str]:
    kind = form.get("type", [])
    if not kind and (options := _options(form)):
        return ["string" if isinstance(o, str) else "null" if o is None else "" for o in options]
    return [kind] if isinstance(kind, str) else kind


def _allows(forms: list[Schema], kind: str) -> bool:
    return any(not (kinds := _types(form)) or kind in kinds for form in forms)


def _wanted(forms: list[Schema]) -> str:
    names = []
    for form in forms:
        if options := _options(form):
            more = ", ..." if len(options) > _MAX_OPTIONS else ""
            names.append(f"one of {', '.join(map(brief, options[:_MAX_OPTIONS]))}{more}")
        else:
            names += _types(form)
    return " or ".join(dict.fromkeys(names)) or "a value"


class Accepted(NamedTuple):
    """An answer that has passed validation."""

    value: Any
    kind: Any  # the type that it was validated as
    source: Any  # the JSON data that it was built from, or None if the agent's code built it
    fields: Any  # what it held when it was accepted


class OutputType:
    """Wraps anything that pydantic can validate, or a JSON Schema given as a dict."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._adapter: Any = None
        self._read_float: Callable[[str], Any] = float
        lenient = None
        if isinstance(kind, dict):
            self.schema: Schema = kind
        else:
            from . import adapters
            from .validators import Validators

            try:
                self._adapter = adapter = adapters.adapter_for(kind)
                self.schema = compact(adapter.json_schema())
                if adapters.reads_raw_input(adapter):
                    lenient = compact(adapter.json_schema(schema_generator=adapters.LenientSchema))
                if adapters.uses(adapter, "decimal"):
                    self._read_float = adapters.float_or_digits
            except Exception as error:
                raise ConfigError(
                    f"{kind!r} cannot be an output type, because it has no JSON form. "
                    "Use a pydantic model, a dataclass, a built-in type or a JSON Schema."
                ) from error
            self._validators = Validators(self._adapter)
        self._checker = Checker(self.schema, lenient)
        self.runs_own_code = self._adapter is not None and self._validators.run_own_code

    def parse(self, text: str) -> Any:
        """The value in a reply. The `ValueError` tells the model what to repair."""
        return self.read(text).value

    def read(self, text: str, again: bool = False) -> Accepted:
        """Like `parse`. With `again`, it was accepted before, and no validator can object."""
        problem, size = "The reply holds no JSON.", 0
        for candidate in islice(_candidates(text), _MAX_CANDIDATES):
            try:
                data = json.loads(candidate, strict=False, parse_float=self._read_float)
                return self._accept(data, again)
            except (ValueError, RecursionError) as error:
                # The longest piece that looks like JSON is the one that was meant as the answer.
                broken = isinstance(error, json.JSONDecodeError | RecursionError)
                if len(candidate) > size and (not broken or _OPENING.match(candidate)):
                    verdict = "is not valid" if broken else "does not fit the schema"
                    problem, size = f"The JSON {verdict}: {error}.", len(candidate)
        if self.schema.get("type") == "string":  # a model rarely quotes a bare word
            try:
                return self._accept(text.strip(), again)
            except ValueError as error:
                problem = f"The reply does not fit the schema: {error}."
        raise ValueError(f"{problem} Reply with only the corrected JSON.")

    def check(self, value: Any) -> Any:
        """The value as this type, or a `ValueError` that lists its faults."""
        return self._accept(value).value

    def _accept(self, value: Any, again: bool = False) -> Accepted:
        value = plain = self._checker.read(to_plain(value))
        if faults := self._checker.faults(plain):
            raise ValueError("; ".join(faults))
        if self._adapter is not None:
            validators = self._validators
            value = validators.rebuild(plain) if again else convert(validators.judging, plain)
        return Accepted(value, self._kind, plain, self._fields(value, plain))

    def as_answer(self, value: Any, earlier: Accepted | None, again: bool) -> Accepted | None:
        """Accept what an agent's code returned if it is validated already. Else return None."""
        if self._adapter is None:
            return None
        from .validators import holds_instances

        source = earlier.source if earlier else None
        fields = self._fields(value, source)
        if earlier and (earlier.kind, earlier.fields) == (self._kind, fields):
            return earlier
        if not holds_instances(value, any):
            return None
        if not (holds_instances(value, all) and self._validators.is_instance(value)):
            validator = self._validators.forgiving if again else self._validators.judging
            try:  # the instances inside it are taken as they are
                value = validator.validate_python(value)
            except ValueError:
                return None
        elif not self.runs_own_code and fields == self.dump(value):
            return None  # its text says it all, so checking that text changes nothing
        return Accepted(value, self._kind, source, self._fields(value, source))

    def to_log(self, answer: Accepted) -> tuple[str, dict[str, Any] | None]:
        """Return an answer's text, and whatever else `from_log` needs to build its value."""
        text = as_text(self.dump(answer.value))
        data, needed = self._data_of(text), {}
        if answer.fields != data:
            needed["fields"] = answer.fields
        if self.runs_own_code and answer.source is not None and (needed or answer.source != data):
            needed["source"] = answer.source
        return text, needed or None

    def from_log(self, text: str, needed: dict[str, Any] | None) -> Any:
        """Build the value that a run ended with. It is JSON data if the type no longer fits.

        It is built from the model's JSON, as it was at first, because validators may set more
        than fields. If that now gives other fields, it is built from the logged ones.
        """
        data, needed = self._data_of(text), needed or {}
        fields, source = needed.get("fields", data), needed.get("source", data)
        if self._adapter is None:
            return fields
        with contextlib.suppress(ValueError):
            value = self._validators.rebuild(source)
            if fields == (self._fields(value, source) if "fields" in needed else self.dump(value)):
                return value
        with contextlib.suppress(ValueError):
            return self._validators.construct(fields)
        return fields

    def _data_of(self, text: str) -> Any:
        with contextlib.suppress(ValueError):
            return text if self.schema.get("type") == "string" else json.loads(text)
        return text

    def _fields(self, value: Any, source: Any) -> Any:
        if self._adapter is None:
            return value
        from .validators import fields_of

        with contextlib.suppress(ValueError, RecursionError):
            return to_plain(fields_of(value, "" if source is None else json.dumps(source)))
        return to_plain(value)

    def adopt(self, value: Any) -> Any:
        """Like `check`, for a value from code. One of this type is not built a second time."""
        if self._adapter is not None:
            from .adapters import is_built

            if is_built(self._adapter, value):
                if faults := self._checker.faults(self._checker.read(to_plain(value))):
                    raise ValueError("; ".join(faults))
                return value
        return self.check(value)

    def dump(self, value: Any) -> Any:
        """A checked value as plain JSON. It may lack something, so never validate it again."""
        if self._adapter is not None:
            value = self._adapter.dump_python(value, mode="json", by_alias=True, warnings=False)
        return to_plain(value)


def convert(adapter: Any, plain: Any, *path: str) -> Any:
    """Build a typed value from plain JSON. Pydantic's complaints become one `ValueError`."""
    from pydantic import ValidationError

    try:
        return adapter.validate_json(json.dumps(plain))
    except ValidationError as error:
        places = (([s for s in e["loc"] if s != ""], e["msg"]) for e in error.errors()[:20])
        faults = (fault([*path, *place], problem) for place, problem in places)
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
