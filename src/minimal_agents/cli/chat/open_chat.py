"""An open chat, and how it runs a turn while the person goes on typing."""

import asyncio
import concurrent.futures
import contextlib
import os
import uuid
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ...contracts import events as ev
from ...contracts.errors import AgentError, ConfigError, SessionBusy
from ...contracts.model import Delta
from ...contracts.result import Result
from ...core import Session
from ...core.session import runner_of
from ...folder.assembly import hidden
from ...permission.policy import Policy
from ...runtime import inbox
from ...runtime.commands import Start
from ...threads import background_loop, block_on, in_thread
from ...tools.builtin.shell.command import watch_output
from ...tools.builtin.shell.jobs import running_jobs, stop_jobs
from ..commands.run import SessionCall, open_session
from ..output import answers, describe_usage, notice_of, say
from ..settings import settings_for
from .attachments import Attachments, Completions
from .keyboard import Editor, Keyboard, can_edit
from .own_command import run_own_command
from .view import LiveView, View

_POLL_SECONDS = 0.03


class Chat:
    """A chat's agent, session, view and keyboard."""

    def __init__(
        self,
        arguments: Namespace,
        commands: Callable[["Chat"], dict[str, str]],
        is_message: Callable[[str], bool],
    ) -> None:
        self.arguments, self._loaded = arguments, contextlib.ExitStack()
        self.is_message = is_message
        self._own_commands: list[str] = []  # accounts of them, for the next message
        self._notices: set[str] = set()  # the keys of those that were shown
        self._has_begun = False  # the turn's first event is stored
        self.last_question: ev.HumanAsked | None = None  # the one on the screen
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.view = LiveView() if answers().isatty() and not plain else View()
        self.reload()
        completer = Completions(lambda: commands(self), lambda text: self._files.matching(text))
        self.keyboard = Editor(self.view.draw, completer) if can_edit() else Keyboard()

    def reload(self, **changes: Any) -> None:
        """Build the agent again from its settings. If that fails, the old agent is kept."""
        arguments = Namespace(**vars(self.arguments) | changes)
        with contextlib.ExitStack() as fresh:
            agent, session = fresh.enter_context(open_session(arguments, True, arguments.mcp))
            fresh.enter_context(session.watch(self._on_event))
            fresh.enter_context(watch_output(session.id, self.view.show_output))
            settings, _ = settings_for(arguments, session.events())
            secrets = hidden(settings, runner_of(session).store)
            self._files = Attachments(settings.workspace, secrets, settings.add_dirs)
            arguments.session = session.id
            self._loaded.close()
            self.arguments, self._loaded = arguments, fresh.pop_all()
        self.agent, self.session, self.workspace = agent, session, settings.workspace

    def close(self) -> None:
        self.keyboard.close()
        for sentence in stop_jobs(self.session.id):
            self.view.inform(sentence)
        self._loaded.close()

    def policy(self) -> Policy:
        config = self.agent.config
        return Policy.read(config.mode or "ask", config.allow, config.ask, config.deny)

    def echo(self, text: str, prompt: str = "> ") -> None:
        if isinstance(self.keyboard, Editor):  # else the terminal has shown it
            self.view.echo(text, prompt)

    def send(self, line: str) -> Result | None:
        """Send a message. If a call waits for approval, the model reads this instead."""
        text, options = self._compose(line)
        runner = runner_of(self.session)
        state, entries = runner.state(), runner.store.inbox(self.session.id)
        if not (state.run.is_waiting or inbox.next_message(state, entries)):
            return self.turn(lambda session: session.send(text, **options))
        result = self.turn(lambda session: session.send(text, when_busy="steer", **options))
        if not self._has_begun:
            self.view.inform("The run is waiting. The model reads that once it goes on.")
        return result

    def _compose(self, line: str) -> tuple[str, dict[str, Any]]:
        """Add the files that a message names, and the person's own commands since the last one."""
        if not self.keyboard.live:  # piped text may be anybody's
            return line, {}
        attached = self._files.read(line, self.policy())
        for note in attached.notes:
            self.view.inform(note)
        accounts, self._own_commands = self._own_commands, []
        text = "\n\n".join([line + attached.text, *accounts])
        return text, {"images": attached.images} if attached.images else {}

    def run_own_command(self, command: str) -> None:
        try:
            output, ending = run_own_command(command, self.workspace, self.keyboard.stop)
        except (OSError, ValueError) as error:
            raise ConfigError(f"The command could not start: {error}") from error
        self.view.inform(f"{ending} The model sees this with your next message.")
        account = f"Before this message, I ran a command myself:\n$ {command}\n{output}\n{ending}"
        self._own_commands.append(account)

    def has_work(self) -> bool:
        """Show new notices, and say whether the session goes on by itself.

        A run that crashed waits for /resume.
        """
        runner = runner_of(self.session)
        state = runner.state()
        if runner.is_writing or state.is_open:
            return runner.is_writing
        entries = runner.store.inbox(self.session.id)
        self.view.jobs = running_jobs(self.session.id)
        # The model reads a notice only with the next message, so the user is shown it now.
        for message in inbox.untaken(state, entries):
            self._show_notice(message)
        return inbox.has_work(state, entries)

    def _show_notice(self, message: ev.RunStarted | ev.Steered) -> None:
        if message.notice and message.key not in self._notices:
            self._notices.add(message.key)
            self.view.inform(notice_of(message))

    def turn(self, begin: SessionCall | None = None) -> Result | None:
        """Make this call, and go on until the session has nothing more to do."""
        self._has_begun, self.last_question = begin is None, None
        try:
            block_on(self._attend(begin))
        finally:
            self.view.settle()
        return self.session.result

    def answer_call(self, call: Session, asked: ev.HumanAsked, answer: SessionCall) -> None:
        """Answer the question of a background call, which then goes on beside the chat."""
        work = asyncio.run_coroutine_threadsafe(answer(call), background_loop())
        while not work.done() and asked in runner_of(call).state().run.pending:
            concurrent.futures.wait([work], _POLL_SECONDS)
        if work.done():
            work.result()

    async def _attend(self, begin: SessionCall | None) -> None:
        """Pass the person's messages and stops to the run."""
        runner, work = runner_of(self.session), asyncio.ensure_future(self._advance(begin))
        try:
            while not work.done():
                await asyncio.wait([work], timeout=_POLL_SECONDS)
                for line in self.keyboard.take(self.is_message) if self._has_begun else ():
                    await self._steer(line)
                if self.keyboard.stop.is_set() and (await runner.refresh()).is_open:
                    self.keyboard.stop.clear()
                    await runner.submit_cancel()
        except asyncio.CancelledError:
            runner.interrupt()
            work.cancel()
            await asyncio.wait([work])
            raise
        work.result()

    async def _advance(self, begin: SessionCall | None) -> None:
        runner = runner_of(self.session)
        if begin:
            await begin(self.session)
        while await in_thread(self.has_work):  # such as a message that came too late to steer
            try:
                await runner.advance()
            except SessionBusy:  # the agent's worker came first
                await asyncio.sleep(_POLL_SECONDS)

    async def _steer(self, line: str) -> None:
        key = uuid.uuid4().hex
        self.view.unread[key] = line
        try:
            text, options = await in_thread(self._compose, line)
            await runner_of(self.session).post(Start(text, options, key), steer=True)
        except AgentError as error:
            self.echo(self.view.unread.pop(key))
            say(f"Error: that message was not sent. {error}")

    def _on_event(self, event: ev.Event | Delta) -> None:
        self._has_begun, state = True, runner_of(self.session).state()
        if isinstance(event, ev.Steered | ev.RunStarted):
            self._show_notice(event)
            if event.key in self.view.unread:
                self.echo(self.view.unread.pop(event.key))
        if isinstance(event, ev.ToolFinished | ev.Steered):
            self.view.jobs = running_jobs(self.session.id)
        self.view.show(event, state.run)
        if isinstance(event, ev.RunEnded) and (result := state.result(self.session.id)):
            self._show_end(result, state.run.clock(state.time))

    def _show_end(self, result: Result, seconds: float) -> None:
        if result.status in ("done", "limit", "refused"):
            self.view.answer(result.text)
        self.view.settle()
        match result.status:
            case "done" | "limit":
                prefix = "Stopped at a limit. " if result.status == "limit" else ""
                self.view.inform(f"{prefix}{describe_usage(result.usage)}, {seconds:.1f} s\n")
            case "failed":
                say(f"Error: {result.text}\n/resume tries again, and /model changes the model.")
            case "cancelled":
                advice = "" if self.view.unread else " /resume goes on, or say something else."
                self.view.inform(f"Stopped.{advice}")
            case "waiting" if not result.pending:
                self.view.inform(result.text)
