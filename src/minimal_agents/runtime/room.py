"""Keeps a transcript's requests within the model's window. The log itself is never shortened."""

import contextlib
from functools import cached_property

from ..context import compaction
from ..context.projection import project
from ..context.tokens import Gauge, clip, estimate, estimate_messages, estimate_tools
from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.model import Model
from .asking import Prompt, ask_model, messages_after
from .menu import HAS_ARTIFACTS, with_pager
from .scope import Scope

COMPACT_NOW = "compact"  # a note: the user asked for it

_MOST_FOR_THE_REPLY = 8192
_LONGEST_NOTES = 2000
_ASSUMED_WINDOW = 32_000
_TAIL, _NOTES, _ENOUGH = 0.25, 0.15, 0.6  # shares of the room that the fixed parts leave


class Room:
    """The room for one request, which is about to be made at the step `key`."""

    def __init__(self, scope: Scope, key: str, prompt: Prompt, model: Model) -> None:
        self.scope, self.key, self.prompt, self.model = scope, key, prompt, model
        self.transcript = scope.state.transcript(scope.key, prompt.own)
        self.gauge: Gauge = self.transcript.memo.setdefault("gauge", Gauge())
        self.window: int | None = None
        given = scope.kit.limits.window  # what was learned under another setting does not bind
        self._learned = f"window {model.name}" + (f" within {given}" if given else "")
        self._left = f"room in {scope.key}"

    @cached_property
    def messages(self) -> list[Message]:
        return messages_after(self.scope, self.key, self.prompt)

    def size(self) -> int:
        fold, memo = self.transcript.fold, self.transcript.memo
        view = project(self.prompt.system, self.messages, fold, None if self.prompt.own else memo)
        return self.gauge.size(view, self.prompt.tools)

    async def make(self) -> None:
        """Compact if the request would not fit. With no known window, wait for an overflow."""
        scope = self.scope
        told = scope.kit.limits.window or await self.model.window()
        known = filter(None, (told, scope.state.notes.get(self._learned)))
        self.window = min(known, default=None)
        if scope.state.notes.get(COMPACT_NOW) and scope.parent is None:
            await self._compact(self.window or _ASSUMED_WINDOW, forced=True)
            scope.note(COMPACT_NOW, False)
        if self.window and self.size() > self._budget(self.window):
            await self._compact(self.window)
            self.size()  # so that the gauge has seen what is really sent
        # A result may take a quarter of this. More than half of what is left could not be shown.
        left = self.transcript.memo.get(self._left)
        scope.window = min(self.window, 2 * left) if self.window and left else self.window

    def learn_from(self, overflow: ModelError) -> None:
        """Either the window is smaller than we thought, or the request is larger."""
        size, window = self.size(), min(filter(None, (self.window, overflow.window)), default=None)
        if window is None or window != self.window:
            self.scope.note(self._learned, window or int(size * 0.9))
        if window and size <= self._budget(window):
            self.gauge.anchor(int(window * 1.1))

    def _budget(self, window: int) -> int:
        reply = self.prompt.options.get("max_tokens") or min(window // 6, _MOST_FOR_THE_REPLY)
        return window - min(int(reply), window // 2)

    async def _compact(self, window: int, forced: bool = False) -> None:
        """Log the mildest fold that leaves room to work. Raise if none fits."""
        scope, prompt, messages = self.scope, self.prompt, self.messages
        old = self.transcript.fold or ev.Compacted(0, 0)
        tools = with_pager(prompt.tools, {HAS_ARTIFACTS: True}) if prompt.pages else prompt.tools
        scale = max(self.gauge.scale, 1.0)
        limit = int(self._budget(window) / scale) - estimate_tools(tools)
        lasting = {tool.name for tool in scope.kit.tools(scope.state.notes) if tool.lasting}
        keep = compaction.essential(messages, {self._task, scope.state.run.started.input}, lasting)
        fixed = estimate(prompt.system) + estimate_messages(messages[i] for i in keep)
        if (room := limit - fixed) <= 0:
            raise self._give_up(window, keep)
        self.transcript.memo[self._left] = room

        def folded(summarised: int, shortened: int, summary: str) -> ev.Compacted:
            kept = sorted(i for i in keep if i < summarised)
            spared = sorted(i for i in keep if summarised <= i < shortened)
            return ev.Compacted(
                summarised, shortened, summary, kept, spared, prompt.own, step=self.key
            )

        def size(fold: ev.Compacted) -> int:
            return estimate_messages(project(prompt.system, messages, fold))

        start = max(compaction.tail_start(messages, 0 if forced else room * _TAIL), old.summarised)
        fold = folded(old.summarised, max(start, old.shortened), old.summary)
        unsummarised = set(range(old.summarised, start)) - keep
        if unsummarised and (forced or size(fold) > fixed + room * _ENOUGH):
            start, summary = await self._summarise(old, start, int(window * 0.6 / scale), room)
            fold = folded(start, max(start, old.shortened), summary)
        if size(fold) > limit:  # the latest step is too long by itself
            fold = folded(fold.summarised, len(messages), fold.summary)
            keep |= compaction.results_within(messages, fold.summarised, limit - size(fold))
            fold = folded(fold.summarised, len(messages), fold.summary)
        if size(fold) > limit:
            fold = folded(len(messages), len(messages), fold.summary or self._worded(""))
        if size(fold) > limit:
            raise self._give_up(window, keep)
        if size(fold) < size(old) or fold.summarised > old.summarised:
            scope.journal.add(fold)
            scope.note(HAS_ARTIFACTS, True)
            prompt.tools = tools

    @property
    def _task(self) -> str:
        asked = (m.content for m in reversed(self.messages) if m.role == "user")
        return self.prompt.task or next(asked, "")

    async def _summarise(
        self, old: ev.Compacted, upto: int, window: int, room: int
    ) -> tuple[int, str]:
        """The range is logged before the model is asked, so that a resume can use a paid reply."""
        scope, size = self.scope, min(int(room * _NOTES), _LONGEST_NOTES)
        steps, done = scope.state.run.steps, scope.state.run.summaries[self.key]
        plan, ask = f"{self.key}.{2 * done + 1}", f"{self.key}.{2 * done + 2}"
        if plan in steps and isinstance(planned := steps[plan].outcome, ev.Recorded):
            upto = planned.value
        else:
            scope.journal.add(ev.Recorded("summarise", upto, step=plan))
        record = self.messages[old.summarised : upto]
        reply = LLMResponse()
        if ask in steps and isinstance(answered := steps[ask].outcome, ev.ModelAnswered):
            reply = answered.response
        else:
            request = compaction.summary_request(self._task, old.summary, record, window, size)
            prompt = Prompt([Message("user", request)], own=True, closing=True)
            with contextlib.suppress(ModelError):
                inner = Scope(scope.journal, self.key, scope.kit, scope)
                reply = await ask_model(inner, ask, prompt, self.model)
        if reply.content.strip() and not (
            reply.tool_calls or reply.fault or reply.stop == "length"
        ):
            return upto, self._worded(clip(reply.content.strip(), size * 3 // 2))
        # The earlier notes stand, and everything can still be reread.
        earlier = clip(compaction.notes_of(old.summary), size)
        return upto, self._worded(
            f"{earlier}\n{compaction.digest(record[-10:], size // 2)}".strip()
        )

    def _worded(self, notes: str) -> str:
        files = {
            str(step.opened.arguments["path"]): None
            for step in self.scope.state.run.steps.values()
            if step.started and not step.started.reads_only
            if isinstance(step.opened, ev.ToolProposed) and "path" in step.opened.arguments
            if isinstance(step.outcome, ev.ToolFinished) and step.outcome.response.ok
        }
        steps = sum(message.role == "tool" for message in self.messages)
        return compaction.summary(notes, steps, list(files))

    def _give_up(self, window: int, keep: set[int]) -> ModelError:
        if self.scope.state.notes.get(self._learned):  # the server may be enlarged before a resume
            self.scope.note(self._learned, None)
        return ModelError(self._too_big(window, keep), "overflow")

    def _too_big(self, window: int, keep: set[int]) -> str:
        def of(*roles: str) -> int:
            return estimate_messages(m for i in keep if (m := self.messages[i]).role in roles)

        parts = {
            "the system prompt": estimate(self.prompt.system) + of("system"),
            "the tool definitions": estimate_tools(self.prompt.tools),
            "the request": of("user"),
            "the active skills": of("assistant", "tool"),
        }
        listed = ", ".join(f"{name} {size:,}" for name, size in parts.items() if size)
        return (
            f"What cannot be compacted leaves no room in a window of {window:,} tokens (estimates: "
            f"{listed}). Shorten {max(parts, key=parts.__getitem__)}, or use a larger window."
        )
