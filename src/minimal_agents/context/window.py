"""Fits a request into the model's context window. The log itself is never shortened.

Every size here is computed from the log, so a resumed run compacts as an unbroken one would.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.tools import ToolSpec
from ..log.state import State
from ..log.transcript import SentRequest
from . import compaction
from .builder import Prompt, RequestBuilder, difference, project
from .tokens import TokenCounter, clip, estimate, estimate_messages, estimate_tools
from .tool_selection import with_read_artifact

ASSUMED_WINDOW = 32_000
_MOST_FOR_THE_REPLY = 8192
_LONGEST_SUMMARY = 2000
# Shares of the free tokens, which are those that the essential messages leave.
_FOR_THE_TAIL, _FOR_THE_SUMMARY, _SMALL_ENOUGH = 0.25, 0.15, 0.6

# Given a position and a function that writes the request to summarise up to one, it returns the
# position that was really used and the model's reply.
Summarise = Callable[[int, Callable[[int], str]], Awaitable[tuple[int, LLMResponse]]]


class _Scale(NamedTuple):
    ratio: float = 1.0  # real tokens for each estimated one
    measured: int = 0  # the estimate of the request that gave this ratio

    def apply(self, estimated: int) -> int:
        """Only the part that the server has measured may be scaled down."""
        seen = min(estimated, self.measured)
        return int(seen * self.ratio + (estimated - seen) * max(self.ratio, 1.0))


@dataclass
class ContextWindow:
    """A window of `tokens` tokens, and the request that step `key` puts into it."""

    tokens: int
    state: State
    builder: RequestBuilder
    key: str
    prompt: Prompt
    lasting: Callable[[], Collection[str]]  # names the tools whose results are never summarised

    def __post_init__(self) -> None:
        self._transcript = self.state.transcript(ev.parent_of(self.key), self.prompt.replaces)
        self._cache = self.builder.cache(self._transcript)
        measured = self._transcript.measured
        self._calling = measured.calling if measured else "native"
        reply = self.prompt.options.get("max_tokens") or min(self.tokens // 6, _MOST_FOR_THE_REPLY)
        self._for_input = self.tokens - min(int(reply), self.tokens // 2)

    def fits(self) -> bool:
        """Whether the request leaves enough tokens for the reply."""
        return self._latest_scale.apply(self.estimate()) <= self._for_input

    def estimate(self) -> int:
        """Return our own estimate of the request, not corrected by what the server reports."""
        cache = None if self.prompt.replaces else self._cache
        messages = project(self.prompt.system, self._messages, self._transcript.compaction, cache)
        return self._count(messages, self.prompt.tools)

    def size(self) -> int:
        """Return the estimate, corrected by the size that the server last reported."""
        return self._scale(self._transcript.measured, None).apply(self.estimate())

    def for_results(self) -> int:
        """Return the tokens of which one tool result may take a quarter.

        Once a scope has been compacted, a result of over half its free tokens could not be shown.
        """
        done = self._transcript.compaction
        if not done or ev.parent_of(done.step) != ev.parent_of(self.key):
            return self.tokens
        messages = self._transcript.messages
        limit = self._limit(self._scale(*self._transcript.compacted_by))
        free = limit - self._fixed(messages, self._essential(messages))
        return min(self.tokens, 2 * free) if free > 0 else self.tokens

    async def compact(self, summarise: Summarise, forced: bool = False) -> ev.Compacted | None:
        """Compact the transcript as little as the window allows. Raise if nothing makes it fit.

        Old results are replaced by references first. If that frees too little, a summary replaces
        the old messages. None means that nothing can be gained.
        """
        prompt, messages = self.prompt, self._messages
        old = self._transcript.compaction or ev.Compacted(0, 0)
        limit, keep = self._limit(self._latest_scale), self._essential(messages)
        fixed = self._fixed(messages, keep)
        if (free := limit - fixed) <= 0:
            raise self._too_big(keep)

        def plan(summarised: int, shortened: int, summary: str) -> ev.Compacted:
            kept = sorted(i for i in keep if i < summarised)
            spared = sorted(i for i in keep if summarised <= i < shortened)
            return ev.Compacted(
                summarised, shortened, summary, kept, spared, prompt.replaces, step=self.key
            )

        def size(event: ev.Compacted) -> int:
            return estimate_messages(project(prompt.system, messages, event))

        tail = compaction.tail_start(messages, 0 if forced else free * _FOR_THE_TAIL)
        start = max(tail, old.summarised)
        new = plan(old.summarised, max(start, old.shortened), old.summary)
        unsummarised = set(range(old.summarised, start)) - keep
        if unsummarised and (forced or size(new) > fixed + free * _SMALL_ENOUGH):
            start, summary = await self._summary(summarise, old, start, free)
            new = plan(start, max(start, old.shortened), summary)
        if size(new) > limit:  # the latest turn is too long by itself
            new = plan(new.summarised, len(messages), new.summary)
            keep |= compaction.results_within(messages, new.summarised, limit - size(new))
            new = plan(new.summarised, len(messages), new.summary)
        if size(new) > limit:
            new = plan(len(messages), len(messages), new.summary or self._with_heading(""))
        if size(new) > limit:
            raise self._too_big(keep)
        return new if size(new) < size(old) or new.summarised > old.summarised else None

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        """The request's tools after a compaction."""
        prompt = self.prompt
        return with_read_artifact(prompt.tools) if prompt.may_add_tools else prompt.tools

    # Sizes

    @cached_property
    def _messages(self) -> list[Message]:
        """The transcript as it will be once the request is logged."""
        keep, added = difference(self.state, self._transcript, self.key, self.prompt)
        return [*self._transcript.messages[:keep], *added]

    def _count(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
        self._cache.counter = self._cache.counter or TokenCounter()
        return self._cache.counter.count(messages, tools, self._calling)

    def _estimate_of(self, sent: SentRequest) -> int:
        known = self._cache.estimates
        count = next((count for other, count in known if other is sent), None)
        if count is None:
            messages = self._transcript.messages[: sent.length]
            visible = project(sent.system, messages, sent.compaction, self._cache)
            count = self._count(visible, self.state.menus[sent.menu])
        known[:] = *[entry for entry in known if entry[0] is not sent][-4:], (sent, count)
        return count

    def _scale(self, measured: SentRequest | None, overflowed: SentRequest | None) -> _Scale:
        """Compare our estimates of earlier requests with what the server said about them."""
        scale = _Scale()
        if measured:
            estimated = self._estimate_of(measured)
            if measured.tokens > estimated * 0.3 > 0:  # with far fewer, the server dropped input
                scale = _Scale(measured.tokens / estimated, estimated)
        if overflowed:
            estimated = self._estimate_of(overflowed)
            if 0 < scale.apply(estimated) <= self._for_input:  # it seemed to fit, so it was larger
                scale = _Scale(int(self.tokens * 1.1) / estimated, estimated)
        return scale

    @cached_property
    def _latest_scale(self) -> _Scale:
        return self._scale(self._transcript.measured, self._transcript.overflowed)

    def _limit(self, scale: _Scale) -> int:
        """Return the estimated tokens that the messages may take."""
        return int(self._for_input / max(scale.ratio, 1.0)) - estimate_tools(
            self.tools, self._calling
        )

    def _essential(self, messages: Sequence[Message]) -> set[int]:
        """Return the positions of the essential messages, among those that are not summarised."""
        done = self._transcript.compaction or ev.Compacted(0, 0)
        positions = [i for i in done.kept if i < len(messages)]
        positions += range(done.summarised, len(messages))
        tasks, visible = (
            {self._task, self.state.run.started.input},
            [messages[i] for i in positions],
        )
        return {positions[i] for i in compaction.essential(visible, tasks, self.lasting())}

    def _fixed(self, messages: Sequence[Message], keep: set[int]) -> int:
        return estimate(self.prompt.system) + estimate_messages(messages[i] for i in keep)

    # Summaries

    @property
    def _task(self) -> str:
        if self.prompt.task:
            return self.prompt.task
        return next((m.content for m in reversed(self._messages) if m.role == "user"), "")

    async def _summary(
        self, summarise: Summarise, old: ev.Compacted, upto: int, free: int
    ) -> tuple[int, str]:
        size = min(int(free * _FOR_THE_SUMMARY), _LONGEST_SUMMARY)
        tokens = int(self.tokens * 0.6 / max(self._latest_scale.ratio, 1.0))

        def request(upto: int) -> str:
            record = self._messages[old.summarised : upto]
            return compaction.summary_request(self._task, old.summary, record, tokens, size)

        upto, reply = await summarise(upto, request)
        if (text := reply.content.strip()) and not (
            reply.tool_calls or reply.fault or reply.stop == "length"
        ):
            return upto, self._with_heading(clip(text, size * 3 // 2))
        # With no usable summary the earlier one stays, and the model can still read the history.
        earlier = clip(compaction.summary_body(old.summary), size)
        latest = compaction.digest(self._messages[old.summarised : upto][-10:], size // 2)
        return upto, self._with_heading(f"{earlier}\n{latest}".strip())

    def _with_heading(self, body: str) -> str:
        files = {
            str(step.opened.arguments["path"]): None
            for step in self.state.run.steps.values()
            if step.started and not step.started.reads_only
            if isinstance(step.opened, ev.ToolProposed) and "path" in step.opened.arguments
            if isinstance(step.ended, ev.ToolFinished) and step.ended.response.ok
        }
        steps = sum(message.role == "tool" for message in self._messages)
        return compaction.summary(body, steps, list(files))

    def _too_big(self, keep: set[int]) -> ModelError:
        def of(*roles: str) -> int:
            return estimate_messages(m for i in keep if (m := self._messages[i]).role in roles)

        parts = {
            "the system prompt": estimate(self.prompt.system) + of("system"),
            "the tool definitions": estimate_tools(self.prompt.tools, self._calling),
            "the request": of("user"),
            "the active skills": of("assistant", "tool"),
        }
        listed = ", ".join(f"{name} {size:,}" for name, size in parts.items() if size)
        return ModelError(
            f"What cannot be compacted leaves no room in a window of {self.tokens:,} tokens "
            f"(estimates: {listed}). Shorten {max(parts, key=parts.__getitem__)}, or use a larger "
            "window.",
            "overflow",
        )
