"""The chat's input: a line editor that stays open during a turn, or plain lines."""

import asyncio
import contextlib
import io
import os
import select
import signal
import sys
import threading
import time
from _thread import interrupt_main
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prompt_toolkit import Application
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.completion import Completer, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, has_focus
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    AnyContainer,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    VerticalAlign,
    Window,
)
from prompt_toolkit.layout.dimension import Dimension
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.renderer import CPR_Support
from prompt_toolkit.widgets import SearchToolbar, TextArea

from ...contracts.text import clean
from ...paths import home
from ..output import answers, say
from .attachments import as_mention

_FRAME_SECONDS = 0.08
_IDLE_SECONDS = 0.5  # between looks for work that came while nobody typed
_READING_SECONDS = 0.4  # keys that come sooner after a question were not meant for it
_ESCAPE_SECONDS = 0.1  # a key that follows Esc sooner than this is Alt and that key
_INPUT_ROWS, _MENU_ROWS = 8, 6
ANSWER_PROMPT = "answer> "


class Typed(NamedTuple):
    text: str
    is_answer: bool = False  # all of it was typed after the question could be read


class Status(NamedTuple):
    """What the editor tells the view that draws the rows above it."""

    rows: int  # that are free
    busy: bool
    held: list[str]  # lines that wait for the turn to end
    hint: str


class Keyboard:
    """Reads whole lines between turns, from a pipe or from a terminal that cannot be drawn on."""

    def __init__(self) -> None:
        self.live = bool(sys.stdin and sys.stdin.isatty())
        self.stop = threading.Event()  # the person wants the work to stop
        self._lines: deque[Typed | None] = deque()  # entered and not yet read; None is Ctrl-D

    def message(self, has_work: Callable[[], bool]) -> str:
        """Return the next line, or "" once `has_work` is true. Raise `EOFError` at the end."""
        if self._lines and (typed := self._lines.popleft()):
            return typed.text
        try:
            return self._line("> ")
        except KeyboardInterrupt:
            if self.live:
                say("Ctrl-D or /exit leaves.")
            raise

    def put_back(self, text: str) -> None:
        """Make this the next line that is read."""
        self._lines.appendleft(Typed(text))

    def answer(self, choices: str, is_over: Callable[[], bool] = bool) -> Typed:
        """Return the next line while a question is open. Ctrl-C raises `KeyboardInterrupt`."""
        if early := self._typed_ahead():
            return Typed(early)
        say(choices)
        return Typed(self._line(ANSWER_PROMPT), True)

    def take(self, wanted: Callable[[str], bool]) -> list[str]:
        """Remove and return the wanted lines among those that were entered during a turn."""
        return []

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, Ctrl-C raises `KeyboardInterrupt`."""
        return contextlib.nullcontext()

    def close(self) -> None:
        """Give the terminal back."""

    def _line(self, prompt: str) -> str:
        if self.live:
            print(prompt, end="", file=sys.stderr, flush=True)
        if not (text := sys.stdin.readline() if sys.stdin else ""):
            raise EOFError
        return text.strip()

    def _typed_ahead(self) -> str:
        typed = b""
        if self.live and sys.platform != "win32":
            import termios
            import tty

            before = termios.tcgetattr(sys.stdin)
            tty.setcbreak(sys.stdin, termios.TCSANOW)  # or an unfinished line could not be read
            if select.select([sys.stdin], [], [], 0)[0]:
                typed = os.read(sys.stdin.fileno(), 65536)
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
        return typed.decode(sys.stdin.encoding, "replace").strip()


def can_edit() -> bool:
    terminal = sys.stdin and sys.stdin.isatty() and answers().isatty()
    return bool(terminal) and os.environ.get("TERM") != "dumb"


class Editor(Keyboard):
    """Owns the terminal, on a thread of its own, from the chat's start to its end.

    The input line is at the bottom, with the rows of `draw` above it. Whatever is printed goes
    above both, so no key is ever echoed into the output or dropped between two prompts.
    """

    def __init__(self, draw: Callable[[Status], str], completer: Completer) -> None:
        super().__init__()
        self._draw, self._above = draw, ANSI("")
        self._changed = threading.Condition()
        self._reading = self._interruptible = False
        self._choices = ""  # of the question that is open
        self._answering = False  # the input line belongs to that question
        self._quiet_since = 0.0
        self._draft = Document()  # the message that was put aside for the question
        search = SearchToolbar()
        self._input = TextArea(
            history=_History(home() / "history"),
            completer=ThreadedCompleter(completer),
            search_field=search,
            get_line_prefix=self._prefix,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            height=Dimension(min=1, max=_INPUT_ROWS),
            dont_extend_height=True,
        )
        above = Window(FormattedTextControl(lambda: self._above), dont_extend_height=True)
        drawn = ConditionalContainer(above, Condition(lambda: bool(self._above.value)))
        rows: list[AnyContainer] = [drawn, self._input, search, CompletionsMenu(_MENU_ROWS)]
        self._app = Application[None](
            Layout(HSplit(rows, align=VerticalAlign.TOP), self._input),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=_FRAME_SECONDS / 3,
            before_render=lambda _: self._before_render(),
        )
        self._app.ttimeoutlen = self._app.timeoutlen = _ESCAPE_SECONDS
        self._app.renderer.cpr_support = CPR_Support.NOT_SUPPORTED  # only a full screen needs it
        self._terminal, self._printed = sys.stdout, _Printed(self._app.invalidate)
        self._redirected = contextlib.ExitStack()
        self._redirected.enter_context(contextlib.redirect_stdout(self._printed))
        if sys.stderr.isatty():
            self._redirected.enter_context(contextlib.redirect_stderr(self._printed))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    # For the chat's thread

    def message(self, has_work: Callable[[], bool]) -> str:
        self.stop.clear()  # it came too late for the work that it was meant for
        while not (typed := self._next()):
            if has_work():
                self._reading = False
                return ""
        return typed.text

    def answer(self, choices: str, is_over: Callable[[], bool] = bool) -> Typed:
        self._choices, self._quiet_since = choices, time.monotonic()
        try:
            while not self.stop.is_set():
                if typed := self._next():
                    return typed
                if is_over():
                    return Typed("")
            raise KeyboardInterrupt
        finally:
            self._choices, self._reading, self._answering = "", False, False
            self.stop.clear()

    def _next(self) -> Typed | None:
        with self._changed:
            if not self._lines:
                if not self._reading:
                    self._reading = True
                    self._app.invalidate()
                self._changed.wait(_IDLE_SECONDS)
            if not self._lines:
                return None
            self._reading = False
            if (typed := self._lines.popleft()) is None:
                raise EOFError
            return typed

    def take(self, wanted: Callable[[str], bool]) -> list[str]:
        with self._changed:
            taken = [line for line in self._lines if line and wanted(line.text)]
            self._lines = deque(line for line in self._lines if line not in taken)
        return [line.text for line in taken]

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._redirected.close()
        self._terminal.write(self._printed.whole_lines() + self._printed.rest)
        self._terminal.flush()

    # On the editor's thread

    def _run(self) -> None:
        def start() -> None:
            self._app.create_background_task(self._tick())

        try:
            with contextlib.suppress(EOFError):  # the terminal was closed
                self._app.run(start, handle_sigint=False, set_exception_handler=False)
        finally:
            self.stop.set()
            self._enter(None)

    async def _tick(self) -> None:
        while not self._closing.is_set():
            await asyncio.sleep(_FRAME_SECONDS)
            buffer = self._input.buffer
            if self._draft.text and not self._answering:
                self._leave_question()
            elif self._choices and self._reading and not (self._answering or buffer.text):
                self._answering = time.monotonic() - self._quiet_since > _READING_SECONDS
            elif self._reading:
                continue
            self._app.invalidate()
        self._app.exit()

    def _leave_question(self) -> None:
        buffer, self._answering = self._input.buffer, False
        if self._draft.text:
            buffer.document = Document(self._draft.text + buffer.text)
        self._draft = Document()

    def _before_render(self) -> None:
        with self._changed:
            held = [line.text for line in self._lines if line]
        busy, hint = not self._reading, self._choices
        if hint and self._input.text and not self._answering:
            hint = "Enter sends your message. Tab puts it aside, to answer first."
        rows = self._app.output.get_size().rows - min(self._input.document.line_count, _INPUT_ROWS)
        drawn = self._draw(Status(rows - 2, busy, held if busy else [], "" if busy else hint))
        self._above = ANSI(drawn)
        if text := self._printed.whole_lines():
            self._app.renderer.erase()
            self._app.output.enable_bracketed_paste()  # erasing turns it off
            self._app.output.flush()
            self._terminal.write(text)
            self._terminal.flush()

    def _prefix(self, line: int, wraps: int) -> str:
        return "  " if line or wraps else ANSWER_PROMPT if self._answering else "> "

    def _enter(self, typed: Typed | None) -> None:
        with self._changed:
            self._lines.append(typed)
            self._reading = False
            self._changed.notify()

    def _keys(self) -> KeyBindings:
        keys, buffer = KeyBindings(), self._input.buffer
        typing = has_focus(buffer)
        is_empty = Condition(lambda: not buffer.text)
        has_draft = Condition(lambda: bool(self._choices and buffer.text and not self._answering))

        @keys.add("enter", filter=typing)
        def send(_: KeyPressEvent) -> None:
            if buffer.complete_state and buffer.complete_state.current_completion:
                buffer.complete_state = None
            elif buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.newline(copy_margin=False)
            elif text := buffer.text.strip():
                typed = Typed(text, self._answering)
                buffer.reset(append_to_history=not self._answering)
                self._leave_question()
                self._enter(typed)

        @keys.add("escape", "enter", filter=typing)
        def new_line(_: KeyPressEvent) -> None:
            buffer.newline(copy_margin=False)

        @keys.add("tab", filter=typing & has_draft & ~has_completions)
        def put_aside(_: KeyPressEvent) -> None:
            self._draft, self._answering = buffer.document, True
            buffer.reset()

        @keys.add("escape", filter=typing)
        @keys.add("c-c", filter=typing)
        def stop(event: KeyPressEvent) -> None:
            if buffer.complete_state:
                buffer.complete_state = None
            elif self._interruptible:
                interrupt_main()
            elif self._choices or not self._reading:
                with self._changed:
                    self.stop.set()
                    self._changed.notify()
            elif event.data == "\x03" and buffer.text:
                buffer.reset(append_to_history=True)
            elif event.data == "\x03":
                say("Ctrl-D or /exit leaves.")

        @keys.add("c-d", filter=typing & is_empty)
        def leave(_: KeyPressEvent) -> None:
            self._enter(None)

        @keys.add("c-z", filter=hasattr(signal, "SIGTSTP"))
        def suspend(_: KeyPressEvent) -> None:
            run_in_terminal(_suspend)

        @keys.add("<bracketed-paste>", filter=typing)
        def paste(event: KeyPressEvent) -> None:
            text = "\n".join(event.data.replace("\r\n", "\n").split("\r"))
            if mention := as_mention(text):
                text = " " * bool(buffer.document.text_before_cursor[-1:].strip()) + mention
            buffer.insert_text(text)

        return keys


def _suspend() -> None:
    if sys.platform != "win32":
        os.kill(0, signal.SIGTSTP)
        time.sleep(0.3)  # the signal goes to another thread, and must stop this one here


class _Printed(io.StringIO):
    """Stands in for stdout and stderr, and keeps what any thread prints for the next frame."""

    encoding = "utf-8"

    def __init__(self, redraw: Callable[[], None]) -> None:
        super().__init__()
        self._pieces, self.rest, self._redraw = deque[str](), "", redraw

    def write(self, text: str) -> int:
        if text:
            self._pieces.append(text)
            self._redraw()
        return len(text)

    def isatty(self) -> bool:
        return True

    def whole_lines(self) -> str:
        text = self.rest + "".join(self._pieces.popleft() for _ in range(len(self._pieces)))
        lines, end, self.rest = text.rpartition("\n")
        return lines + end


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            home().mkdir(parents=True, exist_ok=True)
            (home() / "history").touch(0o600)
            super().store_string(clean(string))
