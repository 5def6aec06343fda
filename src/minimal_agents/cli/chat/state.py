"""An open chat: its agent, session, screen and keyboard, and how it runs one turn."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Coroutine
from typing import Any

from ...contracts.result import Result
from ...core import Session
from ...threads import block_on
from ..commands.run import open_session
from ..output import say
from ..timeline import spent
from .keyboard import Keyboard
from .view import view_for


class Chat:
    def __init__(self, arguments: Namespace, completions: Callable[["Chat"], list[str]]) -> None:
        self.arguments, self._loaded = arguments, contextlib.ExitStack()
        self.view = view_for()
        self.reload()
        self.keyboard = Keyboard(lambda: completions(self))

    def reload(self, **changes: Any) -> None:
        """Build the agent afresh. If that fails, the old one stays."""
        arguments, fresh = Namespace(**vars(self.arguments) | changes), contextlib.ExitStack()
        self.session = fresh.enter_context(open_session(arguments, True, arguments.mcp))
        arguments.session, self.agent = self.session.id, self.session._agent
        self.close()
        self.arguments, self._loaded = arguments, fresh

    def close(self) -> None:
        self._loaded.close()

    def turn(self, begin: Callable[[Session], Coroutine[Any, Any, Result]]) -> Result | None:
        try:
            with self.view.showing(self.session):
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
