"""The `memory` commands."""

from argparse import Namespace

from ...contracts.errors import ConfigError
from ...memory import Memory, Record, rules_in_prompt
from ...paths import resolved
from ..output import print_result, say
from ..settings import memory_at, store_for

_LABELS = {"explicit_user_rule": "rule", "verified_observation": "seen", "agent_summary": "hint"}


def add(arguments: Namespace) -> None:
    if (arguments.text is None) == (arguments.session is None):
        raise ConfigError("Give the text to remember, or --session ID for a task's conclusion.")
    if arguments.session and arguments.supersedes:
        raise ConfigError("--supersedes goes with a rule's text, and not with --session.")
    memory, options = _memory(arguments), {"scope": arguments.scope, "days": arguments.days}
    if arguments.session:
        return _show(memory.keep_conclusion(arguments.session, **options), arguments)
    _show(memory.add(arguments.text, supersedes=arguments.supersedes, **options), arguments)
    return _warn_of_omitted_rules(memory)


def confirm(arguments: Namespace) -> None:
    memory = _memory(arguments)
    _show(memory.confirm(arguments.id), arguments)
    _warn_of_omitted_rules(memory)


def forget(arguments: Namespace) -> None:
    _memory(arguments).forget(arguments.id)
    print_result(arguments, {"id": arguments.id}, "")


def listing(arguments: Namespace) -> None:
    records = _memory(arguments).list()
    print_result(arguments, records, "\n".join(map(_line, records)))
    if not records and not arguments.json:
        say("Nothing is remembered here yet.")
    elif any(record.held for record in records) and not arguments.json:
        say("What is held is unused until you confirm it. It may come from outside content.")


def _warn_of_omitted_rules(memory: Memory) -> None:
    told = {rule.id for rule in rules_in_prompt(memory)}
    if left := [record.id for record in memory.list() if record.is_rule and record.id not in told]:
        say(
            f"Warning: the system prompt has no room for {len(left)} of your rules, such as "
            f"{left[0]}. Shorten or forget some, or move them to AGENTS.md."
        )


def _memory(arguments: Namespace) -> Memory:
    if not (workspace := resolved(arguments.workspace)).is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder; check --workspace.")
    return memory_at(workspace, store_for(arguments, create=True))


def _show(record: Record, arguments: Namespace) -> None:
    print_result(arguments, record, _line(record))


def _line(record: Record) -> str:
    label = "held" if record.held else _LABELS[record.source]
    return f"{record.id}  {label}  {record.scope:7}  {' '.join(record.content.split())}"
