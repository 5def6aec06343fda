"""Shows a turn as it happens: plainly, or live on a terminal."""

import contextlib
import os
import threading
from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from ...contracts import events as ev
from ...contracts.messages import Message
from ...contracts.model import Delta, ReasoningDelta, Retrying, TextDelta
from ...core import Session
from ...log.views import SessionView
from ..output import answers, harmless, one_line, print_text, say
from ..timeline import describe, heading_of, indent_of, question_of, show_progress
from .markdown import rendered, settled, tail

_FRAME_SECONDS = 0.08
_DIFF = {"+": "green", "-": "red", "@": "cyan"}


def view_for() -> "View":
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return LiveView() if answers().isatty() and not plain else View()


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

    def note(self, text: str) -> None:
        say(text)

    def recap(self, turn: Message) -> None:
        self.note(f"{turn.role}: {one_line(turn.content, 300)}")

    def question(self, asked: ev.HumanAsked) -> None:
        say(question_of(asked))


class LiveView(View):
    """What is finished scrolls away. The last block and the running calls are redrawn."""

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
                    if upto := settled(self._text):  # for each delta, this would be quadratic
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
                self._dim(whole)
            case TextDelta():
                self._dim(self._thought)
                self._thought, self._text = "", self._text + event.text
            case Retrying():
                self._thought = self._text = self._aside = ""
                self._dim(f"Trying again in {event.delay:.1f} s: {one_line(event.reason, 200)}")
            case ev.ModelAnswered():
                self._said = event.response.content if main and self._text else self._said
                self._flush()
            case ev.Noted(key="thinking"):
                self._dim(event.value)
            case ev.ScopeOpened():
                self._dim(heading_of(event))
            case ev.ToolProposed() | ev.ToolStarted():
                self._running[event.step] = event.time
            case ev.ToolFinished():
                self._finish(event)
            case ev.LimitReached() | ev.ModelChanged() | ev.Compacted():
                self._dim(describe(event))

    def _finish(self, event: ev.ToolFinished) -> None:
        call, result = self._runs.steps[event.step].opened, event.response
        assert isinstance(call, ev.ToolProposed)
        took = event.time - self._running.pop(event.step, event.time)
        if result.ok and call.tool in ("Thought", "Finish"):  # how `react` thinks and answers
            return self._dim(str(call.arguments.get("reasoning", "")))
        line = self._call(event.step, "✓" if result.ok else "✗")
        line.stylize("green" if result.ok else "red", 0, len(indent_of(event.step)) + 1)
        line.append(f"  {took:.1f} s  {harmless(one_line(result.text))}", "dim")
        return self._console.print(line, no_wrap=True, overflow="ellipsis")

    def _call(self, step: str, mark: str) -> Text:
        call = one_line(describe(self._runs.steps[step].opened), 200)
        line = Text(f"{indent_of(step)}{mark} {harmless(call)}")
        line.truncate(self._console.width * 2 // 3, overflow="ellipsis")
        return line

    def _flush(self, upto: int | None = None) -> None:
        thought, whole = self._thought, self._text[:upto]
        self._thought, self._aside, self._text = "", "", self._text[len(whole) :]
        self._dim(thought)
        if whole.strip():
            self._console.print(rendered(whole))
            if upto:
                self._console.print()

    def _dim(self, text: str) -> None:
        if text.strip():
            self._console.print(harmless(text), style="dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts: list[RenderableType] = []
        if dimmed := self._thought or " ".join(self._aside.split()):
            parts.append(Text(harmless(dimmed), "dim"))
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

    def note(self, text: str) -> None:
        self._dim(text)

    def question(self, asked: ev.HumanAsked) -> None:
        self._console.print(harmless(asked.question), style="bold yellow")
        detail = question_of(asked).removeprefix(asked.question).lstrip("\n")
        for line in harmless(detail).splitlines():
            self._console.print(line, style=_DIFF.get(line[:1], "") if "\n@@" in detail else "bold")
