"""Pydantic's view of a user's type. Import this late, since pydantic is slow to import."""

import contextlib
import dataclasses
import sys
import typing
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NotRequired, Required, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_FLOAT_DIGITS = 15  # a float keeps this many for certain


def adapter_for(hint: Any) -> TypeAdapter[Any]:
    if sys.version_info < (3, 12):
        _admit_typed_dicts(hint, set())
    return TypeAdapter(hint)


def keys_of(typed_dict: Any) -> dict[str, tuple[Any, bool]]:
    """Each key of a `TypedDict`, with its type and whether it is required."""
    keys = {}
    for key, hint in _hints(typed_dict).items():
        # With postponed annotations, `__required_keys__` does not see these two marks.
        if (mark := get_origin(hint)) in (Required, NotRequired):
            keys[key] = get_args(hint)[0], mark is Required
        else:
            keys[key] = hint, key in typed_dict.__required_keys__
    return keys


def _hints(kind: type) -> dict[str, Any]:
    own = {kind.__name__: kind}  # a class inside a function may refer to itself
    return get_type_hints(kind, vars(sys.modules[kind.__module__]), own, include_extras=True)


def _admit_typed_dicts(hint: Any, seen: set[type]) -> None:
    """Let pydantic read each `typing.TypedDict` in a type, which it refuses on Python 3.11.

    The class gets pydantic's own hook, which points to a copy made with `typing_extensions`.
    A hook works at any depth, also inside a dataclass, where the type cannot be replaced.
    """
    for argument in get_args(hint):
        _admit_typed_dicts(argument, seen)
    if not isinstance(kind := get_origin(hint) or hint, type) or kind in seen:
        return
    seen.add(kind)
    if typing.is_typeddict(kind) and not hasattr(kind, "__get_pydantic_core_schema__"):
        keys = {
            key: Required[inner] if required else NotRequired[inner]
            for key, (inner, required) in keys_of(kind).items()
        }
        make: Any = typing_extensions.TypedDict
        copy = make(kind.__name__, keys)
        copy.__doc__ = kind.__doc__
        copy.__pydantic_config__ = getattr(kind, "__pydantic_config__", None)
        hook = staticmethod(lambda _, handler: handler.generate_schema(copy))
        kind.__get_pydantic_core_schema__ = hook  # type: ignore[attr-defined]
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    if has_fields or typing_extensions.is_typeddict(kind):
        with contextlib.suppress(NameError):  # pydantic may still know the name, or will say so
            for inner in _hints(kind).values():
                _admit_typed_dicts(inner, seen)


class LenientSchema(GenerateJsonSchema):
    """Allows anything where a type's own validator reads the input before pydantic does."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        return {}

    function_wrap_schema = function_plain_schema = function_before_schema

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        union = super().tagged_union_schema(schema)  # several members may now allow one value
        return {"anyOf" if key == "oneOf" else key: value for key, value in union.items()}


def uses(adapter: TypeAdapter[Any], *kinds: str) -> bool:
    """Whether any part of a type has one of these kinds of pydantic's core schema."""
    return any(key == "type" and leaf in kinds for key, leaf in _leaves(adapter.core_schema))


def reads_raw_input(adapter: TypeAdapter[Any]) -> bool:
    return uses(adapter, "function-before", "function-wrap", "function-plain")


def is_built(adapter: TypeAdapter[Any], value: Any) -> bool:
    """Whether a value already consists of the type's own models or dataclasses."""
    if not any(dataclasses.is_dataclass(v) or hasattr(v, "model_dump") for _, v in _leaves(value)):
        return False
    try:
        adapter.dump_python(value, warnings="error")
    except ValueError:
        return False
    return True


def rounded_decimal(adapter: TypeAdapter[Any], plain: Any, value: Any) -> Decimal | None:
    """A `Decimal` in the value that was made from a float with too many digits to trust."""
    floats = (Decimal(repr(leaf)) for _, leaf in _leaves(plain) if isinstance(leaf, float))
    long = {n for n in floats if len(n.as_tuple().digits) > _FLOAT_DIGITS or abs(n) >= 10**15}
    leaves = _leaves(adapter.dump_python(value, warnings=False)) if long else ()
    return next((leaf for _, leaf in leaves if isinstance(leaf, Decimal) and leaf in long), None)


def float_or_digits(number: str) -> float | str:
    """Read a JSON number, but keep it as text if a float would round it."""
    value = float(number)
    return value if abs(value) < 1e15 and Decimal(repr(value)) == Decimal(number) else number


def _leaves(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _leaves(item)
    else:
        yield key, value
