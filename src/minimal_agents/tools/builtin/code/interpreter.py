"""Runs a script in Monty, a sandboxed interpreter that pauses at each call of a tool."""

import ast
import asyncio
import contextlib
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pydantic_monty as monty

from ....contracts.scripts import Call, MakeCalls, ScriptStopped
from ....contracts.text import as_text
from ....contracts.tools import ToolErrorCode, ToolResponse, is_text_only
from ...base import Tool
from ...results import to_plain
from . import source

_MOST_PRINTED = 1_000_000  # characters
_MOST_PASSED = 10_000_000  # characters in the last value, or in the arguments of a call
_MOST_MISTAKES = 10
_HELD = "\ue000held back\ue000"  # how a held-back result reads as text
_SCRIPT = "<python-input-1>"  # the prelude is number 0
_ERRORS: dict[str, type[Exception]] = {
    ToolErrorCode.PERMISSION_DENIED: PermissionError,
    ToolErrorCode.TIMEOUT: TimeoutError,
    ToolErrorCode.INVALID_PARAM: ValueError,
}
_PRELUDE = source.with_own_names(f"""
_type, _list, _dict, _tuple, _str, _isinstance = type, list, dict, tuple, str, isinstance
_VIEWS = [_type(view) for view in (range(0), {{}}.keys(), {{}}.values(), {{}}.items())]
_id, _Skip, _tools, _unsure = id, NotImplementedError, {{}}, {{}}

class _Held:
    def __repr__(self): return {_HELD!r}
    def __iter__(self): raise TypeError
    def get(self, *args): return self
    def __getitem__(self, key): return self
    def __add__(self, other): return self
    def __radd__(self, other): return self
    def __sub__(self, other): return self
    def __rsub__(self, other): return self
    def __mul__(self, other): return self
    def __truediv__(self, other): return self

def _known(value, line):
    if _isinstance(value, _Held) or (_isinstance(value, _str) and {_HELD!r} in value):
        return _stop(line)
    return _stop(line) if _id(value) in _unsure else value

def _stop(line):
    if line is None:  # the statement can be left out if it only keeps a record
        raise _Skip
    _used(line)

def _may_have_grown(items):
    if _isinstance(items, _list):
        items.append(_Held())
        _unsure[_id(items)] = items

def _plain(value):
    if _isinstance(value, _dict):
        return {{key: _plain(item) for key, item in value.items()}}
    if _isinstance(value, (_list, _tuple)) or _type(value) in _VIEWS:
        return [_plain(item) for item in value]
    return {_HELD!r} if _isinstance(value, _Held) else value

def _make(name, calls):
    return [_Held() if held else value for held, value in _call(name, _plain(calls))]

def _tool(name):
    def function(*args, **kwargs):
        return _make(name, [(args, kwargs)])[0]
    _tools[function] = name
    return function

def parallel(tool, items):
    if tool not in _tools:
        raise TypeError("parallel takes a tool, as in parallel(get_price, ['a', 'b']).")
    return _make(_tools[tool], [
        ((), item) if _isinstance(item, _dict)
        else (item if _isinstance(item, _tuple) else (item,), {{}})
        for item in items
    ])
""")
# Models reach for open() whatever they are told, so reading with it is a call of read_file.
_OPEN = source.with_own_names("""
class _File:
    def __init__(self, text): self.lines = text.splitlines(True)[::-1]
    def __enter__(self): return self
    def __exit__(self, *error): return False
    def __iter__(self): return self
    def __next__(self):
        if not self.lines:
            raise StopIteration
        return self.lines.pop()
    def readline(self): return self.lines.pop() if self.lines else ""
    def readlines(self): return _list(self)
    def read(self): return "".join(self.readlines())
    def close(self): pass

def open(file, mode="r", encoding=None, newline=None, errors=None):
    if mode not in ("r", "rt"):
        raise PermissionError("open() only reads text. Use a tool to write.")
    return _File(_make("read_file", [((_str(file),), {})])[0])
""")
_CALL, _USED, _CAUGHT = map(source.with_own_names, ("_call", "_used", "_caught"))


@dataclass(frozen=True)
class Limits:
    calls: int
    seconds: float
    memory: int  # bytes


class Script:
    """One script with its tools, which can be checked, run and rehearsed."""

    def __init__(self, pool: monty.AsyncMonty, code: str, tools: Sequence[Tool], limits: Limits):
        self._pool, self._code, self._limits = pool, code, limits
        self._tools = source.as_functions(tools)
        self._replies: list[monty.ExternalResult] = []  # to each pause for calls so far
        self._policy: monty.OSPolicy = {}
        self.printed: list[str] = []
        self._size = self._calls = 0

    async def mistakes(self) -> list[str]:
        """Say, by line, what is sure to go wrong. Nothing of the script runs."""
        if len(self._code) > source.MAX_CHARACTERS:
            return [f"A script may have {source.MAX_CHARACTERS:,} characters."]
        try:
            tree = ast.parse(self._code)
            found, needs = [*source.mistakes(tree, self._tools)], [*source.needs(self._code, tree)]
        except SyntaxError as error:
            return [self._at(error.lineno or 1, f"SyntaxError: {error.msg}")]
        except (ValueError, RecursionError, MemoryError):
            return ["The script cannot be read: it nests too deeply, or has a null character."]
        async with self._box() as box:
            for line, program in needs:  # the interpreter itself says what it has
                try:
                    await box.feed_run(f"{program}\nNone")
                except monty.MontyRuntimeError as error:
                    if isinstance(error.exception(), NameError | ImportError | AttributeError):
                        advice = source.advice_for(program, self._tools)
                        found.append((line, f"{error.display('type-msg')}.{advice}"))
        return [self._at(*mistake) for mistake in sorted(set(found))[:_MOST_MISTAKES]]

    async def run(self, make: MakeCalls, now: str, seed: str, is_new: Callable[[], bool]) -> Any:
        """Return the last value, or raise `ScriptStopped`. It sleeps only while `is_new()`."""
        self._policy = {"datetime": datetime.fromisoformat(now), "random_start": {"seed": seed}}
        with contextlib.suppress(
            _Crashed
        ):  # Ctrl-C, for one, reaches the interpreter's process too
            return await self._run_from_the_top(make, is_new)
        return await self._run_from_the_top(make, is_new)

    async def _run_from_the_top(self, make: MakeCalls, is_new: Callable[[], bool]) -> Any:
        earlier, slept = deque(self._replies), 0.0
        self.printed, self._size = [], 0

        async def reply(pause: monty.AsyncFunctionSnapshot) -> monty.ExternalResult:
            nonlocal slept
            if pause.function_name == "time.sleep":
                slept += pause.args[0]
                if slept > self._limits.seconds:
                    raise ScriptStopped(f"A script may sleep for {self._limits.seconds:g} seconds.")
                await asyncio.sleep(pause.args[0] if is_new() and not earlier else 0)
                return {"return_value": None}
            if earlier:
                return earlier.popleft()
            self._calls += len(pause.args[1])
            if self._calls > self._limits.calls:
                raise ScriptStopped(f"A script may make {self._limits.calls:,} calls.")
            self._replies.append(await self._reply(make, *pause.args))
            return self._replies[-1]

        return _plain(await self._execute(self._code, reply, self._print))

    async def rehearse(self, make: MakeCalls) -> None:
        """Run it again, with the results that it has had. `make` gets the calls after those."""
        earlier, calls = iter(self._replies), self._calls
        last: monty.ExternalResult | None = None
        is_live = False

        async def reply(pause: monty.AsyncFunctionSnapshot) -> monty.ExternalResult:
            nonlocal last, is_live, calls
            if pause.function_name == _CALL:
                if not (last := next(earlier, None)):
                    calls += len(pause.args[1]) * is_live  # the first are already counted
                    is_live = True
                    if calls > self._limits.calls:
                        raise ScriptStopped("it reaches its limit on calls")
                    if _HELD in json.dumps(_plain(pause.args), ensure_ascii=False):
                        raise ScriptStopped("it passes the result of one to another call")
                    last = await self._reply(make, *pause.args)
                return last
            caught_a_tools_error = pause.function_name == _CAUGHT and last and "exception" in last
            if is_live and pause.function_name != "time.sleep" and not caught_a_tools_error:
                raise ScriptStopped(f"line {pause.args[0]} depends on the result of one")
            return {"return_value": None}

        try:
            await self._execute(source.for_rehearsal(self._code), reply, lambda *_: None)
        except _Failed:
            raise ScriptStopped("what follows needs their results, or fails") from None

    async def _reply(self, make: MakeCalls, name: str, given: Any) -> monty.ExternalResult:
        try:
            tool = self._tools[name]
            calls = [
                Call(tool.name, one) for one in _plain([source.bind(tool, *one) for one in given])
            ]
        except (TypeError, LookupError) as error:
            return {"exception": TypeError(str(error))}
        results = await make(calls)
        if failed := next((r for r in results if r is not None and not r.ok), None):
            shown = json.loads(failed.to_message())
            kind = _ERRORS.get(shown.get("error", {}).get("code"), RuntimeError)
            return {"exception": kind(f"{name} failed: {shown.get('text', failed.text)}")}
        return {"return_value": [(r is None, r and _value_of(r)) for r in results]}

    @contextlib.asynccontextmanager
    async def _box(self) -> AsyncIterator[monty.AsyncMontySession]:
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.seconds,
            "max_memory": self._limits.memory,
            "max_suspensions": 10 * self._limits.calls + 1000,
        }
        policy: monty.OSPolicy = {**self._policy, "sleep": "call_host"}
        functions = "".join(f"{name} = {source.OWN}tool({name!r})\n" for name in self._tools)
        async with self._pool.checkout(limits=limits, os_policy=policy) as box:
            await box.feed_run(_PRELUDE + _OPEN * ("read_file" in self._tools) + functions)
            yield box

    async def _execute(self, code: str, reply: Any, printer: Callable[[str, str], None]) -> Any:
        try:
            async with self._box() as box:
                pause = await box.feed_start(code, print_callback=printer)
                while not isinstance(pause, monty.MontyComplete):
                    if isinstance(pause, monty.AsyncFunctionSnapshot) and pause.function_name in (
                        _CALL,
                        _USED,
                        _CAUGHT,
                        "time.sleep",
                    ):
                        pause = await pause.resume(await reply(pause))
                    else:  # a file, the environment or an unknown name, which Monty refuses
                        pause = await pause.resume_auto()
                return pause.output
        except monty.MontyRuntimeError as error:
            lines = [frame.line for frame in error.traceback() if frame.filename == _SCRIPT]
            what = error.display("type-msg")
            raise _Failed(self._at(lines[-1], what) if lines else what) from None
        except monty.MontyCrashedError as error:
            raise _Crashed(f"The interpreter crashed: {error}") from None
        except monty.MontyError as error:
            raise _Failed(f"{type(error).__name__.removeprefix('Monty')}: {error}") from None

    def _print(self, stream: str, text: str) -> None:
        if self._size < _MOST_PRINTED:
            self.printed.append(text[: _MOST_PRINTED - self._size])
            self._size += len(text)
            if self._size >= _MOST_PRINTED:
                self.printed.append(f"\n[Only {_MOST_PRINTED:,} printed characters are kept.]\n")

    def _at(self, line: int, what: str) -> str:
        text = "".join(self._code.split("\n")[line - 1 : line]).strip()
        return f"Line {line}, `{text:.200}`: {what}"


class _Failed(ScriptStopped):
    """The script raised an error, or reached a limit of the interpreter."""


class _Crashed(_Failed):
    """The interpreter's process has died."""


def _plain(value: Any) -> Any:
    """Return JSON data. An object of one of the script's own classes becomes its attributes.

    A small value can refer to its parts many times, so the limit on memory does not bound this.
    """
    size = 0

    def opened(item: Any) -> Any:
        nonlocal size
        size += 10 + (len(item) if isinstance(item, str) else 0)
        if size > _MOST_PASSED:
            raise _Failed(f"A value is too large: it may have {_MOST_PASSED:,} characters.")
        if isinstance(item, monty.MontyClassProxy):
            return opened(item.attributes)
        if isinstance(item, Mapping):
            opened(list(item))
            return {key: opened(inner) for key, inner in item.items()}
        if isinstance(item, set | frozenset):
            opened(list(item))  # `to_plain` gives it an order
        return list(map(opened, item)) if isinstance(item, list | tuple | deque) else item

    try:
        return to_plain(opened(value))
    except RecursionError:
        raise _Failed("A value nests too deeply.") from None


def _value_of(response: ToolResponse) -> Any:
    """Return what the tool returned. A result that has both text and data becomes one dict."""
    data, text = response.data, response.text
    if data.keys() == {"output"}:
        return data["output"]
    if not data:
        return {} if text == "{}" else text
    inner = data["result"] if data.keys() == {"result"} else data  # as MCP servers wrap a value
    forms = (
        as_text(data),
        as_text(inner),
        "".join(map(as_text, inner if type(inner) is list else [])),
    )
    if is_text_only(response) or "".join(text.split()) in ("".join(form.split()) for form in forms):
        return data if text == forms[0] else inner
    return {"text": text, **data}
