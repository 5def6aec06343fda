"""Judge a request body by an official SDK's parameter types. An unknown field is a fault."""

import collections.abc
import functools
import types
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_hints = functools.cache(functools.partial(get_type_hints, include_extras=True))


def faults(value, kind, path="body"):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return faults(value, arguments[0], path)
    if origin in (Union, types.UnionType):
        found = (faults(value, choice, path) for choice in arguments)
        return min(found, key=lambda f: (len(f) > 0, -max(map(len, f), default=0)))
    if is_typeddict(kind) and isinstance(value, dict):
        hints = _hints(kind)
        needed = [name for name, hint in hints.items() if get_origin(hint) is Required]
        found = [f"{path}.{name} is missing" for name in needed if name not in value]
        for name, item in value.items():
            where = f"{path}.{name}"
            found += faults(item, hints[name], where) if name in hints else [f"{where} is unknown"]
        return found
    if origin is dict:
        fits = isinstance(value, dict)
    elif origin is Literal:
        fits = value in arguments
    elif (
        origin in (list, collections.abc.Iterable, collections.abc.Sequence) and type(value) is list
    ):
        return [
            f for n, item in enumerate(value) for f in faults(item, arguments[0], f"{path}[{n}]")
        ]
    elif origin is not None and origin.__name__ == "SequenceNotStr":
        return faults(value, list[arguments[0]], path)
    else:
        fits = kind in (Any, object) or type(value) is kind or (kind, type(value)) == (float, int)
    return [] if fits else [f"{path} is wrong"]


def anthropic_faults(body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    return faults(body, MessageCreateParamsStreaming)


def responses_faults(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    return faults(body, ResponseCreateParamsStreaming)
