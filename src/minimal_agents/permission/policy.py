"""Pure rules about tools. Deny beats ask, and ask beats allow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..contracts.events import Action
from ..contracts.tools import Gated

Mode = Literal["read-only", "ask", "auto"]

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Verdict(NamedTuple):
    action: Action
    rule: str  # for the log, the person who is asked and the model that is refused


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action])


@dataclass(frozen=True)
class Policy:
    mode: Mode = "ask"

    def shows(self, tool: Gated) -> bool:
        """The first gate. A tool that could never run is left off the menu."""
        return self.judge(tool, {}).action != "deny"

    def judge(self, tool: Gated, arguments: Mapping[str, Any]) -> Verdict:
        """The second gate: whether this call may run."""
        if self.mode == "read-only" and tool.risk != "read":
            return Verdict("deny", "read-only mode allows only tools that read")
        if tool.confirm:
            return Verdict("ask", "this tool always asks")
        if tool.risk == "read":
            return Verdict("allow", "reads only")
        if tool.risk is None:
            return Verdict("allow", "no declared risk")
        if self.mode == "ask":
            return Verdict("ask", f"ask mode asks before tools that {_VERBS[tool.risk]}")
        return Verdict("allow", "auto mode")


_VERBS = {"write": "write", "execute": "run commands", "network": "use the network"}
