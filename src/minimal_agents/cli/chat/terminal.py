"""The chat's screen and keyboard: live Markdown and a line editor, or plain lines in a pipe."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from ...contracts import events as ev
from ...contracts.messages import Message
from ...contracts.model import Delta, ReasoningDelta, Retrying, TextDelta
from ...contracts.text import clean
from ...core import Session
from ...log.views import SessionView
from ...paths import home
from ..output import (
    answers,
    describe,
    escape_controls,
    heading_of,
    indent_of,
    one_line,
    print_text,
    question_of,
    say,
    show_progress,
)

_FRAME_SECONDS = 0.08
_DIFF = {"+": "green", "-": "red", "@": "cyan"}
# With HTML on, `List<int>` would lose its type, and an entity could spell a control character.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


_PARSER.disable("entity")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
_CONTINUES = re.compile(r"\s|[-*+\d]")  # an indented line, or a list's next item


class View:
    """Answers go to stdout and all else to stderr, with no control sequence."""

    @contextlib.contextmanager
    def showing(self, session: Session) -> Iterator[None]:
        """Show the session's events until the block ends."""
        with session.watch(show_progress):
            yield

    def answer(self, text: str) -> None:
        print_text(text)
        answers().flush()

    def inform(self, text: str) -> None:
        say(text)

    def recap(self, turn: Message) -> None:
        self.inform(f"{turn.role}: {one_line(turn.content, 300)}")

    def question(self, asked: ev.HumanAsked) -> None:
        say(question_of(asked))


class LiveView(View):
    """Prints finished output once, and redraws only the last block and the running calls."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._lock = threading.Lock()
        self._running: dict[str, float] = {}  # since when, by step
        self._runs = SessionView()
        self._thought = self._text = self._aside = self._said = ""
        self._spinner = Spinner("dots", style="cyan")

    @contextlib.contextmanager
    def showing(self, session: Session) -> Iterator[None]:
        self._said, over = "", threading.Event()
        self._runs = self._runs.caught_up(session.events)
        live = Live(self, console=self._console, transient=True, auto_refresh=False)

        def redraw() -> None:  # rich's own thread would race with events, and leave stale lines
            while not over.wait(_FRAME_SECONDS):
                with self._lock:
                    if upto := complete_blocks(self._text):  # per delta, it would be quadratic
                        self._flush(upto)
                    live.refresh()

        with live, session.watch(self._on_event):
            (drawing := threading.Thread(target=redraw, daemon=True)).start()
            try:
                yield
            finally:
                over.set()
                drawing.join()
                with self._lock:
                    self._flush()
                    self._running.clear()

    def _on_event(self, event: ev.Event | Delta) -> None:
        with self._lock:
            if isinstance(event, ev.Event):
                self._runs.add(event)
            self._show(event, main=event.step.count(".") <= 1)

    def _show(self, event: ev.Event | Delta, main: bool) -> None:
        match event:
            case TextDelta() | ReasoningDelta() if not main:
                self._aside = (self._aside + event.text)[-200:]
            case ReasoningDelta():
                whole, _, self._thought = (self._thought + event.text).rpartition("\n")
                self.inform(whole)
            case TextDelta():
                self.inform(self._thought)
                self._thought, self._text = "", self._text + event.text
            case Retrying():
                self._thought = self._text = self._aside = ""
                self.inform(f"Trying again in {event.delay:.1f} s: {one_line(event.reason, 200)}")
            case ev.ModelAnswered():
                self._said = event.response.content if main and self._text else self._said
                self._flush()
            case ev.Noted(key="thinking"):
                self.inform(event.value)
            case ev.ScopeOpened():
                self.inform(heading_of(event))
            case ev.ToolProposed() | ev.ToolStarted():
                self._running[event.step] = event.time
            case ev.ToolFinished():
                self._finish(event)
            case ev.LimitReached() | ev.ModelChanged() | ev.Compacted():
                self.inform(describe(event))

    def _finish(self, event: ev.ToolFinished) -> None:
        call, result = self._runs.steps[event.step].opened, event.response
        assert isinstance(call, ev.ToolProposed)
        took = event.time - self._running.pop(event.step, event.time)
        if result.ok and call.tool in ("Thought", "Finish"):  # how `react` thinks and answers
            return self.inform(str(call.arguments.get("reasoning", "")))
        line = self._call(event.step, "✓" if result.ok else "✗")
        line.stylize("green" if result.ok else "red", 0, len(indent_of(event.step)) + 1)
        line.append(f"  {took:.1f} s  {escape_controls(one_line(result.text))}", "dim")
        return self._console.print(line, no_wrap=True, overflow="ellipsis")

    def _call(self, step: str, mark: str) -> Text:
        call = one_line(describe(self._runs.steps[step].opened), 200)
        line = Text(f"{indent_of(step)}{mark} {escape_controls(call)}")
        line.truncate(self._console.width * 2 // 3, overflow="ellipsis")
        return line

    def _flush(self, upto: int | None = None) -> None:
        thought, whole = self._thought, self._text[:upto]
        self._thought, self._aside, self._text = "", "", self._text[len(whole) :]
        self.inform(thought)
        if whole.strip():
            self._console.print(rendered(whole))
            if upto:
                self._console.print()

    def inform(self, text: str) -> None:
        if text.strip():
            self._console.print(escape_controls(text), style="dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts: list[RenderableType] = []
        if dimmed := self._thought or " ".join(self._aside.split()):
            parts.append(Text(escape_controls(dimmed), "dim"))
        if self._text.strip():
            parts.append(rendered(tail(self._text, 2 * console.height)))
        mark = str(self._spinner.render(console.get_time()))
        running = [self._call(step, mark) for step in list(self._running)]
        parts += running or [Text(mark, "cyan")]
        lines = [line for part in parts for line in console.render_lines(part, options, pad=False)]
        for line in lines[2 - console.height :]:  # what scrolls off the top cannot be redrawn
            yield from (*line, Segment.line())

    def answer(self, text: str) -> None:
        if text.strip() != self._said.strip():
            self._console.print(rendered(text))

    def question(self, asked: ev.HumanAsked) -> None:
        self._console.print(escape_controls(asked.question), style="bold yellow")
        detail = question_of(asked).removeprefix(asked.question).lstrip("\n")
        for line in escape_controls(detail).splitlines():
            self._console.print(line, style=_DIFF.get(line[:1], "") if "\n@@" in detail else "bold")


def rendered(text: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(escape_controls(text))
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # keep the model's line breaks
                child.type = "hardbreak"
    return markdown


def complete_blocks(text: str) -> int:
    """Return the length of the complete blocks in a growing text. More text cannot change them."""
    whole = position = 0
    fence, after_blank = "", False
    for line in text.splitlines(keepends=True):
        if after_blank and not fence and not _CONTINUES.match(line):
            whole = position
        fence, after_blank = _fence_after(line, fence), not line.strip()
        position += len(line)
    return whole


def tail(text: str, count: int) -> str:
    """Return the last lines, with the opening fence if they begin inside a code block."""
    lines, fence, opening = text.splitlines(keepends=True), "", ""
    for line in lines[:-count]:
        opening = opening if fence else line
        fence = _fence_after(line, fence)
    return (opening if fence else "") + "".join(lines[-count:])


def _fence_after(line: str, fence: str) -> str:
    if not (found := _FENCE.match(line)):
        return fence
    return found[1] if not fence else "" if line.strip().startswith(fence) else fence


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            home().mkdir(parents=True, exist_ok=True)
            (home() / "history").touch(0o600)
            super().store_string(clean(string))


class Keyboard:
    def __init__(self, commands: Callable[[], list[str]]) -> None:
        self.live = bool(sys.stdin and sys.stdin.isatty())
        self._editor: PromptSession[str] | None = None
        if self.live and answers().isatty() and os.environ.get("TERM") != "dumb":
            self._editor = PromptSession(
                history=_History(home() / "history"),
                completer=WordCompleter(commands, pattern=re.compile(r"\A/\S*"), sentence=True),
                complete_while_typing=False,
                key_bindings=_keys(),
                prompt_continuation="  ",
                multiline=True,
                reserve_space_for_menu=0,
            )

    def message(self) -> str | None:
        """The next message that is not blank, or None at the end."""
        while True:
            try:
                text = self._editor.prompt("> ") if self._editor else self.line("> ")
            except EOFError:
                return None
            except KeyboardInterrupt:
                if not self.live:
                    raise
                print("Ctrl-D or /exit leaves.", file=sys.stderr)
            else:
                if text.strip():
                    return text.strip()

    def line(self, prompt: str) -> str:
        if self.live:
            print(prompt, end="", file=sys.stderr, flush=True)
        if not (text := sys.stdin.readline() if sys.stdin else ""):
            raise EOFError
        return text.strip()

    def discard_typed(self) -> None:
        """Drop typed-ahead input, so that it cannot answer a question the user has not seen."""
        if self.live and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys
