"""Reads a message, shows the turn, asks about approvals, and reads the next."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Coroutine
from typing import Any

from ...contracts import events as ev
from ...contracts.errors import AgentError, ConfigError
from ...contracts.result import Result
from ...core import Session
from ...paths import resolved
from ...threads import block_on
from ..output import say
from ..running import how_to_name, open_session, report
from ..settings import store_for
from ..timeline import spent
from . import approvals, commands
from .keyboard import Keyboard
from .view import view_for

_GOODBYES = ("exit", "quit", "/exit", "/quit", "退出")


def run(arguments: Namespace) -> int:
    if arguments.json:
        raise ConfigError("chat is for people. For JSON, use run --json with --session.")
    if arguments.go_on and not arguments.session:
        arguments.session = _latest(arguments)
    with contextlib.closing(Chat(arguments)) as chat:
        return chat.talk()


class Chat:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self._loaded = arguments, contextlib.ExitStack()
        self.view = view_for()
        self.reload()
        self.keyboard = Keyboard(lambda: commands.names(self))

    def reload(self, **changes: Any) -> None:
        """Build the agent afresh. If that fails, the old one stays."""
        arguments, fresh = Namespace(**vars(self.arguments) | changes), contextlib.ExitStack()
        self.session = fresh.enter_context(open_session(arguments, True, arguments.mcp))
        arguments.session, self.agent = self.session.id, self.session._agent
        self.close()
        self.arguments, self._loaded = arguments, fresh

    def close(self) -> None:
        self._loaded.close()

    def talk(self) -> int:
        self.view.note(f"{self.agent.name} on {self.agent.llm.model}. /help lists the commands.")
        if not self.arguments.mcp:
            self.view.note("--mcp connects the servers.")
        self._recap()
        result, code = self.session.result, 0
        while not (result and result.pending and not self.keyboard.live):
            if result and result.pending:
                result = self._settle(result)
            line = self.keyboard.message()
            if line is None or line.lower() in _GOODBYES:
                break
            try:
                result = self._take(line)
                code = int(bool(result and result.status == "failed" and not self.keyboard.live))
            except AgentError as error:
                say(f"Error: {error}")
                result, code = self.session.result, int(not self.keyboard.live)
            except KeyboardInterrupt:
                result = None
        else:
            return report(self.arguments, result)  # nobody is there to answer
        if self.session._log.state().seq:
            where = how_to_name(self.session.id, self.arguments)
            self.view.note(f"Go on later with: minimal-agents chat --session {where}")
        return code

    def _recap(self) -> None:
        state = self.session._log.state()
        for turn in state.turns[-2:]:
            self.view.recap(turn)
        if state.seq and not (state.run.finished or state.run.pending):
            self.view.note("The last turn did not finish. /resume goes on with it.")

    def _take(self, line: str) -> Result | None:
        if command := commands.named_in(line, self):
            return command()
        return self.turn(lambda session: session.send(line))

    def turn(self, begin: Callable[[Session], Coroutine[Any, Any, Result]]) -> Result | None:
        try:
            steps = self.session._log.state().run.steps
            with self.view.showing(steps), self.session.watch(self.view.show):
                result = block_on(begin(self.session))
        except KeyboardInterrupt:
            if not self.keyboard.live:
                raise SystemExit(130) from None
            self.view.note("Stopped. /resume goes on, or say something else.")
            return None
        if result.status in ("done", "limit"):
            self.view.answer(result.text)
            partial = "Stopped at a limit. " if result.status == "limit" else ""
            state = self.session._log.state()
            self.view.note(f"{partial}{spent(result.usage)}, {state.run.clock(state.time):.1f} s\n")
        elif result.status == "failed":
            say(f"Error: {result.text}\n/resume tries again, and /model changes the model.")
        return result

    def _settle(self, result: Result | None) -> Result | None:
        try:
            while result and result.pending:
                result = self.turn(approvals.ask(self, result.pending[0]))
        except KeyboardInterrupt:
            self.session.cancel()
            self.view.note("Stopped, and nothing was approved.")
        except EOFError:
            assert result
            raise SystemExit(report(self.arguments, result)) from None
        except AgentError as error:
            say(f"Error: {error}")
        return self.session.result


def _latest(arguments: Namespace) -> str:
    store, here = store_for(arguments, create=True), str(resolved(arguments.workspace or "."))
    folder = arguments.folder and str(resolved(arguments.folder))
    for info in store.sessions():
        with contextlib.suppress(AgentError):
            runs = [e.settings for e in store.read(info.id) if isinstance(e, ev.RunStarted)]
            if (
                runs
                and runs[-1].get("workspace") == here
                and folder in (None, runs[-1].get("folder"))
            ):
                return info.id
    raise ConfigError(f"There is no session to continue in {here}. Leave out --continue.")
