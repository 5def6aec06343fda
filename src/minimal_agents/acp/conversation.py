"""One session that is open in an editor: its turns, its questions, and cancelling."""

import asyncio
import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import acp
from acp import schema

from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy
from ..contracts.messages import Image
from ..contracts.model import Delta
from ..contracts.text import NO, YES, as_data
from ..core import Session
from ..core.session import runner_of
from ..permission.policy import Mode
from ..runtime.answers import Answer
from ..runtime.commands import Resume, Start
from ..runtime.waits import describe_waits
from ..runtime.worker import POLL_SECONDS
from ..stores.nonblocking import off_loop
from ..tools.results import to_response
from .updates import Translator, Update

_GRACE_SECONDS = 5  # for the step in flight, when the editor closes
_AFTER_LOAD_SECONDS = 0.1  # an editor may ignore a session until it has the reply to its load
_STOP_REASONS: dict[str, Any] = {"limit": "max_turn_requests", "refused": "refusal"}
_NOT_TAKEN = "Your last message was not taken. Send it again later."
_FIRST_WORD = re.compile(r"(?s)(\w*)[\s,.!:;，。！：]*(.*)")


@dataclass(frozen=True)
class Opened:
    """A session whose agent is loaded."""

    session: Session
    workspace: Path
    mode: Mode
    set_mode: Callable[[Mode], None]  # it holds from the next time that the session is advanced
    warnings: Sequence[str] = ()


class Conversation:
    """Drives one session for an editor. At most one task, the turn, advances it."""

    def __init__(self, client: acp.Client, opened: Opened) -> None:
        self._client, self._session, self._set_mode = client, opened.session, opened.set_mode
        self._runner = runner_of(opened.session)
        self.id, self.workspace, self.mode = opened.session.id, opened.workspace, opened.mode
        self._warnings = list(opened.warnings)
        self._translator, self._seen = Translator(opened.workspace), 0
        # Events for the turn to show. None makes it look at the flags and at its tasks again.
        self._queue: asyncio.Queue[ev.Event | Delta | None] = asyncio.Queue()
        self._turn: asyncio.Task[None] | None = None
        self._prompting = self._closing = False
        self._cancelled = False  # the turn that is under way must stop
        self._prompt_cancelled = False  # and so must the latest prompt, which may wait for it

    # What the editor asks for

    async def load(self) -> None:
        """Show the history. If the run waits, go on with it, which asks its question again."""
        await self._catch_up()
        state = await self._runner.refresh()
        asked = next(iter(state.run.pending), None)
        if asked and asked.kind != "approval":  # as history: some clients load for each prompt
            await self._send([self._translator.question(asked)])
        elif state.run.is_waiting:
            self._turn = asyncio.create_task(self._go_on_after_load())
        elif state.is_open:
            await self._say("This run has not finished. Send a message to go on from here.")

    async def prompt(self, text: str, images: Sequence[Image]) -> schema.PromptResponse:
        """Take a message, and return once its run has ended or needs a typed reply."""
        if self._prompting:
            raise SessionBusy("This session is still working on a message. Wait, or cancel it.")
        self._prompting, self._prompt_cancelled = True, False
        shown = set(self._translator.already_shown)  # a later question is not what this answers
        try:
            self._turn = asyncio.create_task(self._take(text, images, self._turn, shown))
            await asyncio.shield(self._turn)
        finally:
            self._prompting = False
        run = (await self._runner.refresh()).run
        ended, dismissed = run.ended, run.pending and run.pending[0].kind == "approval"
        if self._cancelled or dismissed or not ended or ended.status == "cancelled":
            return schema.PromptResponse(stop_reason="cancelled")
        if ended.status == "failed":
            raise AgentError(ended.text)
        return schema.PromptResponse(stop_reason=_STOP_REASONS.get(ended.status, "end_turn"))

    async def cancel(self) -> None:
        """Stop the run, or withdraw its question."""
        self._cancelled = self._prompt_cancelled = True
        self._queue.put_nowait(None)
        if not self._turn or self._turn.done():
            self._turn = asyncio.create_task(self._go_on_unprompted())

    async def set_mode(self, mode: Mode) -> None:
        """A run that is under way has the new mode from its next step on."""
        await off_loop(self._set_mode, mode)
        self.mode = mode
        self._queue.put_nowait(None)

    async def close(self) -> None:
        """Leave the run as it is, so that a later load can go on with it."""
        self._closing = True
        self._queue.put_nowait(None)
        if self._turn:
            await asyncio.wait([self._turn], timeout=_GRACE_SECONDS)

    # A turn

    async def _go_on_after_load(self) -> None:
        await asyncio.sleep(_AFTER_LOAD_SECONDS)
        await self._go_on_unprompted()

    async def _go_on_unprompted(self) -> None:
        try:
            await self._go_on()
        except AgentError as error:  # there is no request to answer with it
            await self._say(f"Error: {error}")

    async def _take(
        self,
        text: str,
        images: Sequence[Image],
        earlier: asyncio.Task[None] | None,
        shown: set[int],
    ) -> None:
        if earlier:
            await asyncio.wait([earlier])
        self._cancelled = self._prompt_cancelled
        if self._cancelled:
            return await self._go_on()
        await self._catch_up()
        state = await self._runner.refresh()
        if (asked := next(iter(state.run.pending), None)) and asked.kind != "approval":
            if asked.seq in shown and not await self._runner.has_work():
                if images:
                    raise ConfigError("The answer to a question cannot hold a picture.")
                await self._reply_to(asked, text)
                return await self._go_on()
            if asked.seq in self._translator.already_shown - shown:
                return await self._say(_NOT_TAKEN)
        if state.run.is_waiting or (not state.is_open and await self._runner.has_work()):
            await self._go_on()  # earlier work comes first
            if (await self._runner.refresh()).run.is_waiting or self._cancelled:
                return await self._say(_NOT_TAKEN)
        if self._cancelled or self._closing:
            return None
        start = Start(text, {"images": images} if images else {}, previous="interrupted")
        self._translator.already_shown.add((await self._runner.submit(start)).seq)
        await self._catch_up()
        while self._warnings:
            await self._say(f"Warning: {self._warnings.pop(0)}")
        return await self._go_on()

    async def _go_on(self) -> None:
        """Advance the session until its run ends, or until only the next prompt can help."""
        told = ""
        while not self._closing:
            if self._cancelled:
                await self._runner.submit_cancel()
                return await self._catch_up()
            has_work, state = await self._runner.has_work(), await self._runner.refresh()
            await self._catch_up()
            asked = next(iter(state.run.pending), None)
            if has_work:
                await self._advance()
            elif not state.run.is_waiting:
                return None
            elif asked and asked.kind != "approval":
                # An unknown outcome is put in words too, since many clients press "allow" unseen.
                return await self._send([self._translator.question(asked)])
            elif asked:
                if not await self._ask(asked, "Allow", "Deny") and not self._cancelled:
                    return None
            else:
                if told != (told := describe_waits(state.run)):
                    await self._say(told)
                await self._first(self._changed())
        return None

    async def _advance(self) -> None:
        """Run the agent, and show its events. To change the mode or close, stop between steps."""
        loop, runner, mode = asyncio.get_running_loop(), self._runner, self.mode

        def watch(item: ev.Event | Delta) -> None:
            loop.call_soon_threadsafe(self._queue.put_nowait, item)

        with self._session.watch(watch):
            work = asyncio.create_task(runner.advance_as_worker(grace=math.inf))
            work.add_done_callback(lambda _: self._queue.put_nowait(None))
            while not (work.done() and self._queue.empty()):
                if (item := await self._queue.get()) is not None:
                    await self._show(item)
                elif self._cancelled:
                    await runner.submit_cancel()
                elif (self._closing or self.mode != mode) and not work.cancelling():
                    work.cancel()
        try:
            if not work.cancelled():
                work.result()
        except SessionBusy:  # another process is advancing it
            await asyncio.sleep(POLL_SECONDS)

    async def _changed(self) -> None:
        """Return once a timer is due, or another process has written to the session."""
        runner = self._runner
        while not await runner.has_work() and (await runner.refresh()).seq <= self._seen:
            await asyncio.sleep(POLL_SECONDS)

    async def _first(self, *waits: Awaitable[object]) -> None:
        """Wait for the first of these, or until the editor cancels or closes."""
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        for task in tasks:
            task.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while not (self._cancelled or self._closing or any(task.done() for task in tasks)):
                await self._queue.get()
        finally:
            done = [task for task in tasks if not task.cancel()]
        for task in done:
            task.result()

    # Questions

    async def _ask(self, asked: ev.HumanAsked, yes: str, no: str, words: str = "") -> bool:
        """Ask with two buttons. Return False if the editor will not choose: the question stays."""
        options = [
            schema.PermissionOption(option_id="yes", name=yes, kind="allow_once"),
            schema.PermissionOption(option_id="no", name=no, kind="reject_once"),
        ]
        chosen: list[str] = []

        async def request() -> None:
            call, reply = self._translator.permission(asked), None
            with contextlib.suppress(acp.RequestError, ConnectionError, ValueError):
                reply = await self._client.request_permission(self.id, call, options)
            chosen.append(getattr(reply and reply.outcome, "option_id", ""))

        await self._first(request(), self._changed())
        if chosen and chosen[0] not in ("yes", "no"):
            return False
        if chosen and not self._cancelled:
            await self._answer(Answer(chosen[0] == "yes", words, asked.seq))
        return True

    async def _reply_to(self, asked: ev.HumanAsked, text: str) -> None:
        """Read a typed reply. If it gives no clear answer, the question stays open."""
        found = _FIRST_WORD.match(text)
        assert found
        word, rest, seq = found[1].lower(), found[2], asked.seq
        if asked.kind == "unknown_outcome":
            if word in NO or (word in YES and not rest):
                await self._answer(Answer(word in YES, rest, seq))
            elif word == "resolve" and (result := text[len(word) :].strip()):
                await self._answer(Answer(False, seq=seq, result=to_response(as_data(result))))
        elif asked.tool == "ask_user":
            await self._answer(Answer(True, text, seq))
        elif word in YES or word in NO:
            await self._answer(Answer(word in YES, text, seq))
        else:  # the agent's code may take a true answer for consent
            await self._ask(asked, "Yes, with my reply", "No, with my reply", text)

    async def _answer(self, answer: Answer) -> None:
        try:
            await self._runner.submit(Resume(answer))
        except (ConfigError, SessionBusy) as error:  # it was answered elsewhere, or timed out
            await self._say(str(error))

    # What the editor is told

    async def _catch_up(self, before: float = math.inf) -> None:
        """Show the stored events that the editor has not seen."""
        events = await off_loop(self._session.events, self._seen)
        events = [event for event in events if event.seq < before]
        for event in events if self._seen else ev.without_rewound(events):
            self._seen = event.seq
            await self._send(self._translator.updates(event))

    async def _show(self, item: ev.Event | Delta) -> None:
        if isinstance(item, ev.Event):
            if item.seq > self._seen + 1:
                await self._catch_up(before=item.seq)
            self._seen = item.seq
        await self._send(self._translator.updates(item))

    async def _say(self, text: str) -> None:
        await self._send([self._translator.message(text)])

    async def _send(self, updates: Iterable[Update]) -> None:
        for update in updates:
            with contextlib.suppress(ConnectionError):  # the editor has gone, and `close` follows
                await self._client.session_update(self.id, update)
