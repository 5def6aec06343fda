"""Whatever a tool returns or raises becomes a response that can be logged as JSON."""

import dataclasses
import math
import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any

from msgspec import Struct, structs

from ..contracts.messages import Image
from ..contracts.text import as_text, repair_surrogates
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse

_MAX_DEPTH = 64
_MAX_INT_BITS = 14_000  # Python's JSON refuses an integer of more than 4,300 digits
_CODES = {
    FileNotFoundError: ToolErrorCode.NOT_FOUND,
    PermissionError: ToolErrorCode.PERMISSION_DENIED,
    TimeoutError: ToolErrorCode.TIMEOUT,
}

# Exceptions are matched by class name, since every client library has classes of its own.
_LOST = re.compile(
    r"Timeout|Connection(Error|Closed|Lost|Reset)|Disconnect|(Read|Write|Protocol|Payload)Error"
    r"|IncompleteRead|ChunkedEncoding|DecodingError|BadStatusLine|BadHttpMessage|SSLError"
    r"|EOFError|EndOfStream|BrokenResource"
)
_NOT_SENT = re.compile(
    r"Refused|gaierror|Connect(or)?Error|(Connect|Connection|Pool)Timeout|NewConnectionError"
    r"|CertVerification|LocalProtocolError"
)
# Python's own clients raise the same errors in every phase, so only the traceback tells.
_CONNECTING = {
    ("socket", "create_connection"),
    ("ssl", "do_handshake"),
    ("http.client", "connect"),
}
_DATABASE_LOST = re.compile(r"(?i)server closed the conn|consuming input failed|lost connection")
_GATEWAY_GAVE_UP = (502, 504)


def to_plain(value: Any) -> Any:
    """A copy made only of JSON values. What JSON cannot hold becomes text."""
    return _plain(value, ())


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool) or (type(value) is str and value.isascii()):
        return value
    if isinstance(value, Enum):
        return _plain(value.value, parents)
    if isinstance(value, str):
        return repair_surrogates(str.__str__(value))  # a subclass becomes a plain string
    if isinstance(value, int):
        return int(value) if value.bit_length() < _MAX_INT_BITS else str(Decimal(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else as_text(value)
    if id(value) in parents:
        return "<circular reference>"
    if len(parents) >= _MAX_DEPTH:
        return "<nested too deeply>"
    parents = (*parents, id(value))
    try:
        if isinstance(value, Mapping):
            return {as_text(_plain(k, parents)): _plain(v, parents) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [_plain(item, parents) for item in value]
        return _plain(_simpler(value), parents)
    except Exception:  # the object's own methods failed, and the effect has already happened
        return f"<{type(value).__name__}>"


def _simpler(value: Any) -> Any:
    """An object one step nearer to JSON."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return f"<{len(value)} bytes of binary data>"
    if isinstance(value, date | time):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        try:
            return value.model_dump(mode="json", by_alias=True)
        except ValueError:
            return dict(value)
    if isinstance(value, Struct):
        return structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):  # sorted, so that the same result reads the same
        return sorted(value, key=lambda item: (0, item) if type(item) is int else (1, str(item)))
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # a data frame iterates its header
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Collection):
        return dict(value) if hasattr(value, "keys") else list(value)
    return str(value)


def to_response(value: Any) -> ToolResponse:
    """A dict is the data, and its "text" the text. Any other value is `data["output"]`."""
    if isinstance(value, ToolResponse):
        data = to_plain(value.data)
        return structs.replace(
            value,
            text=as_text(to_plain(value.text)),
            data=data if isinstance(data, dict) else {"output": data},
            error_info=to_plain(value.error_info),
        )
    parts = value if isinstance(value, list | tuple) else [value]
    if images := tuple(part for part in parts if isinstance(part, Image)):
        texts = (p.marker if isinstance(p, Image) else as_text(to_plain(p)) for p in parts)
        return structs.replace(ToolResponse.success("\n".join(texts)), images=images)
    plain = to_plain(value)
    if isinstance(value, Mapping) and isinstance(plain, dict):
        return ToolResponse.success(as_text(plain.get("text", plain)), plain)
    return ToolResponse.success(as_text(plain), {"output": plain})


def to_failure(error: BaseException) -> ToolResponse:
    """An exception as an error response, with the line that raised it kept for the log."""
    unknown = _outcome_is_unknown(error)
    if isinstance(error, ToolError):
        response = error.response
    else:
        codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
        code = next(codes, ToolErrorCode.EXECUTION_ERROR)
        message = f"{type(error).__name__}: {to_plain(error)}".removesuffix(": ")
        response = ToolResponse.error(code, message, retryable=unknown or _looks_lost(error))
    info = dict(response.error_info or {})
    for frame, line in traceback.walk_tb(error.__traceback__):
        info["where"] = f"{frame.f_code.co_filename}:{line}"
    response = to_response(structs.replace(response, error_info=info))
    return cut_off(response) if unknown else response


def cut_off(failure: ToolResponse) -> ToolResponse:
    """Mark a failure whose effect may have happened, so that an equal unsafe call asks first."""
    return structs.replace(failure, error_info={**(failure.error_info or {}), "cut_off": True})


def _outcome_is_unknown(error: BaseException) -> bool:
    """Whether any error in the chain of causes says that a request went out and got no reply.

    A failure to connect accounts for the errors that wrap it, and for the system error that it
    wraps. It does not account for an earlier attempt, during whose handling it was raised.
    """
    waiting, seen = [(error, False)], set[tuple[int, bool]]()
    while waiting:
        error, connecting = waiting.pop()
        if (id(error), connecting) in seen:
            continue
        seen.add((id(error), connecting))
        system = isinstance(error, OSError) and type(error).__module__ in ("builtins", "ssl")
        accounted = (connecting and system) or any(map(_sent_nothing, _with_wrapped(error)))
        if _looks_lost(error) and not accounted:
            return True
        connecting = not system and (connecting or _sent_nothing(error))
        causes = [*_wrapped(error), error.__context__]
        waiting += [(cause, connecting) for cause in causes if cause is not None]
    return False


def _wrapped(error: BaseException) -> list[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    held = (error.__cause__, vars(error).get("reason"), *error.args, *members)
    return [inner for inner in held if isinstance(inner, BaseException)]


def _with_wrapped(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set[int]()
    while waiting:
        if id(error := waiting.pop()) not in seen:
            seen.add(id(error))
            waiting += _wrapped(error)
            yield error


def _looks_lost(error: BaseException) -> bool:
    names, fields = _class_names(error), vars(error)
    response_status = getattr(fields.get("response"), "status_code", None)
    statuses = (fields.get("code"), fields.get("status"), response_status)
    return bool(
        _LOST.search(names)
        or any(isinstance(status, int) and status in _GATEWAY_GAVE_UP for status in statuses)
        or ("OperationalError" in names and _DATABASE_LOST.search(as_text(to_plain(error))))
    )


def _sent_nothing(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
    return bool(_NOT_SENT.search(_class_names(error))) or not _CONNECTING.isdisjoint(places)


def _class_names(error: BaseException) -> str:
    return " ".join(kind.__name__ for kind in type(error).__mro__)
