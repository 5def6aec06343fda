"""The `memory` commands."""

from argparse import Namespace

import msgspec

from ...contracts.errors import ConfigError
from ...memory import Memory, Record
from ...memory.tools import standing_rules
from ...paths import resolved
from ..output import print_json, print_text, say
from ..settings import memory_at, store_for

_STANDING = {"explicit_user_rule": "rule", "verified_observation": "seen", "agent_summary": "hint"}


def add(arguments: Namespace) -> int:
    if (arguments.text is None) == (arguments.session is None):
        raise ConfigError("Give the text to remember, or --session ID for a task's conclusion.")
    if arguments.session and arguments.supersedes:
        raise ConfigError("--supersedes goes with a rule's text, and not with --session.")
    memory, reach = _memory(arguments), {"scope": arguments.scope, "days": arguments.days}
    if arguments.session:
        return _show(memory.keep_conclusion(arguments.session, **reach), arguments)
    _show(memory.add(arguments.text, supersedes=arguments.supersedes, **reach), arguments)
    return _warn_of_unheard(memory)


def confirm(arguments: Namespace) -> int:
    memory = _memory(arguments)
    _show(memory.confirm(arguments.id), arguments)
    return _warn_of_unheard(memory)


def forget(arguments: Namespace) -> int:
    _memory(arguments).forget(arguments.id)
    if arguments.json:
        print_json({"id": arguments.id})
    return 0


def listing(arguments: Namespace) -> int:
    records = _memory(arguments).list()
    if arguments.json:
        print_json(msgspec.to_builtins(records))
        return 0
    for record in records:
        _show(record, arguments)
    if not records:
        say("Nothing is remembered here yet.")
    elif any(record.held for record in records):
        say("What is held is unused until you confirm it. It may come from outside content.")
    return 0


def _warn_of_unheard(memory: Memory) -> int:
    told = {rule.id for rule in standing_rules(memory)}
    if left := [record.id for record in memory.list() if record.is_rule and record.id not in told]:
        say(
            f"Warning: the system prompt has no room for {len(left)} of your rules, such as "
            f"{left[0]}. Shorten or forget some, or move them to AGENTS.md."
        )
    return 0


def _memory(arguments: Namespace) -> Memory:
    if not (workspace := resolved(arguments.workspace)).is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder; check --workspace.")
    return memory_at(workspace, store_for(arguments, create=True))


def _show(record: Record, arguments: Namespace) -> int:
    if arguments.json:
        print_json(msgspec.to_builtins(record))
    else:
        standing = "held" if record.held else _STANDING[record.source]
        print_text(f"{record.id}  {standing}  {record.scope:7}  {' '.join(record.content.split())}")
    return 0
