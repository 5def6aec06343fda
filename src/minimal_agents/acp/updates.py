"""Turns a session's events into what an editor shows: messages, tool calls, diffs and the plan."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acp import schema

from ..agents.plan import read_list
from ..contracts import events as ev
from ..contracts.messages import Image
from ..contracts.model import Delta, ReasoningDelta, Retrying, TextDelta
from ..contracts.text import fenced, redact
from ..log.variables import THINKING
from ..log.views import has_failed
from ..runtime.script_steps import describe

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
)

_KINDS: dict[str, Any] = {
    **dict.fromkeys(("read_file", "read_artifact", "query_database"), "read"),
    **dict.fromkeys(("list_files", "search"), "search"),
    **dict.fromkeys(("write_file", "edit_file"), "edit"),
    **dict.fromkeys(("run_command", "run_code"), "execute"),
    "fetch_url": "fetch",
}
# These become a thought, the answer, the plan and a question.
_NOT_SHOWN_AS_CALLS = ("Thought", "Finish", "todo", "ask_user")
_STATUSES: dict[str, Any] = {"in_progress": "in_progress", "done": "completed"}
_HUNK = re.compile(r"(?m)^@@ .*\n")
_TITLE = 120  # characters
_HOW_TO_REPLY = (
    "Reply `yes` to run it again, `no` to go on without it, or `resolve` and its result if it "
    "did happen."
)


class Translator:
    """Takes one session's events in order. A stored log reads the same as a live run."""

    def __init__(self, workspace: Path) -> None:
        self.workspace = workspace
        self.already_shown: set[int] = set()  # the seqs of inputs and questions that the user saw
        self._last = ""  # the step whose text the editor showed last, if nothing has followed it
        self._begin("", 0)

    def _begin(self, run: str, started: int) -> None:
        self._run, self._started = run, started
        self._plan_scope = self._said = self._diff = ""
        self._streamed: set[tuple[str, type]] = set()
        self._calls: dict[str, ev.ToolProposed] = {}  # those that have not finished, by step
        self._questions: dict[str, ev.HumanAsked] = {}
        self._plan: list[schema.PlanEntry] = []

    def updates(self, item: ev.Event | Delta) -> Iterator[Update]:
        """Yield what the editor must be told of the next event or delta."""
        match item:
            case TextDelta(is_answer=True):
                self._streamed.add((item.step, TextDelta))
                yield self._reply(item.text, item.step)
            case ReasoningDelta() if ev.parent_of(item.step) == self._run:  # others may interleave
                self._streamed.add((item.step, ReasoningDelta))
                yield self._thought(item.text, item.step)
            case Retrying():
                yield self._thought(f"Trying again in {item.delay:.1f} s: {item.reason}")
            case ev.ModelAsked():
                self._streamed -= {(item.step, TextDelta), (item.step, ReasoningDelta)}
                self._last = self._last and "earlier"
            case ev.ModelAnswered(needs_check=False):
                yield from self._model_answered(item)
            case ev.RunStarted():
                yield from self._unfinished_calls()
                self._begin(item.step, item.seq)
                yield from self._input(item, item.input)
            case ev.Steered():
                yield from self._input(item, item.text)
            case ev.ScopeOpened() if ev.parent_of(item.step) == self._run:
                yield from self._scope_opened(item)
            case ev.Noted(key=key, value=str(text)) if key == THINKING:
                yield self._thought(text)
            case ev.Noted(key="diff", value=str(text)):
                self._diff = text
            case ev.ToolProposed():
                self._calls[item.step] = item
                if item.tool not in _NOT_SHOWN_AS_CALLS:
                    self._last = ""
                    yield schema.ToolCallStart(status="pending", **self._described(item))
            case ev.ToolStarted() if self._calls[item.step].tool not in _NOT_SHOWN_AS_CALLS:
                call = self._calls[item.step]
                yield schema.ToolCallProgress(tool_call_id=_id(call), status="in_progress")
            case ev.ToolFinished():
                yield from self._tool_finished(item)
            case ev.HumanAsked() if item.kind != "approval":
                self._questions[item.step] = item
            case ev.HumanAnswered() if asked := self._questions.pop(item.step, None):
                if asked.seq not in self.already_shown:
                    yield self.question(asked)
                    words = item.result.text if item.result else item.text
                    yield from self._input(item, words or ("Yes" if item.approved else "No"))
            case ev.RunEnded() if item.status != "waiting":
                yield from self._run_ended(item)

    def message(self, text: str) -> Update:
        """Make a paragraph of its own in the agent's message."""
        return self._reply(text, "")

    def question(self, asked: ev.HumanAsked) -> Update:
        """Put a question that is answered in words."""
        self.already_shown.add(asked.seq)
        unknown = asked.kind == "unknown_outcome"
        details = [fenced(_details(asked)), _HOW_TO_REPLY] if unknown else [asked.preview]
        return self.message("\n\n".join([asked.question, *details]).strip())

    def permission(self, asked: ev.HumanAsked) -> schema.ToolCallUpdate:
        """Describe the call that a question is about, with all that the user needs to judge it."""
        calls = (self._calls.get(step) for step in ev.lineage(asked.step))
        if not (call := next((c for c in calls if c and c.tool == asked.tool), None)):
            content = [_content(fenced(_details(asked)))] * bool(asked.tool)
            return schema.ToolCallUpdate(
                tool_call_id=_id(asked), title=asked.question, kind="other", content=list(content)
            )
        details = self._diffs(call, asked.preview) or [_content(fenced(_details(asked)))]
        return schema.ToolCallUpdate(
            status="pending", content=[_content(asked.question), *details], **self._described(call)
        )

    # Text

    def _reply(self, text: str, step: str) -> Update:
        """An editor joins chunks, and what was sent cannot be taken back. So add a blank line."""
        goes_on = bool(step) and self._last == f"reply {step}"
        gap = "\n\n" if self._last and not goes_on else ""
        self._said = self._said + text if goes_on else text
        self._last = f"reply {step}"
        return schema.AgentMessageChunk(content=_text(gap + text))

    def _thought(self, text: str, step: str = "") -> Update:
        gap = "\n\n" if self._last and not (step and self._last == f"thought {step}") else ""
        self._last = f"thought {step}"
        return schema.AgentThoughtChunk(content=_text(gap + text))

    def _input(self, event: ev.Event, text: str) -> Iterator[Update]:
        self._last = ""
        if getattr(event, "notice", None):  # from background work, and not from the user
            yield self._thought(text)
        elif event.seq not in self.already_shown:
            yield schema.UserMessageChunk(content=_text(text))
            for image in getattr(event, "images", ()):
                yield schema.UserMessageChunk(content=_picture(image))

    def _model_answered(self, event: ev.ModelAnswered) -> Iterator[Update]:
        reply, step = event.response, event.step
        if reply.reasoning and (step, ReasoningDelta) not in self._streamed:
            yield self._thought(reply.reasoning, step)
        remark = reply.content and reply.tool_calls and ev.parent_of(step) == self._run
        if remark and (step, TextDelta) not in self._streamed:  # the answer comes with `run_ended`
            yield self._reply(reply.content, step)
        if ev.parent_of(step) == self._plan_scope:
            steps = read_list(reply.content, "steps") or read_list(reply.content, "items")
            self._plan = [_entry(text, "pending") for text in steps]
            if self._plan:
                yield schema.AgentPlanUpdate(entries=self._plan)

    def _run_ended(self, event: ev.RunEnded) -> Iterator[Update]:
        yield from self._unfinished_calls()
        text = event.partial if event.status == "cancelled" else event.text
        if event.status == "failed":
            if self._started not in self.already_shown:  # else the prompt's reply is this error
                yield self.message(f"Error: {text}")
        elif text.strip() not in ("", self._said.strip()):
            yield self.message(text)

    # The plan

    def _scope_opened(self, scope: ev.ScopeOpened) -> Iterator[Update]:
        """The plan agents open the scope "plan", then one for each step, and then "summary"."""
        if not self._plan_scope and scope.name == "plan":
            self._plan_scope = scope.step
        elif self._plan_scope:
            done = [_entry(e.content, "done") for e in self._plan if e.status != "pending"]
            rest = self._plan[len(done) :]
            if rest and rest[0].content == scope.name:
                self._plan = [*done, _entry(scope.name, "in_progress"), *rest[1:]]
            elif scope.name == "summary":  # steps beyond the agent's limit were never begun
                self._plan = done
            if self._plan:
                yield schema.AgentPlanUpdate(entries=self._plan)

    # Tool calls

    def _described(self, call: ev.ToolProposed) -> dict[str, Any]:
        kind, arguments = _KINDS.get(call.tool, "other"), call.arguments
        path = arguments.get("path") if kind in ("read", "edit") else None
        shown = {"path": path} if path else arguments
        title = f"{call.tool}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
        described = {
            "tool_call_id": _id(call),
            "title": title if len(title) <= _TITLE else f"{title[: _TITLE - 3]}...",
            "kind": kind,
            "raw_input": arguments,
        }
        if isinstance(path, str):
            described["locations"] = [schema.ToolCallLocation(path=str(self.workspace / path))]
        return described

    def _tool_finished(self, event: ev.ToolFinished) -> Iterator[Update]:
        call, result = self._calls.pop(event.step), event.response
        if call.tool not in _NOT_SHOWN_AS_CALLS:
            diffs = self._diffs(call, self._diff) if result.ok else []
            content = diffs or [_content(fenced(result.text))]
            content += [schema.ContentToolCallContent(content=_picture(i)) for i in result.images]
            status: Any = "failed" if has_failed(event) else "completed"
            yield schema.ToolCallProgress(tool_call_id=_id(call), status=status, content=content)
            if diffs:
                self._diff = ""
        elif result.ok and call.tool == "Thought":
            yield self._thought(str(call.arguments.get("reasoning", "")))
        elif (
            result.ok and call.tool == "todo" and type(items := call.arguments.get("items")) is list
        ):
            items = [item if isinstance(item, dict) else {"text": item} for item in items]
            entries = [_entry(str(item.get("text")), str(item.get("status"))) for item in items]
            yield schema.AgentPlanUpdate(entries=entries)

    def _unfinished_calls(self) -> Iterator[Update]:
        for call in self._calls.values():
            if call.tool not in _NOT_SHOWN_AS_CALLS:
                yield schema.ToolCallProgress(tool_call_id=_id(call), status="failed")

    def _diffs(self, call: ev.ToolProposed, unified: str) -> list[Any]:
        """Split a file tool's unified diff into the old and the new text of each hunk."""
        header, *hunks = _HUNK.split(unified)
        if _KINDS.get(call.tool) != "edit" or not unified.endswith("\n"):  # or it was cut
            return []
        path = str(self.workspace / header.rpartition("\n+++ ")[2].removesuffix("\n"))

        def side(hunk: str, other: str) -> str:
            return "".join(f"{line[1:]}\n" for line in hunk.split("\n")[:-1] if line[:1] != other)

        is_new = header.startswith("--- /dev/null\n")
        return [
            schema.FileEditToolCallContent(
                path=path, old_text=None if is_new else side(hunk, "+"), new_text=side(hunk, "-")
            )
            for hunk in hunks
        ]


def _details(asked: ev.HumanAsked) -> str:
    """Return a call's preview or arguments, with characters that could hide a part spelt out."""
    text = asked.preview or json.dumps(asked.arguments, ensure_ascii=False, indent=2)
    listed = [describe(number, call) for number, call in enumerate(asked.calls, 1)]
    if not all(call in text for call in listed):  # the preview of a long list is a summary
        text = "\n".join([text, "", "All the calls:", *listed])
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _id(event: ev.Event) -> str:
    return f"call-{event.seq}"  # a step's key is used again after a rewind


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=redact(text))


def _picture(image: Image) -> schema.ImageContentBlock | schema.TextContentBlock:
    if inline := image.inline:
        return schema.ImageContentBlock(mime_type=inline[0], data=inline[1])
    return _text(image.marker)


def _content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=_text(text))


def _entry(text: str, status: str) -> schema.PlanEntry:
    status_there = _STATUSES.get(status, "pending")
    return schema.PlanEntry(content=text, priority="medium", status=status_there)
