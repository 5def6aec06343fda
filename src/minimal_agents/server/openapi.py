"""Routes as data, and the OpenAPI document that is made from them."""

import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

_OPTIONS = {
    "Idempotency-Key": ("header", "string", "Input that is sent again with it starts nothing."),
    "Last-Event-ID": ("header", "integer", "The last event that the client has."),
    "after": ("query", "integer", "The same, for a client that cannot set headers."),
    "follow": ("query", "boolean", "Stay open for later runs too."),
    "since": ("query", "integer", "The `seq` of the last reply that the client has."),
    "limit": ("query", "integer", "At most this many; 200 by default."),
}


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    body: Any = None
    result: Any = dict
    options: Sequence[str] = ()
    media: str = "application/json"
    id: str = ""  # the released operationId, if it is not the handler's name


class _Cause(msgspec.Struct):
    message: str
    code: int


class Failure(msgspec.Struct):
    error: _Cause


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    kinds = [Failure, *(kind for op in operations for kind in (op.body, op.result) if kind)]
    reference = "#/components/schemas/{name}"
    made, components = msgspec.json.schema_components(kinds, ref_template=reference)

    def content(kind: Any, media: str = "application/json") -> dict[str, Any]:
        return {"content": {media: {"schema": made[kinds.index(kind)]}}}

    paths: dict[str, dict[str, Any]] = {}
    for op in operations:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", op.path)
        ]
        for name in op.options:
            place, kind, about = _OPTIONS[name]
            schema = {"type": kind}
            parameters.append({"name": name, "in": place, "description": about, "schema": schema})
        paths.setdefault(op.path, {})[op.method.lower()] = {
            "operationId": op.id or op.handler.__name__,
            "summary": op.handler.__doc__,
            "parameters": parameters,
            "responses": {
                "2XX": {"description": "Done, or accepted.", **content(op.result, op.media)},
                "default": {"description": "Refused, with the cause.", **content(Failure)},
            },
        } | ({"requestBody": content(op.body)} if op.body else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "minimal-agents", "version": version("minimal-agents")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
