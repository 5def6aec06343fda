"""The clock of schedules, which a test sets. It is a file, so that other processes read it too.

`python clock.py ARGUMENTS` is the command with the clock that CLOCK names. With DIE_AFTER set to a
method of the store and a number, it kills itself once that method has returned so many times.
"""

import os
import signal
import sys
from datetime import datetime
from pathlib import Path

from minimal_agents.runtime import scheduler, schedules, worker

COMMAND = [sys.executable, __file__]


class Clock:
    def __init__(self, path, setattr=setattr):
        self.path = Path(path)
        for module in (scheduler, schedules):
            setattr(module, "time", self)
        setattr(scheduler, "LOOK_SECONDS", 0.05)
        setattr(worker, "POLL_SECONDS", 0.05)

    def set(self, moment):
        """Take "2030-01-07 09:00+01:00", or only "09:00" for that day in UTC."""
        whole = moment if "-" in moment else f"2030-01-07 {moment}Z"
        (new := self.path.with_suffix(".new")).write_text(whole)
        new.replace(self.path)

    def time(self):
        return datetime.fromisoformat(self.path.read_text()).timestamp()


def _die_after(name, times):
    from minimal_agents.stores.postgres.store import PostgresStore
    from minimal_agents.stores.sqlite.store import SQLiteStore

    left = [int(times)]

    def counted(method):
        def call(*arguments):
            result = method(*arguments)
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    for store in (PostgresStore, SQLiteStore):
        setattr(store, name, counted(getattr(store, name)))


if __name__ == "__main__":
    from minimal_agents.cli import main

    Clock(os.environ["CLOCK"])
    if point := os.environ.get("DIE_AFTER"):
        _die_after(*point.split())
    sys.exit(main())
