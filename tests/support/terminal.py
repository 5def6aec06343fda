"""The command in a pseudo-terminal, seen through a terminal emulator."""

import contextlib
import os
import time

import pexpect
import pyte

from tests.support.command import COMMAND


class Terminal:
    def __init__(self, *arguments, cwd, rows=40, columns=80, **environment):
        plain = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.process = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *map(str, arguments)],
            cwd=cwd,
            env=plain | {"TERM": "xterm-256color", **environment},
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self.screen, self.raw = pyte.Screen(columns, rows), ""
        self.screen.write_process_input = self.process.send
        self._stream = pyte.Stream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)
        assert "Traceback" not in self.raw, self.raw

    @property
    def text(self):
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        lines = ("".join(row[x].data for x in range(self.screen.columns)) for row in rows)
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def until(self, holds):
        deadline = time.monotonic() + 40
        while not holds():
            assert time.monotonic() < deadline, self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self.raw += (more := self.process.read_nonblocking(65536, 0.05))
                self._stream.feed(more)

    def shows(self, text):
        self.until(lambda: text in self.text)

    def type(self, keys, prompt=None):
        """Type once the last line ends with the prompt, or once the chat waits for a message."""

        def is_ready():
            last = self.text.rpartition("\n")[2]
            return last.endswith(prompt) if prompt else last == ">" and "Esc stops" not in self.text

        self.until(is_ready)
        self.press(keys)

    def answer(self, text):
        self.type(f"{text}\r", "answer>")

    def press(self, keys):
        before = self.text
        self.process.send(keys)
        self.until(lambda: self.text != before or keys == "\x04")
