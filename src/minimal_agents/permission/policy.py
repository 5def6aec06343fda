"""Decides whether a tool call is allowed, needs approval or is denied. Deny wins, then ask."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, cast

from ..contracts.events import Action
from ..contracts.tools import Gated
from . import shell
from .access import ELEVATED, access_of
from .rules import Rule, read_rule

Mode = Literal["read-only", "ask", "auto"]
Arguments = Mapping[str, Any]

READS_ONLY = "reads only"  # the rule in the verdict on a call that can change nothing
_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}
_VERBS = {"write": "write", "execute": "run commands", "network": "use the network"}
# The built-in tools that read files, with their zones. A command can read whatever they can.
_ZONES = {"read_file": "files", "list_files": "files", "search": "files", "query_database": "data"}
_READERS = [cast(Gated, SimpleNamespace(name=n, zone=z, also_called=())) for n, z in _ZONES.items()]


class Verdict(NamedTuple):
    action: Action
    rule: str  # for the log, the person who is asked and the model that is refused


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action])


@dataclass(frozen=True)
class Policy:
    mode: Mode = "ask"
    allow: Sequence[Rule] = ()
    ask: Sequence[Rule] = ()
    deny: Sequence[Rule] = ()

    @classmethod
    def read(cls, mode: Mode, *lists: str | Sequence[str]) -> "Policy":
        """Make a policy from the texts of its allow, ask and deny rules."""
        texts = ([given] if isinstance(given, str) else given for given in lists)
        rules = ([read_rule(t, is_guard=n > 0) for t in some] for n, some in enumerate(texts))
        return cls(mode, *rules)

    def bars(self, tool: Gated) -> Verdict | None:
        """Return a denial if the tool can never run, so that the model is not shown it."""
        if self.mode == "read-only" and tool.risk != "read":
            if access_of(tool, {"access": "read"}) != "read":
                return Verdict("deny", "read-only mode allows only tools that read")
            if guard := self._guard_of_reading():
                return Verdict("deny", guard)
        for rule in self.deny:
            if rule.pattern is None and not rule.access and rule.covers(tool):
                return Verdict("deny", f"the rule deny {rule.text}")
        return None

    def _guard_of_reading(self) -> str:
        """Say which rule guards a tool that reads files. With one, no command counts as a read."""
        for kind, rules in (("deny", self.deny), ("ask", self.ask)):
            for rule in rules:
                if not rule.access and any(map(rule.covers, _READERS)):
                    return f"a command could read what the rule {kind} {rule.text} guards"
        return ""

    def judge(self, tool: Gated, arguments: Arguments, untrusted: Sequence[str] = ()) -> Verdict:
        """Decide on one call. `untrusted` names the outside content that the session has read."""
        if barred := self.bars(tool):
            return barred
        if rule := _matching_any_part(self.deny, tool, arguments):
            return Verdict("deny", f"the rule deny {rule}")
        access = access_of(tool, arguments)
        if self.mode == "read-only" and access not in (None, "read"):
            return Verdict("deny", 'read-only mode allows only commands with access="read"')
        outbound = access in ELEVATED or (tool.outbound and access != "read")
        if untrusted and (outbound or tool.risk == "network"):
            sources = ", ".join(untrusted)
            return Verdict("ask", f"it can send data out, after content came from {sources}")
        if callable(tool.confirm):
            if why := _needs_confirming(tool.confirm, arguments):
                return Verdict("ask", why)
        elif tool.confirm:
            return Verdict("ask", "this tool always asks")
        if rule := _matching_any_part(self.ask, tool, arguments):
            return Verdict("ask", f"the rule ask {rule}")
        guard = self._guard_of_reading() if access == "read" else ""
        if tool.risk == "read" or (access == "read" and not guard):
            return Verdict("allow", READS_ONLY)
        if tool.risk is None:
            return Verdict("allow", "no declared risk")
        if self.mode == "auto" and access not in ELEVATED:
            return Verdict("allow", "auto mode")
        if rule := _matching_every_part(self.allow, tool, arguments):
            return Verdict("allow", f"the rule allow {rule}")
        if access in ELEVATED:
            return Verdict("ask", ELEVATED[access])
        return Verdict("ask", guard or f"ask mode asks before tools that {_VERBS[tool.risk]}")


def _needs_confirming(confirm: Callable[..., object], arguments: Arguments) -> str:
    """Say why a tool's `confirm` function wants a person. If the function fails, one is asked."""
    try:
        parameters = inspect.signature(confirm).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        wanted = confirm(**{k: v for k, v in arguments.items() if takes_all or k in parameters})
        if inspect.iscoroutine(wanted):
            wanted.close()
            return "its confirm function is async, and must not be"
    except Exception as error:
        return f"its confirm function failed with {type(error).__name__}: {error}"
    return "this tool asks for these arguments" if wanted else ""


def command_of(tool: Gated, arguments: Arguments) -> str | None:
    command = arguments.get("command")
    return command if tool.risk == "execute" and isinstance(command, str) else None


def _matching_any_part(rules: Sequence[Rule], tool: Gated, arguments: Arguments) -> str:
    """Return the first rule that matches the call, or any part of its command."""
    rules = [rule for rule in rules if rule.covers(tool) and rule.reaches(tool, arguments)]
    calls = [arguments]
    if rules and (command := command_of(tool, arguments)):
        calls += [{**arguments, "command": part} for part in shell.possible_commands(command)]
    return next((rule.text for rule in rules if any(map(rule.fits, calls))), "")


def _matching_every_part(rules: Sequence[Rule], tool: Gated, arguments: Arguments) -> str:
    """Return the rules that together match the call and every part of its command, if any do."""
    rules = [rule for rule in rules if rule.covers(tool) and rule.reaches(tool, arguments)]
    command = command_of(tool, arguments)
    if command is None:
        return next((rule.text for rule in rules if rule.fits(arguments)), "")
    parts, understood = shell.parse(command)
    if not (understood and parts):
        any_command = (None, f"access={access_of(tool, arguments)}")
        return next((rule.text for rule in rules if rule.pattern in any_command), "")
    used = _matching_each(rules, arguments, parts)
    if not used and access_of(tool, arguments) != "full":
        # Only a rule that names a level covers filters, so a plain one allows just what it says.
        levelled = [rule for rule in rules if rule.access]
        used = _matching_each(levelled, arguments, shell.without_filters(command))
    return used


def _matching_each(rules: Sequence[Rule], arguments: Arguments, parts: list[list[str]]) -> str:
    used = [next((r.text for r in rules if r.fits_words(arguments, words)), "") for words in parts]
    return ", ".join(dict.fromkeys(used)) if all(used) else ""
