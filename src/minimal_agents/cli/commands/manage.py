"""The commands that change a session without its agent: `fork`, `cancel`, `delete`, `rewind`."""

import sys
import uuid
from argparse import Namespace

import msgspec

from ...contracts.errors import ConfigError
from ...core import rewind as rewinding
from ...runtime.runner import Runner
from ..output import YES, print_json, print_result, print_text, say
from ..settings import log_of, store_for

_LISTED = 30


def fork(arguments: Namespace) -> None:
    branch = uuid.uuid4().hex[:12]
    _runner(arguments).fork(arguments.at, branch)
    print_result(arguments, {"id": branch, "session": branch}, branch)


def cancel(arguments: Namespace) -> None:
    _runner(arguments).cancel()


def delete(arguments: Namespace) -> None:
    store = store_for(arguments)
    if all(info.id != arguments.session for info in store.sessions()):
        log_of(store, arguments.session)  # skipped for a listed session, which may be damaged
    rewinding.delete(store, arguments.session)


def _runner(arguments: Namespace) -> Runner:
    log_of(store := store_for(arguments), arguments.session)
    return Runner(store, arguments.session)


def rewind(arguments: Namespace) -> int:
    store = store_for(arguments)
    seen = len(log_of(store, arguments.session))
    runner, agreed = Runner(store, arguments.session), arguments.yes
    report = rewinding.rewind(runner, arguments.to, dry_run=not agreed)
    if not arguments.json:
        print_text(describe_rewind(report, agreed))
    if not agreed and not arguments.json and sys.stdin and sys.stdin.isatty():
        say("Rewind? [y/N]")
        if agreed := sys.stdin.readline().strip().lower() in YES:
            if runner.state().seq != seen:
                raise ConfigError("The session moved on after this preview. Rewind again.")
            done = rewinding.rewind(runner, report.to, dry_run=False)
            if done != report:
                print_text(describe_rewind(done, True))
    if arguments.json:
        print_json({"rewound": agreed, **msgspec.to_builtins(report)})
    say(f"Rewound to event {report.to}." if agreed else "Nothing changed. To rewind, add --yes.")
    return 0 if agreed else 3


def describe_rewind(report: rewinding.RewindReport, done: bool) -> str:
    lines = [f"{report.diff}The conversation goes back to event {report.to}."]
    for title, items in (
        ("Restored" if done else "To restore", report.restored),
        ("Kept, as something else changed them later", report.kept),
        ("Cannot be undone", report.cannot_undo),
    ):
        if items:
            lines += [f"{title}:", *(f"  {item}" for item in items[:_LISTED])]
        if len(items) > _LISTED:
            lines.append(f"  and {len(items) - _LISTED} more, which --json lists")
    return "\n".join(lines)
