"""The chat's output: plain lines, or live Markdown, calls, diffs and command output."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from ...contracts import events as ev
from ...contracts.messages import Message
from ...contracts.model import Delta, ReasoningDelta, Retrying, TextDelta
from ...contracts.text import call_line, redact
from ...log.state import RunState, Step
from ...log.views import has_failed
from ..output import (
    SKIPPED,
    Progress,
    Remarks,
    answers,
    describe,
    diff_lines,
    escape_controls,
    first_lines,
    heading_of,
    indent_of,
    is_rehearsed,
    is_skipped,
    one_line,
    print_text,
    question_of,
    say,
    split_hints,
    summary_of,
)
from .keyboard import Status
from .markdown import complete_blocks, rendered, tail

_DIFF = {"+": "green", "-": "red", "@": "cyan"}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ECHOED_LINES = 12
_LIVE_LINES, _LINES_OF_SUCCESS, _LINES_OF_FAILURE = 6, 3, 10  # of a command's output
_SHORTEST_SUMMARY = 12  # columns
_TASK_MARKS = {"done": ("☑", "dim"), "in_progress": ("▸", "bold cyan"), "pending": ("☐", "")}


class View:
    """Answers go to stdout and all else to stderr, with no control sequence."""

    def __init__(self) -> None:
        self._console = Console(color_system=None, highlight=False, markup=False, emoji=False)
        self._lock = threading.RLock()
        self._progress, self._busy_since = Progress(), 0.0
        self.jobs: list[str] = []  # a sentence for each one that is running
        self.unread: dict[str, str] = {}  # steering messages that no model has yet, by key

    def show(self, event: ev.Event | Delta, run: RunState) -> None:
        self._progress.show(event)

    def show_output(self, key: str, text: str) -> None:
        """Show lines that the command with this idempotency key has just printed."""
        self._progress.show_output(key, text)

    def answer(self, text: str) -> None:
        print_text(text)
        answers().flush()

    def inform(self, text: str) -> None:
        say(text)

    def echo(self, text: str, prompt: str = "> ") -> None:
        """Keep on the screen what the person has entered."""
        whole = Text("\n".join(first_lines(escape_controls(text), _ECHOED_LINES)))
        lines = whole.wrap(self._console, max(self._console.width - len(prompt), 1))
        shown = "\n  ".join(line.plain.rstrip() for line in lines)
        self._console.print(prompt + shown, style="bold", soft_wrap=True)

    def recap(self, turn: Message) -> None:
        self.inform(f"{turn.role}: {one_line(turn.content, 300)}")

    def question(self, asked: ev.HumanAsked) -> None:
        say(question_of(asked))

    def diff(self, text: str) -> None:
        print_text(text)

    def table(self, rows: dict[str, str], if_empty: str = "") -> None:
        width = max(map(len, rows), default=0)
        print_text("\n".join(f"{name:{width}}  {text}" for name, text in rows.items()) or if_empty)

    def settle(self) -> None:
        """Print what a turn that has ended left unfinished."""

    def draw(self, status: Status) -> str:
        """Return the rows above the input line. Nothing else is ever drawn twice."""
        now = time.monotonic()
        self._busy_since = (self._busy_since or now) if status.busy else 0
        mark = _SPINNER[int(now * 12) % len(_SPINNER)]
        with self._lock:
            parts = self._unfinished(mark)
        parts += [_row(job, "dim") for job in self.jobs]
        waiting = [*self.unread.values(), *status.held]
        parts += [_row(f"↳ {one_line(text, 200)}", "dim") for text in waiting]
        if status.busy:
            seconds = now - self._busy_since
            parts.append(_row(f"{mark} {seconds:.0f} s. Esc stops, Enter steers.", "cyan"))
        if status.hint:
            parts.append(Text(escape_controls(status.hint), "yellow"))
        lines = [line for part in parts for line in self._console.render_lines(part, pad=False)]
        fitting = lines[-max(status.rows, 1) :]  # what scrolls off the top cannot be redrawn
        with self._console.capture() as drawn:
            self._console.print(Segments(s for line in fitting for s in (*line, Segment.line())))
        return drawn.get().removesuffix("\n")

    def _unfinished(self, mark: str) -> list[RenderableType]:
        return []


class _Running(NamedTuple):
    call: ev.ToolProposed
    started: ev.ToolStarted
    output: deque[str]  # its last lines

    def rows(self, mark: str) -> list[Text]:
        indent = indent_of(self.call.step)
        output = (_row(f"{indent}  {line}", "dim") for line in self.output)
        return [_call_line(self.call, mark), *output]


class LiveView(View):
    """Prints finished output once, and redraws only the last block and the running calls."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._running: dict[str, _Running] = {}  # by step
        self._thought = self._text = self._aside = self._said = self._diff = ""
        self._remarks = Remarks()

    def show(self, event: ev.Event | Delta, run: RunState) -> None:
        with self._lock:
            self._show(event, run, main=event.step.count(".") <= 1)
            lines = [Text(escape_controls(line), "dim") for line in self._remarks.after(event)]
            self._print_indented(lines, f"{indent_of(event.step)}  ")

    def show_output(self, key: str, text: str) -> None:
        lines = text.removesuffix("\n").rsplit("\n", _LIVE_LINES)[-_LIVE_LINES:]
        with self._lock:
            for running in self._running.values():
                if running.started.idempotency_key == key:
                    running.output.extend(redact(line)[:500] for line in lines)

    def _show(self, event: ev.Event | Delta, run: RunState, main: bool) -> None:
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
            case ev.Noted(key="diff"):
                self._diff = str(event.value)
            case ev.ScopeOpened():
                self.inform(heading_of(event))
            case ev.ToolStarted():
                call = run.steps[event.step].opened
                assert isinstance(call, ev.ToolProposed)
                self._running[event.step] = _Running(call, event, deque(maxlen=_LIVE_LINES))
            case ev.ToolFinished():
                self._finish(event, run.steps[event.step])
            case ev.RunEnded(status="cancelled"):
                self._flush()
                for row in (row for running in self._running.values() for row in running.rows("✗")):
                    self._console.print(row, no_wrap=True, overflow="ellipsis")
            case ev.LimitReached() | ev.ModelChanged() | ev.Compacted():
                self.inform(describe(event))

    def _finish(self, event: ev.ToolFinished, step: Step) -> None:
        call, result, indent = step.opened, event.response, indent_of(event.step)
        assert isinstance(call, ev.ToolProposed)
        running = self._running.pop(event.step, None)
        took = event.time - running.started.time if running else 0
        diff, self._diff, failed = self._diff, "", has_failed(event)
        if is_rehearsed(event.step):
            return None
        if is_skipped(event):
            what = _call_line(call, "-")
            what.truncate(max(self._console.width - len(SKIPPED) - 2, 1), overflow="ellipsis")
            return self.inform(f"{what.plain}  {SKIPPED}")
        if result.ok and call.tool in ("Thought", "Finish"):  # how `react` thinks and answers
            return self.inform(str(call.arguments.get("reasoning", "")))
        if result.ok and call.tool == "ask_user":  # its question and answer are on the screen
            return None
        if result.ok and call.tool == "todo" and (tasks := _tasks(call.arguments.get("items"))):
            return self._print_indented(tasks, indent)
        summary, output, hints = summary_of(call.tool, event), "", list[str]()
        if call.tool in ("run_command", "job") and step.started:
            summary, _, output = summary.partition("\n")
            if summary == "Exit code 0" or (call.arguments.get("background") and not failed):
                summary = ""  # a running job has a row of its own
            output, hints = split_hints(output.replace("[No new output]", ""))
        line = _call_line(call, "✗" if failed else "✓")
        line.stylize("red" if failed else "green", 0, len(indent) + 1)
        if call.tool == "query_database" and not failed:  # a long query leaves room for its size
            line.truncate(max(self._console.width - len(summary) - 8, 1), overflow="ellipsis")
        if took >= 1:
            line.append(f"  {took:.0f} s", "dim")
        summary, free = escape_controls(one_line(summary, 300)), self._console.width - line.cell_len
        is_below = failed and cell_len(summary) + 2 > free  # the cause of a failure is not cut
        if summary and not is_below and free > min(_SHORTEST_SUMMARY, cell_len(summary) + 1):
            line.append(f"  {summary}", "dim")
        self._console.print(line, no_wrap=True, overflow="ellipsis")
        self._print_indented([Text(summary, "dim")] * is_below, f"{indent}  ")
        most = _LINES_OF_FAILURE if failed else _LINES_OF_SUCCESS
        self._print_indented(_last_rows(output, most, is_cut=bool(event.artifact)), f"{indent}  ")
        self._print_indented([Text(escape_controls(hint), "dim") for hint in hints], f"{indent}  ")
        was_asked = step.approval or (running and running.started.approved_in)
        if diff and not was_asked:
            self._print_indented(map(_diff_line, diff_lines(diff)), f"{indent}  ")
        return None

    def _print_indented(self, lines: Iterable[Text], indent: str) -> None:
        for line in lines:
            self._console.print(Padding.indent(line, len(indent)))

    def _flush(self, upto: int | None = None) -> None:
        thought, whole = self._thought, self._text[:upto]
        self._thought, self._aside, self._text = "", "", self._text[len(whole) :]
        self.inform(thought)
        if whole.strip():
            self._console.print(rendered(whole))
            if upto:
                self._console.print()

    def settle(self) -> None:
        with self._lock:
            self._flush()
            self._running.clear()
            self._said = ""

    def _unfinished(self, mark: str) -> list[RenderableType]:
        if upto := complete_blocks(self._text):  # for each delta, it would be quadratic
            self._flush(upto)
        parts: list[RenderableType] = []
        if self._thought:
            parts.append(Text(escape_controls(self._thought), "dim"))
        if self._text.strip():
            parts.append(rendered(tail(self._text, 2 * self._console.height)))
        for running in self._running.values():
            parts += running.rows(mark)
        if self._aside:
            parts.append(
                Padding.indent(Text(escape_controls(one_line(self._aside, 200)), "dim"), 2)
            )
        return parts

    def inform(self, text: str) -> None:
        if text.strip():
            self._console.print(escape_controls(text), style="dim")

    def answer(self, text: str) -> None:
        if text.strip() != self._said.strip():
            self._console.print(rendered(text))

    def question(self, asked: ev.HumanAsked) -> None:
        self._console.print(escape_controls(asked.question), style="bold yellow")
        detail = question_of(asked).removeprefix(asked.question).lstrip("\n")
        if "\n@@" in detail:
            self.diff(detail)
        elif detail:  # a command is shown with its own spaces and line breaks, and no others
            exact = asked.kind != "question"
            self._console.print(escape_controls(detail), style="bold" * exact, soft_wrap=exact)

    def table(self, rows: dict[str, str], if_empty: str = "") -> None:
        grid = Table.grid(Column(style="bold", overflow="fold"), Column(), padding=(0, 2))
        for row in rows.items():
            grid.add_row(*map(escape_controls, row))
        self._console.print(grid if rows else if_empty)

    def diff(self, text: str) -> None:
        for line in text.rstrip("\n").split("\n"):
            self._console.print(_diff_line(line), soft_wrap=True)


def _row(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style, no_wrap=True, overflow="ellipsis")


def _call_line(call: ev.ToolProposed, mark: str) -> Text:
    arguments, what = call.arguments, describe(call)
    if call.tool == "run_command" and "command" in arguments:
        what = f"$ {arguments['command']}{' &' * (arguments.get('background') is True)}"
    elif call.tool in ("write_file", "edit_file") and "path" in arguments:  # a diff says the rest
        what = call_line(call.tool, {"path": arguments["path"]})
    return _row(f"{indent_of(call.step)}{mark} {one_line(what, 200)}")


def _last_rows(output: str, most: int, is_cut: bool) -> list[Text]:
    lines = output.rstrip().split("\n") if output.strip() else []
    if len(lines) > most + 1:
        count = "many" if is_cut else f"{len(lines) - most:,}"
        lines = [f"... {count} earlier lines", *lines[-most:]]
    return [_row(line[:500], "dim") for line in lines]


def _diff_line(line: str) -> Text:
    return Text(escape_controls(line), _DIFF.get(line[:1], ""), overflow="fold")


def _tasks(items: object) -> list[Text]:
    """Return the lines of a `todo` list, or none if another tool has that name."""
    lines = []
    for item in items if isinstance(items, list) else ():
        if not isinstance(item, dict) or "text" not in item:
            return []
        mark, style = _TASK_MARKS.get(str(item.get("status")), _TASK_MARKS["pending"])
        lines.append(_row(f"{mark} {one_line(str(item['text']), 200)}", style))
    return lines
