"""Crossings between blocking code and the event loop."""

import asyncio
import atexit
import contextlib
import contextvars
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from .contracts.errors import ConfigError

T = TypeVar("T")

_IDLE_SECONDS = 30
_CLEANUP_SECONDS = 10

_lock = threading.Lock()
_background: asyncio.AbstractEventLoop | None = None
_finishers: list[Callable[[], None]] = []
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []


def leave_to_the_parent(*inherited: object) -> None:
    """In a forked child, keep these objects from ever being finalised, even at exit.

    Their sockets, and their event loop's epoll set, are shared with the parent. Closing them here
    would leave the parent waiting for replies that it is never told about.
    """
    if any(inherited):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _forget_threads() -> None:
    global _background, _lock
    leave_to_the_parent(_background)
    _background, _lock = None, threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def finish_at_exit(finish: Callable[[], None]) -> None:
    """Have work finished at exit, before anything is closed. `finish` may be called again."""
    if finish not in _finishers:
        _finishers.append(finish)
        atexit.register(finish)


def close_at_exit(close: Callable[[], None]) -> Callable[[], None]:
    """Like `atexit.register`, for something that a step in flight may still need."""
    for function in (close, *_finishers):  # `atexit` calls the latest first
        atexit.register(function)
    return close


def background_loop() -> asyncio.AbstractEventLoop:
    """The one long-lived loop that serves every blocking call."""
    global _background
    with _lock:
        if _background is None:
            _background = asyncio.new_event_loop()
            threading.Thread(
                target=_background.run_forever, name="minimal-agents", daemon=True
            ).start()
        return _background


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def block_on(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run a coroutine on another thread's loop and wait. Ctrl-C cancels it and lets it clean up."""
    loop = loop or background_loop()
    if loop is running_loop():
        work.close()
        raise ConfigError(
            "A blocking call was made from async code inside a run, which would wait for itself. "
            "Make the calling function a plain `def`, or wrap the call in `asyncio.to_thread`."
        )
    outcome: Future[T] = Future()

    tasks: list[asyncio.Task[None]] = []

    async def report() -> None:
        try:
            outcome.set_result(await work)
        except BaseException as error:
            outcome.set_exception(error)

    def start() -> None:
        tasks.append(asyncio.create_task(report()))

    def stop() -> None:
        if tasks:
            loop.call_soon(tasks[0].cancel)  # after its first step, so that it can report
        else:
            outcome.set_exception(asyncio.CancelledError())

    try:
        loop.call_soon_threadsafe(start)
        while not _settles(outcome, 0.5):  # a wait without a timeout ignores Ctrl-C on Windows
            pass
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(stop)
        _settles(outcome, _CLEANUP_SECONDS)
        raise
    return outcome.result()


def _settles(outcome: Future[Any], seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        outcome.exception(seconds)
    return outcome.done()


class SparedTask(asyncio.Task[T]):
    """A task that the end of `asyncio.run` waits for, and does not cancel. Its owner stops it."""

    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels what is left between two runs of the loop.
        return self.get_loop().is_running() and super().cancel(msg)


def start_task(
    work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task, which is spared if the current one is."""
    if isinstance(asyncio.current_task(), SparedTask):
        return SparedTask(work, context=context)
    return asyncio.create_task(work, context=context)


def is_background_loop(loop: asyncio.AbstractEventLoop) -> bool:
    return loop is _background


class ThreadTracker:
    """Counts the threads that work for one tool call, which may outlive the call."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.outcome: tuple[Any, BaseException | None] | None = None  # of the owner's own function
        self._running = 0
        self._then: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def begin(self) -> None:
        with self._lock:
            self._running += 1

    def end(self) -> None:
        with self._lock:
            self._running -= 1
            then, self._then = ([], self._then) if self._running else (self._then, [])
        for function in then:
            function()

    def when_idle(self, function: Callable[[], None]) -> None:
        """Call `function` once nothing is running, on the thread that ends last."""
        self.begin()
        self._then.append(function)
        self.end()


tracker: contextvars.ContextVar[ThreadTracker | None] = contextvars.ContextVar(
    "tracker", default=None
)
_tracked_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def track_executor_jobs(loop: asyncio.AbstractEventLoop) -> None:
    """Have a tool call's tracker count the threads of `asyncio.to_thread` and `run_in_executor`.

    asyncio keeps no record of a job once its future is cancelled, so the loop's method is wrapped.
    A job that does not belong to a tool call is passed on as it is.
    """
    if loop in _tracked_loops:
        return
    _tracked_loops.add(loop)
    submit = loop.run_in_executor

    def run_in_executor(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        tracked = tracker.get()
        if not (tracked and isinstance(executor, ThreadPoolExecutor | None)):
            return submit(executor, func, *args)
        claim = threading.Lock()  # taken by the job, or by a cancel that comes before it starts

        def job() -> Any:
            if not claim.acquire(blocking=False):
                return None
            try:
                return func(*args)
            finally:
                tracked.end()

        def end_if_not_started(_: object = None) -> None:
            if claim.acquire(blocking=False):
                tracked.end()

        tracked.begin()
        try:
            future = submit(executor, job)
        except BaseException:
            end_if_not_started()
            raise
        future.add_done_callback(end_if_not_started)
        return future

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Like `asyncio.to_thread`, but a call that hangs holds up neither other calls nor the exit."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver(outcome: tuple[Any, BaseException | None]) -> None:
        if not done.cancelled():
            done.set_result(outcome)

    if tracked := tracker.get():
        tracked.begin()

    def job() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(function, *args, **kwargs), None
        except BaseException as error:
            outcome = None, error
        if tracked:
            tracked.end()
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(deliver, outcome)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), daemon=True).start()
    inbox.put(job)
    value: T
    value, error = await done
    if error is not None:
        raise error
    return value


def _work(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # just taken off the list: a job is on its way
                _idle.remove(inbox)
                return


async def call_either(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function: an async one on this loop, a blocking one on a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await in_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value


async def call_for(
    owner: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Like `call_either`, for a tool's own function. Its tracker keeps a result that comes late."""
    tracked = tracker.get()
    if not tracked or tracked.owner is not owner or inspect.iscoroutinefunction(function):
        return await call_either(function, *args, **kwargs)

    def keeping_the_outcome() -> Any:
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            tracked.outcome = None, error
            raise
        tracked.outcome = None if inspect.isawaitable(value) else (value, None)
        return value

    return await call_either(keeping_the_outcome)
