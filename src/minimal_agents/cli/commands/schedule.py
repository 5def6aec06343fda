"""The `schedule` command: add, list and remove."""

import shlex
from argparse import Namespace
from collections.abc import Iterator

from ...contracts.errors import ConfigError
from ...runtime.schedules import (
    Schedule,
    ScheduleInfo,
    add_schedule,
    list_schedules,
    remove_schedule,
)
from ..output import one_line, print_result, say
from ..settings import read_script, settings_for, store_for

# The flags whose names differ from those of their settings.
_FLAGS = {"folder": "agent", "databases": "db", "domains": "domain", "add_dirs": "add-dir"}


def add(arguments: Namespace) -> None:
    _, settings = settings_for(Namespace(**vars(arguments) | {"name": None}))  # not the agent's
    if (agent_name := arguments.agent_name) is not None:
        if not agent_name or arguments.workspace or settings.keys() != {"workspace"}:
            raise ConfigError(
                "--agent-name takes the name of an agent that has its own tools and gates. "
                "Give that name, and leave out --agent, --workspace, --mode and the like."
            )
        settings = {}
    when = {"cron": arguments.cron, "time_zone": arguments.tz, "max_delay": arguments.max_delay}
    script = read_script(arguments.task) if arguments.script else ""
    task = f"the script {arguments.task}" if script else arguments.task
    schedule = Schedule(
        arguments.name,
        task=task,
        script=script,
        settings=settings,
        agent_name=agent_name or "",
        **when,
    )
    info = add_schedule(store_for(arguments, create=True), schedule)
    print_result(arguments, info, _describe(info, arguments))


def listing(arguments: Namespace) -> None:
    found = list_schedules(store_for(arguments))
    print_result(arguments, found, "\n\n".join(_describe(info, arguments) for info in found))
    if not (found or arguments.json):
        say("There are no schedules yet.")


def remove(arguments: Namespace) -> None:
    remove_schedule(store_for(arguments), arguments.name)
    print_result(arguments, {"removed": arguments.name}, "")


def _describe(info: ScheduleInfo, arguments: Namespace) -> str:
    schedule, last = info.schedule, info.last
    lines = [
        f"{schedule.name}: {one_line(schedule.task, 80)}",
        f"When: '{schedule.cron}' in {schedule.time_zone}, up to {schedule.max_delay} min late",
        f"Next: {'never' if info.next is None else schedule.local(info.next)}",
    ]
    if last:
        lines.append(f"Last: {schedule.local(last.time)}, {last.status}, session {last.session}")
        lines += [f"      {one_line(last.text, 200)}"] if last.text else []
    if info.missed_since is not None:
        lines.append(f"Missed since {schedule.local(info.missed_since)}: no worker came in time")
    if schedule.agent_name:
        worker = f"work() of the agent {schedule.agent_name!r} in your program"
    else:
        store = "URL" if "://" in (arguments.store or "") else arguments.store  # it may be secret
        words = [*_flags_of(schedule), *(["--store", store] if store else [])]
        worker = f"minimal-agents serve {shlex.join(words)}"
    lead = "A worker runs it, such as" if info.has_worker else "Nothing runs it. Start"
    lines.append(f"{lead}: {worker}")
    return "\n  ".join(lines)


def _flags_of(schedule: Schedule) -> Iterator[str]:
    for key, value in schedule.settings.items():
        flag = _FLAGS.get(key, key.replace("_", "-"))
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            for one in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(one))
