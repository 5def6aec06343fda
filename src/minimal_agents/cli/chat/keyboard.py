"""Reads what the user types: with a line editor on a terminal, and line by line from a pipe."""

import contextlib
import os
import re
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from ...contracts.text import clean
from ...paths import home
from ..output import answers


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            home().mkdir(parents=True, exist_ok=True)
            (home() / "history").touch(0o600)
            super().store_string(clean(string))


class Keyboard:
    def __init__(self, commands: Callable[[], list[str]]) -> None:
        self.live = bool(sys.stdin and sys.stdin.isatty())
        self._editor: PromptSession[str] | None = None
        if self.live and answers().isatty() and os.environ.get("TERM") != "dumb":
            self._editor = PromptSession(
                history=_History(home() / "history"),
                completer=WordCompleter(commands, pattern=re.compile(r"\A/\S*"), sentence=True),
                complete_while_typing=False,
                key_bindings=_keys(),
                prompt_continuation="  ",
                multiline=True,
                reserve_space_for_menu=0,
            )

    def message(self) -> str | None:
        """The next message that is not blank, or None at the end."""
        while True:
            try:
                text = self._editor.prompt("> ") if self._editor else self.line("> ")
            except EOFError:
                return None
            except KeyboardInterrupt:
                if not self.live:
                    raise
                print("Ctrl-D or /exit leaves.", file=sys.stderr)
            else:
                if text.strip():
                    return text.strip()

    def line(self, prompt: str) -> str:
        if self.live:
            print(prompt, end="", file=sys.stderr, flush=True)
        if not (text := sys.stdin.readline() if sys.stdin else ""):
            raise EOFError
        return text.strip()

    def discard_typed(self) -> None:
        """Drop typed-ahead input, so that it cannot answer a question the user has not seen."""
        if self.live and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys
