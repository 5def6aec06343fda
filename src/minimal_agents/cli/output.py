"""Terminal output, and events as lines. Answers go to stdout, and everything else to stderr."""

import contextlib
import json
import os
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from ..contracts import events as ev
from ..contracts.errors import AgentError
from ..contracts.messages import Usage
from ..contracts.model import Delta, Retrying
from ..contracts.result import Result
from ..contracts.text import NOT_FROM_USER, as_text, call_line, redact
from ..log.views import has_failed, text_of
from ..runtime.tool_call import STEERED

if TYPE_CHECKING:
    from ..core import Session
    from ..log.state import RunState

# Control characters and direction overrides, with which a file or a model could redraw the screen.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIFF_LINES, _OUTPUT_LINES = 40, 200
_HINT = re.compile(r"\[[^\[].* .*\.]")  # a sentence that the tool adds after a command's output
SKIPPED = "skipped, because of your message"

_reserved: list[TextIO] = []


def answers() -> TextIO:
    """Return the command's real stdout, even while `stdout_reserved` redirects it."""
    return _reserved[-1] if _reserved else sys.stdout


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Within the block, what a tool or a program that it starts prints goes to stderr."""
    with contextlib.ExitStack() as stack:
        given = sys.stdout
        if sys.stdout is sys.__stdout__ and sys.stdout and sys.stderr:
            given.flush()
            copy, encoding = os.dup(1), given.encoding
            given = stack.enter_context(open(copy, "w", encoding=encoding, errors=given.errors))
            stack.callback(os.dup2, copy, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        _reserved.append(given)
        stack.callback(_reserved.pop)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def escape_controls(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int = 100) -> str:
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width else line[: width - 3] + "..."


def say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(escape_controls(text), file=answers(), flush=bool(_reserved))


def print_json(value: Any, indent: int | None = None) -> None:
    utf8 = (answers().encoding or "").lower() == "utf-8"
    text = json.dumps(value, ensure_ascii=not utf8, indent=indent)
    print(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text), file=answers())


def print_result(arguments: Namespace, data: Any, text: str) -> None:
    """Print `data` if the command was given --json, and otherwise `text`, if there is any."""
    if arguments.json:
        print_json(msgspec.to_builtins(data))
    elif text:
        print_text(text)


def report_error(error: AgentError, arguments: Namespace) -> None:
    text = redact(str(error))
    say(f"Error: {text}")
    if arguments.json and arguments.command.startswith("run:"):
        print_json(Result("failed", text, arguments.session or "", Usage()).to_dict())


def _code_of(finished: ev.ToolFinished) -> str:
    code = "failed" if has_failed(finished) else "ok"
    return str((finished.response.error_info or {}).get("code", code))


def first_lines(text: str, most: int) -> list[str]:
    lines = text.rstrip("\n").split("\n")
    if len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"... {len(lines) - most:,} more lines"]


def diff_lines(diff: str) -> list[str]:
    """Return the start of one file's diff, without the lines that name the file."""
    return [line[:500] for line in first_lines(diff[max(diff.find("@@"), 0) :], _DIFF_LINES)]


def question_of(asked: ev.HumanAsked) -> str:
    detail = asked.preview or (asked.tool and call_line(asked.tool, asked.arguments))
    return f"{asked.question}\n{detail}".rstrip()


def every_call_in(asked: ev.HumanAsked) -> str:
    """List the calls of a script that a question covers, with nothing left out."""
    return "\n".join(
        f"{number}. {call_line(call.tool, call.arguments)}\n{call.preview}".rstrip()
        for number, call in enumerate(asked.calls, 1)
    )


def describe_usage(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    cost = f", cost {usage.cost:.4f}" if usage.cost else ""
    return f"{usage.total_tokens:,} tokens{cached}{cost}"


def describe(event: ev.Event) -> str:
    match event:
        case ev.RunStarted() | ev.Steered() if event.notice:
            return notice_of(event)
        case ev.RunStarted():
            who = "script" if event.is_script else "background call" if event.call else "user"
            return f"{who}: {event.input}"
        case ev.RunResumed():
            return "resumed"
        case ev.RunEnded():
            return f"{event.status}: {event.text}"
        case ev.ScopeOpened():
            return f"scope: {event.name}"
        case ev.MenuDefined():
            return f"tools: {', '.join(tool.name for tool in event.tools)}"
        case ev.ModelAsked():
            return f"ask {event.model}"
        case ev.ModelAnswered(response=reply):
            said = reply.content or f"wants {', '.join(call.name for call in reply.tool_calls)}"
            return f"model ({reply.usage.input_tokens} in, {reply.usage.output_tokens} out): {said}"
        case ev.ModelFailed():
            return f"model failed: {event.message}"
        case ev.ModelChanged():
            return f"the model changed from {event.was} to {event.now}"
        case ev.Compacted():
            return f"compacted: {event.summarised} messages summarised, old results put away"
        case ev.Decided():
            return f"decided: {event.decision}"
        case ev.ToolProposed():
            return call_line(event.tool, event.arguments)
        case ev.ToolJudged():
            return f"{event.action}: {event.rule}"
        case ev.ToolStarted():
            return "started"
        case ev.ToolFinished(response=result):
            found = " (found by reconcile, not run again)" * event.reconciled
            return f"{_code_of(event)}{found}: {result.text}"
        case ev.HumanAsked():
            return f"asked a person: {event.question}"
        case ev.HumanAnswered():
            verb = "resolved" if event.result else "approved" if event.approved else "denied"
            said = event.result.text if event.result else event.text
            return verb + f" by {event.by}" * bool(event.by) + f": {said}" * bool(said)
        case ev.Steered():
            return f"user, during the run: {event.text}"
        case ev.Checked():
            return f"check {event.name}: {event.verdict} {event.message}"
        case ev.WaitStarted():
            return f"waits for the signal {event.signal}" if event.signal else "sleeps"
        case ev.WaitEnded():
            return f"got the signal: {as_text(event.value)}" if event.key else "its time has come"
        case ev.Recorded():
            return f"recorded {event.name}: {as_text(event.value)}"
        case ev.Noted():
            return f"noted {event.key}: {as_text(event.value)}"
        case ev.LimitReached():
            return f"reached {event.reason}"
        case ev.Forked():
            return f"forked from {event.parent}"
        case ev.Rewound():
            return f"rewound to event {event.to}"
    return event.type


def indent_of(step: str) -> str:
    return "  " * (step.count(".") // 2)


def heading_of(scope: ev.ScopeOpened) -> str:
    if scope.name in ("thinking", "arguments"):  # `routed` opens these for nearly every message
        return ""
    return f"{indent_of(ev.parent_of(scope.step))}# {one_line(scope.name, 200)}"


def notice_of(message: ev.RunStarted | ev.Steered) -> str:
    """Return a notice about background work, without the words that are for the model."""
    text = message.text if isinstance(message, ev.Steered) else message.input
    text = text.removeprefix(f"{NOT_FROM_USER} ")
    return one_line(text.removesuffix(" The job tool gives its output."), 200)


def is_skipped(finished: ev.ToolFinished) -> bool:
    """Whether a call was not run because the person steered the turn."""
    return finished.response.text == STEERED.text


def is_rehearsed(step: str) -> bool:
    return ":rehearsal." in step


def split_hints(output: str) -> tuple[str, list[str]]:
    """Return a command's output, and the hints after it, which are shown whole."""
    lines, hints = output.rstrip().split("\n"), list[str]()
    while lines and len(hints) < 3 and len(lines[-1]) < 500 and _HINT.fullmatch(lines[-1]):
        hints.insert(0, lines.pop())
    return "\n".join(lines), hints


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def summary_of(tool: str, finished: ev.ToolFinished) -> str:
    """Return a result for the person: its size, if its text is laid out for the model."""
    text, data = text_of(finished), finished.response.data
    if not finished.response.ok:
        return text
    if tool == "query_database" and isinstance(data.get("row_count"), int):
        return _count(data["row_count"], "row") + ", and there are more" * ("note" in data)
    if tool == "query_database" and finished.artifact:
        return "a long result"
    if tool == "save_query":
        return text.partition(" and a header, and starts: ")[0]
    if tool != "read_file" or finished.response.images:
        return text
    if text.startswith("[Tables for query_database]\n"):
        tables = re.findall(r"(?m)^.*\), ([\d,]+) rows$", text.partition("[The file's text]")[0])
        rows = sum(int(size.replace(",", "")) for size in tables)
        return f"{_count(len(tables), 'table')}, {_count(rows, 'row')}"
    if part := re.search(r"(?m)^\[Lines (\d+-\d+ of \d+)", text):
        return f"lines {part[1]}"
    text = re.sub(r"\s*\[Encoding: .*]\Z", "", text).rstrip("\n")
    is_counted = "\n" in text or text.startswith("1|")
    return _count(text.count("\n") + 1, "line") if is_counted else text


class Remarks:
    """Collects lines to show after a call or before a question: rehearsed reads, and file notes."""

    def __init__(self) -> None:
        self._reads = 0
        self._notes: list[str] = []
        self._seen: set[str] = set()

    def after(self, event: ev.Event | Delta) -> list[str]:
        if isinstance(event, ev.ToolFinished):
            self._add(event.response.data.get("file_notes"))
        match event:
            case ev.Noted(key="file_notes"):
                self._add(event.value)
            case ev.ToolFinished() if is_rehearsed(event.step):
                self._reads += 1
            case ev.ToolFinished() | ev.HumanAsked() | ev.RunEnded():
                reads = f"A rehearsal of the script made {_count(self._reads, 'read')}."
                lines = [reads] * bool(self._reads) + self._notes
                self._reads, self._notes = 0, []
                return lines
        return []

    def _add(self, notes: object) -> None:
        """Keep the notes about whole tables. Those about a column are for the model's SQL."""
        for note in map(str, notes if isinstance(notes, list) else ()):
            if re.match(r"\w+: ", note) and note not in self._seen:
                self._seen.add(note)
                self._notes.append(note)


class Progress:
    """Prints a session's progress as plain lines: calls, what commands print, and diffs."""

    def __init__(self, earlier: "RunState | None" = None) -> None:
        self._steps: dict[str, str] = {}  # of the running calls, by idempotency key
        self._printed: Counter[str] = Counter()  # lines of output, by step
        self._asked: set[str] = set()  # the steps whose diff a question has shown
        self._tools = {  # of the proposed calls, by step
            key: step.opened.tool
            for key, step in (earlier.steps if earlier else {}).items()
            if isinstance(step.opened, ev.ToolProposed)
        }
        self._diff, self._remarks = "", Remarks()

    def show(self, event: ev.Event | Delta) -> None:
        indent = indent_of(event.step)
        if isinstance(event, ev.ToolStarted):
            self._steps[event.idempotency_key] = event.step
        if not is_rehearsed(event.step):
            self._show(event, indent)
        for line in self._remarks.after(event):
            say(f"{indent}  {line}")

    def _show(self, event: ev.Event | Delta, indent: str) -> None:
        match event:
            case ev.ScopeOpened() if heading := heading_of(event):
                say(heading)
            case ev.ToolProposed():
                self._tools[event.step] = event.tool
                say(f"{indent}> {one_line(describe(event), 200)}")
            case ev.HumanAnswered():
                self._asked.add(event.step)
            case ev.ToolStarted() if event.approved_in:
                self._asked.add(event.step)
            case ev.Noted(key="diff"):
                self._diff = str(event.value)
            case ev.ToolFinished():
                self._finish(event, indent)
            case ev.LimitReached() | ev.ModelChanged() | ev.Compacted():
                say(f"{indent}  {one_line(describe(event))}")
            case Retrying():
                say(f"{indent}Trying again in {event.delay:.1f} s: {one_line(event.reason, 200)}")

    def show_output(self, key: str, text: str) -> None:
        if is_rehearsed(step := self._steps.get(key, "")):
            return
        before, lines = self._printed[step], text.removesuffix("\n").split("\n")
        self._printed[step] += len(lines)
        for line in lines[: max(_OUTPUT_LINES - before, 0)]:
            say(f"{indent_of(step)}  | {redact(line)[:500]}")

    def _finish(self, event: ev.ToolFinished, indent: str) -> None:
        printed, tool = self._printed.pop(event.step, 0), self._tools.pop(event.step, "")
        text, hints = summary_of(tool, event), list[str]()
        if printed or tool in ("run_command", "job"):
            text, hints = split_hints(text)
        if printed > _OUTPUT_LINES:
            say(f"{indent}  | ... {printed - _OUTPUT_LINES:,} more lines")
        text = text.partition("\n")[0] if printed else text
        line = one_line(f"{_code_of(event)}: {text}", 100 if event.response.ok else 300)
        for shown in (SKIPPED if is_skipped(event) else line, *hints):
            say(f"{indent}  {shown}")
        if self._diff and event.step not in self._asked:
            say("\n".join(f"{indent}  {line}" for line in diff_lines(self._diff)))
        self._diff = ""


@contextlib.contextmanager
def showing_progress(session: "Session") -> Iterator[None]:
    """Print progress within the block. At its end, stop the session's jobs and say so."""
    from ..core.session import runner_of
    from ..tools.builtin.shell.command import watch_output
    from ..tools.builtin.shell.jobs import stop_jobs

    progress = Progress(runner_of(session).state().run)

    def show(event: ev.Event | Delta) -> None:
        if isinstance(event, ev.RunStarted | ev.Steered) and event.notice:
            say(notice_of(event))
        progress.show(event)

    try:
        with session.watch(show), watch_output(session.id, progress.show_output):
            yield
    finally:
        for sentence in stop_jobs(session.id):
            say(sentence)
