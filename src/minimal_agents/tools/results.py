"""Whatever a tool returns or raises becomes a response that can be logged as JSON."""

import dataclasses
import inspect
import io
import logging
import math
import operator
import re
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import AsyncIterable, Collection, Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from ..contracts.messages import Image
from ..contracts.text import as_text, repair_surrogates
from ..contracts.tools import Deferred, ToolError, ToolErrorCode, ToolResponse

_MAX_DEPTH = 64
_MAX_INT_BITS = 14_000  # Python's JSON refuses an integer of more than 4,300 digits
_MAX_ITEMS = 100_000  # of an iterator, which may never end
_MAX_CAUSES = 10
_SCALARS = frozenset({str, int, float, bool, type(None)})
_ADDRESS = re.compile(r"(?<=[\w>]) at 0x[0-9a-fA-F]{6,}(?=[ >;,])")
_LONGEST_TRACEBACK = 8000  # characters
_tracebacks = logging.getLogger("minimal_agents.tracebacks")
_tracebacks.addHandler(logging.NullHandler())  # silent, unless the program has set up logging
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


class _IteratorError(Exception):
    """Carries the error of an iterator inside a result, as its cause, out to `to_response`."""


def to_plain(value: Any) -> Any:
    """A copy made only of JSON values. What JSON cannot hold becomes text."""
    return _plain(value, (), False)


def _plain(value: Any, parents: tuple[int, ...], consume: bool) -> Any:
    """With `consume`, iterators are read. Only a result may be used up in that way."""
    if value is None or isinstance(value, bool) or (type(value) is str and value.isascii()):
        return value
    if type(value) is int and value.bit_length() < _MAX_INT_BITS:
        return value
    if isinstance(value, Enum):
        return _plain(value.value, parents, consume)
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
        if isinstance(value, (dict, Mapping)):  # the first test is the quicker one
            plain: dict[str, Any] = {}
            pairs = iter(value.items())
            for key, item in pairs:
                label = key if type(key) is str and key.isascii() else as_text(to_plain(key))
                if label in plain:
                    rest = ((k, _plain(v, parents, consume)) for k, v in [(key, item), *pairs])
                    return _labelled([*plain.items(), *rest])
                plain[label] = _plain(item, parents, consume)
            return plain
        if isinstance(value, list | tuple):
            return [_plain(item, parents, consume) for item in value]
        if consume and _is_lazy(value):
            try:
                items = read_items(value)
            except Exception as error:
                raise _IteratorError from error
            return _plain(items, parents, consume)
        if consume and (inspect.isasyncgen(value) or inspect.iscoroutine(value)):
            message = f"The tool ran, but did not await {value.__name__}(), which it returned."
            raise _IteratorError from ToolError(ToolErrorCode.EXECUTION_ERROR, message)
        if consume and _lacks_aggregate(value):
            message = f"The tool ran, but returned a {type(value).__name__} with no aggregate."
            advice = "The tool's code must call a method such as sum() on it. Tell the user."
            code = ToolErrorCode.EXECUTION_ERROR
            raise _IteratorError from ToolError(code, message, suggestion=advice)
        return _plain(_simpler(value), parents, consume)
    except _IteratorError:
        raise
    except Exception:  # the object's own methods failed, and the effect has already happened
        return f"<{type(value).__name__}>"


def _labelled(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Values by their labels. A repeated label is numbered, as in "Oslo (2)", so none is lost."""
    labelled, counts = dict[str, Any](), Counter[str]()
    for key, value in pairs:
        label = text = as_text(to_plain(key))
        while label in labelled:
            counts[text] += 1
            label = f"{text} ({counts[text] + 1})"
        labelled[label] = value
    return labelled


def _simpler(value: Any) -> Any:
    """An object one step nearer to JSON."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return f"<{len(value)} bytes of binary data>"
    if type(value).__name__ in ("NAType", "NaTType"):  # the missing values of pandas
        return None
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
    if _is_series(value):  # first, since its labels are attributes, and one may be "columns"
        if list(getattr(value.index, "names", [None])) != [None]:  # named, or of several levels
            return _table(value.to_frame("value" if value.name is None else value.name))
        return _by_label(value) if _has_labels(value.index) else _cells(value)
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # a data frame iterates its header
        if not hasattr(value, "items"):  # its rows have no labels, as in Polars
            return value.to_dict()
        return _labelled((name, _by_label(column)) for name, column in value.items())
    if hasattr(value, "tolist"):
        is_flat_pandas = hasattr(value, "isna") and not hasattr(value, "levels")
        return _cells(value) if is_flat_pandas else _from_array(value)
    if isinstance(value, Collection):
        return dict(value) if hasattr(value, "keys") else list(value)
    if isinstance(value, io.StringIO | io.BytesIO):
        return value.getvalue()
    return str(value) if isinstance(value, BaseException) else _ADDRESS.sub("", str(value))


def _lacks_aggregate(value: Any) -> bool:
    """Whether this is a pandas grouping or window, which has no values until it is aggregated."""
    return type(value).__module__.startswith("pandas") and (
        hasattr(type(value), "aggregate") and not hasattr(type(value), "to_dict")
    )


def _is_series(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("index", "to_dict", "tolist"))


def _by_label(series: Any) -> dict[str, Any]:
    return _labelled(zip(series.index, _cells(series), strict=True))


def _cells(series: Any) -> list[Any]:
    """The values of a series, an index or a pandas array, with None for each missing one."""
    # Its own `tolist` would give a float32 digits that it never had.
    odd_float = _is_odd_float(getattr(series, "dtype", None))
    cells = list(getattr(series, "array", series) if odd_float else series.tolist())
    if not hasattr(series, "isna"):
        return cells
    return [None if missing else cell for cell, missing in zip(cells, series.isna(), strict=True)]


def _is_odd_float(dtype: Any) -> bool:
    return getattr(dtype, "kind", "") == "f" and getattr(dtype, "itemsize", 8) != 8


def _has_labels(index: Any) -> bool:
    """Whether a series' index says more than the position of each value."""
    counts = type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)
    return not counts or index.name is not None


def _table(frame: Any) -> dict[str, Any]:
    """A pandas data frame row by row, with its index first.

    The names come before the rows, so a result that is cut still has them, and whole rows.
    """
    index, names, columns = frame.index, [], []
    for level, name in enumerate(index.names if _has_labels(index) else ()):
        unnamed = f"level_{level}" if index.nlevels > 1 else "index"
        names.append(unnamed if name is None else name)
        columns.append(_cells(index.get_level_values(level)))
    for label, column in frame.items():
        parts = label if frame.columns.nlevels > 1 else [label]
        names.append(", ".join(filter(None, map(_heading, frame.columns.names, parts))))
        columns.append(_cells(column))
    return {"columns": names, "row_count": len(index), "rows": list(zip(*columns, strict=True))}


def _heading(axis: Any, label: Any) -> str:
    """A column's label after the name of its axis, as in "month=2"."""
    text = as_text(to_plain(label))
    return f"{axis}={text}" if text and axis is not None else text


def _from_array(value: Any) -> Any:
    """An array or one of its elements. NumPy's own `tolist` drops units and field names."""
    dtype = getattr(value, "dtype", None)
    kind, names = getattr(dtype, "kind", ""), getattr(dtype, "names", None)
    odd_float, module = _is_odd_float(dtype), type(value).__module__
    if module.startswith("numpy.ma") and value.ndim and (kind in ("M", "m") or odd_float):
        return list(value)  # a masked element becomes None
    if module not in ("numpy", "numpy.rec") or not (kind in ("M", "m") or names or odd_float):
        return value.tolist()
    if value.ndim:
        return list(value.__array__())  # as a plain array, since a row of a matrix is a matrix
    if names:
        return {name: value[name] for name in names}
    if odd_float:  # by its own digits, or a float32 of 0.1 would be 0.10000000149011612
        digits = str(value)
        return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else digits
    return str(value) if isinstance(item := value.tolist(), int) else item


def _is_lazy(value: Any) -> bool:
    """Whether a value computes its items on demand, and has no other useful form."""
    if isinstance(value, Collection | io.StringIO | io.BytesIO):
        return False
    return isinstance(value, Iterator) or (
        isinstance(value, Iterable)
        and (type(value).__repr__, type(value).__str__) == (object.__repr__, object.__str__)
    )


def read_items(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Read an iterator, or those inside dicts, lists and tuples. Other values stay as they are."""
    kind = type(value)
    if kind in _SCALARS or id(value) in parents or len(parents) >= _MAX_DEPTH:
        return value
    if kind not in (dict, list, tuple):
        if not _is_lazy(value):
            return value
        return read_items(_within_limit(list(islice(value, _MAX_ITEMS + 1))), (*parents, id(value)))
    parents, given = (*parents, id(value)), value.values() if kind is dict else value
    items = [item if type(item) in _SCALARS else read_items(item, parents) for item in given]
    if all(map(operator.is_, items, given)):
        return value
    return dict(zip(value, items, strict=True)) if kind is dict else kind(items)


async def read_async_items(iterable: AsyncIterable[Any]) -> list[Any]:
    items = []
    async for item in iterable:
        items.append(item)
        _within_limit(items)
    return items


def _within_limit(items: list[Any]) -> list[Any]:
    if len(items) > _MAX_ITEMS:
        message = f"The tool ran, but its result is an iterator of over {_MAX_ITEMS:,} items."
        raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion="Ask it for less.")
    return items


def to_response(value: Any) -> ToolResponse:
    """A dict is the data, and its "text" the text. Any other value is `data["output"]`."""
    if type(value) is str:  # the usual case
        return ToolResponse.success(text := repair_surrogates(value), {"output": text})
    if isinstance(value, Deferred):
        return structs.replace(ToolResponse.success(""), _deferred=value)
    try:
        if isinstance(value, ToolResponse):
            data = _plain(value.data, (), True)
            return structs.replace(
                value,
                text=as_text(_plain(value.text, (), True)),
                data=data if isinstance(data, dict) else {"output": data},
                error_info=to_plain(value.error_info),
            )
        parts = value if isinstance(value, list | tuple) else [value]
        if images := tuple(part for part in parts if isinstance(part, Image)):
            texts = (
                p.marker if isinstance(p, Image) else as_text(_plain(p, (), True)) for p in parts
            )
            return structs.replace(ToolResponse.success("\n".join(texts)), images=images)
        plain = _plain(value, (), True)
    except _IteratorError as error:
        return to_failure(error.__cause__ or error)
    shown = _with_tables(value, plain) if "pandas" in sys.modules else plain
    if isinstance(value, Mapping) and isinstance(plain, dict):
        response = ToolResponse.success(as_text(shown.get("text", shown)), plain)
        return structs.replace(response, _text_only="text" not in shown and shown != plain)
    shown = _with_field_names(value, shown)
    response = ToolResponse.success(as_text(shown), {"output": plain})
    return response if shown == plain else structs.replace(response, _text_only=True)


def _with_tables(value: Any, plain: Any) -> Any:
    """Show each pandas data frame as a table. Programs read `data` by column and label."""
    if isinstance(plain, dict):
        if isinstance(value, getattr(sys.modules["pandas"], "DataFrame", ())):
            return to_plain(_table(value))
        if isinstance(value, dict) and len(value) == len(plain):
            return dict(zip(plain, map(_with_tables, value.values(), plain.values()), strict=True))
    elif isinstance(plain, list) and isinstance(value, list | tuple):
        return list(map(_with_tables, value, plain))
    return plain


def _with_field_names(value: Any, plain: Any) -> Any:
    """Name the fields of a named tuple, or a list of them. Programs read `data` by position."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, plain, strict=False))
    if isinstance(value, list) and value and hasattr(value[0], "_fields"):
        return list(map(_with_field_names, value, plain))
    return plain


def to_failure(error: BaseException) -> ToolResponse:
    """An exception as an error response, with the line that raised it kept for the log."""
    unknown = _outcome_is_unknown(error)
    error, *others = errors = _members(error)
    if isinstance(error, ToolError) and not others:
        response = error.response
    else:
        codes = (code for kind, code in _CODES.items() if all(isinstance(e, kind) for e in errors))
        code = next(codes, ToolErrorCode.EXECUTION_ERROR)
        lines = list(dict.fromkeys(map(_describe, errors)))
        if len(lines) > _MAX_CAUSES:
            lines[_MAX_CAUSES:] = [f"and {len(lines) - _MAX_CAUSES} more"]
        retryable = unknown or all(map(_looks_lost, errors))
        response = ToolResponse.error(code, "\n".join(lines), retryable=retryable)
    info = dict(response.error_info or {})
    for frame, line in traceback.walk_tb(error.__traceback__):
        info["where"] = f"{frame.f_code.co_filename}:{line}"
    if not isinstance(error, ToolError):
        info["traceback"] = report(error, "A tool raised an exception")
    response = to_response(structs.replace(response, error_info=info))
    return cut_off(response) if unknown else response


def _members(error: BaseException) -> list[BaseException]:
    """The errors inside a group, at any depth, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [member for inner in error.exceptions for member in _members(inner)]
    return [error]


def _describe(error: BaseException, with_cause: bool = True) -> str:
    """An error's class and message. Its cause is added only where the message says nothing."""
    if isinstance(error, ToolError) and not (error.response.error_info or {}).get("safe", True):
        return type(error).__name__
    message = str(to_plain(error))
    if with_cause and error.__cause__ and (not message or _ADDRESS.search(message)):
        message = "; ".join(_describe(cause, False) for cause in _members(error.__cause__))
    if isinstance(error, subprocess.CalledProcessError) and error.stderr:
        message += f"\n{to_plain(error.stderr)}"
    return f"{type(error).__name__}: {message}".removesuffix(": ")


def report(error: BaseException, message: str) -> str:
    """Give an exception to Python's logging, and return its traceback for the session's log."""
    _tracebacks.error(message, exc_info=error)
    return "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]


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
