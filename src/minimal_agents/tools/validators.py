"""Variants of a pydantic type's validator, which judge a new answer or rebuild an accepted one.

A type's own validators may convert a value or read live data. So an accepted answer cannot simply
be validated again.
"""

import dataclasses
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

Node = dict[str, Any]  # of pydantic's core schema

_CHILDREN = ("schema", "choices", "fields", "definitions", "steps")
_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")


class Validators:
    """The variants for one `TypeAdapter`. Each is built when it is first needed."""

    def __init__(self, adapter: Any) -> None:
        self._adapter, self._nodes = adapter, list[Node]()
        _rewrite(adapter.core_schema, self._collect)
        self.run_own_code = any(
            _is_own_validator(node) or node.get("post_init") or node.get("custom_init")
            for node in self._nodes
        )

    def _collect(self, node: Node) -> Node:
        self._nodes.append(node)
        return node

    def _variant(self, change: Callable[[Node], Any]) -> SchemaValidator:
        # By default pydantic would use each class's own validator, and ignore the change.
        return SchemaValidator(_rewrite(self._adapter.core_schema, change), _use_prebuilt=False)

    @cached_property
    def judging(self) -> Any:
        """The type's validator, except that no union drops an answer's content to make it fit."""
        if not any(node["type"] == "union" for node in self._nodes):
            return self._adapter
        by_ref = {node["ref"]: node for node in self._nodes if "ref" in node}
        return self._variant(partial(_guard_union, by_ref))

    def rebuild(self, plain: Any) -> Any:
        """Build an accepted answer. A validator that now objects to it is passed over."""
        for name in ("judging", "forgiving"):
            try:
                return getattr(self, name).validate_json(json.dumps(plain))
            except Exception:  # a validator may raise anything once its data has gone
                continue
        return self.construct(plain)

    def construct(self, fields: Any) -> Any:
        """Build a value from what `fields_of` gave, without running the type's own validators."""
        return self._constructing.validate_json(json.dumps(fields))

    def is_instance(self, value: Any) -> bool:
        """Whether the value already has this type, so that its constructors have validated it."""
        try:
            self.construct(fields_of(value))  # a field may have been assigned since
            return bool(self._bare.validate_python(value, strict=True) == value)
        except ValueError:
            return False

    @cached_property
    def forgiving(self) -> SchemaValidator:
        """The type's validator, except that its own validators can convert but not object."""
        return self._variant(_forgive)

    @cached_property
    def _bare(self) -> SchemaValidator:
        return self._variant(_strip)

    @cached_property
    def _constructing(self) -> SchemaValidator:
        return self._variant(partial(_strip, any_type=True))


def fields_of(value: Any, public: str = "") -> Any:
    """Return what a value holds as JSON data, with no alias, exclusion or serializer applied.

    A secret stays masked unless it is a part of `public`, which is JSON text that the log has.
    """
    if isinstance(value, Secret | SecretStr | SecretBytes):
        secret = to_jsonable_python(value.get_secret_value())
        return secret if json.dumps(secret).strip('"') in public else str(value)
    if isinstance(value, RootModel):
        return fields_of(value.root, public)
    if (parts := _parts(value)) is None:
        return to_jsonable_python(value, fallback=str, inf_nan_mode="strings")
    if isinstance(parts, Mapping):
        return to_jsonable_python({key: fields_of(item, public) for key, item in parts.items()})
    return [fields_of(item, public) for item in parts]


def holds_instances(value: Any, how_many: Callable[[Iterator[bool]], bool]) -> bool:
    """Whether the value is a pydantic model or a dataclass, or `any` or `all` of its parts are."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return True
    parts = _parts(value) or ()
    items = parts.values() if isinstance(parts, Mapping) else parts
    return bool(items) and how_many(holds_instances(item, how_many) for item in items)


def _parts(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (
            value.model_extra or {}
        )
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping | list | tuple | set | frozenset | deque) else None


def _rewrite(node: Any, change: Callable[[Node], Any]) -> Any:
    """Copy a core schema, and apply `change` to each node after the nodes inside it."""
    if isinstance(node, list | tuple):
        return type(node)(_rewrite(item, change) for item in node)
    if not isinstance(node, dict):
        return node
    is_node = isinstance(node.get("type"), str)  # else it has fields or choices by name
    copied = {
        key: _rewrite(item, change)
        if not is_node or key in _CHILDREN or key.endswith("_schema")
        else item
        for key, item in node.items()
    }
    return change(copied) if is_node else copied


def _is_own_validator(node: Node) -> bool:
    """Whether the node calls a validator of the user's. Pydantic builds some types with its own."""
    if not node["type"].startswith("function-"):
        return False
    function = node["function"]["function"]
    function = getattr(function, "func", function)
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    library = package.startswith("pydantic") or package in sys.stdlib_module_names
    return not (library or isinstance(function, type))


def _forgive(node: Node) -> Node:
    if not _is_own_validator(node):
        return node

    def validate(value: Any, *rest: Any) -> Any:
        try:
            return node["function"]["function"](value, *rest)
        except Exception:
            return rest[0](value) if node["type"] == "function-wrap" else value

    return node | {"function": node["function"] | {"function": validate}}


def _strip(node: Node, any_type: bool = False) -> Node:
    """Remove what judges or converts. `any_type` allows for a validator that changed a type."""
    if _is_own_validator(node):
        anything = core_schema.any_schema()
        choices = [node.get("schema", anything), *[anything] * any_type]
        return dict(core_schema.union_schema(choices, mode="left_to_right", ref=node.get("ref")))
    node = {key: item for key, item in node.items() if key not in _CONSTRAINTS}
    if node["type"] in ("model", "dataclass"):
        node.pop("custom_init", None)
        if not getattr(node["cls"], "__private_attributes__", None):  # `post_init` sets those
            node.pop("post_init", None)
    elif node["type"] == "dataclass-args":
        kept = [field | {"init": True} for field in node["fields"] if not field.get("init_only")]
        node |= {"fields": kept, "collect_init_only": False}
    for name, field in _named_fields(node):
        names = [name, field.get("serialization_alias", name), *_input_names(name, field)]
        field["validation_alias"] = [[each] for each in dict.fromkeys(names)]
    return node


def _named_fields(node: Node) -> Iterator[tuple[str, Node]]:
    fields = node.get("fields", ())
    if isinstance(fields, dict):
        yield from fields.items()
    elif node["type"] == "dataclass-args":
        yield from ((field["name"], field) for field in fields)


def _input_names(name: str, field: Node) -> list[str]:
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [alias]
    return [path[0] for path in alias] if isinstance(alias[0], list) else [alias[0]]


def _guard_union(by_ref: dict[str, Node], node: Node) -> Node:
    """Refuse an alternative that knows none of an object's keys, or fewer than another knows.

    Pydantic ignores unknown keys, so a class without required fields would fit any object.
    """
    if node["type"] != "union":
        return node
    choices = [choice[0] if isinstance(choice, tuple) else choice for choice in node["choices"]]
    shapes = [_shape(choice, by_ref) for choice in choices]

    def guarded(choice: Any, name: str, keys: set[str]) -> Any:
        def pick(value: Any) -> str | None:
            items = value.items() if isinstance(value, dict) else ()
            given = {key for key, item in items if item is not None}
            others = (given & shape[1] for shape in shapes if shape)
            drops = not given & keys or any(given & keys < known for known in others)
            return None if given and drops else name

        return core_schema.tagged_union_schema(
            {name: choice},
            pick,
            custom_error_type="unknown_keys",
            custom_error_message=f"{name} has only these keys: {', '.join(sorted(keys)) or 'none'}",
        )

    alternatives = zip(node["choices"], choices, shapes, strict=True)
    return node | {
        "choices": [(guarded(c, *shape), "") if shape else old for old, c, shape in alternatives]
    }


def _shape(node: Node, by_ref: dict[str, Node]) -> tuple[str, set[str]] | None:
    """Return the name and the keys of a class, or None for a type that drops no key."""
    name = "object"
    while inner := by_ref.get(node.get("schema_ref", "")) or node:
        name = getattr(inner.get("cls"), "__name__", name)
        extra = inner.get("extra_behavior") or inner.get("config", {}).get("extra_fields_behavior")
        if extra == "allow":
            break
        if inner["type"] in ("model-fields", "dataclass-args", "typed-dict"):
            return name, {key for field in _named_fields(inner) for key in _input_names(*field)}
        node = inner.get("schema", {})
    return None
