"""Long-term memory: its records, the check of a model's proposals, and what it adds to a run."""

import hashlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, get_args

from msgspec.structs import replace

from .context.excerpts import whole_text
from .context.tokens import estimate
from .contracts import events as ev
from .contracts.errors import ConfigError
from .contracts.memory import MemoryScope, Record, Source, place_of
from .contracts.text import as_text, clean
from .contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample
from .log import views
from .log.variables import UNTRUSTED
from .runtime.call_context import CallContext
from .runtime.scope import Source as RunSource
from .search import is_filler, query_terms, terms
from .stores.opening import StoreSpec, open_store
from .threads import in_thread
from .tools.base import Tool, ToolParameter

__all__ = ["Memory", "Record"]

MAX_CONTENT = 2000  # characters

_CONFIDENCE: dict[Source, float] = {
    "explicit_user_rule": 1.0,
    "verified_observation": 0.8,
    "agent_summary": 0.3,
}
_DAY = 86_400
Found = list[Record]  # inside the class, `list` is a method
_MATCHES_PER_TERM = 100
_PAIRS = 6
_MIN_TERMS = 2
_SECOND_HAND = ("remember", "recall", "read_artifact")
_MEANINGFUL = ("to", "from", "or")  # search ignores these, but they change a statement
_NUMBER = re.compile(r"((?<![\w.])-\d+(?:[.,]\d+)*|\d+(?:[.,]\d+)+)")
_CLAUSE_END = re.compile(r"[.!?;]\s|[。！？；，]")
_DENIAL = re.compile(
    r"\b(?:not?|never|cannot|false|without)\b|n['’]t\b|!=|[不没无未非勿禁]", re.IGNORECASE
)
_RULES, _RULE_TOKENS = 50, 1000
_RELEVANT, _RELEVANT_TOKENS = 5, 500
_LABELS = {
    "explicit_user_rule": "the user's own rule",
    "verified_observation": "seen in a tool's result",
    "agent_summary": "a weak hint from a model, unconfirmed",
}


class Memory:
    """Long-term memory for an agent's `memory=`, kept in `store`: a path, a URL, or None for RAM.

    It sees the global records and those of its own `user`, `project` and `repo`, and no others.
    What the model proposes stays with this `user` until a person confirms it.
    """

    def __init__(
        self, store: StoreSpec = None, *, user: str = "", project: str = "", repo: str = ""
    ) -> None:
        self._store = open_store(store)
        self._records = self._store.records
        owners = {"user": user, "project": project, "repo": repo, "global": ""}
        self._owners = {scope: clean(str(owner)) for scope, owner in owners.items()}
        self._places = [place for scope in owners for place in self._places_in(scope)]

    def add(
        self,
        content: str,
        *,
        scope: MemoryScope = "project",
        days: float | None = None,
        supersedes: str = "",
    ) -> Record:
        """Store a user's rule. It expires after `days`, and replaces the record `supersedes`."""
        rule = self._draft(content, "explicit_user_rule", scope, days, supersedes)
        for known in self._with_same_text(rule)[:1]:
            private_to = known.private_to if known.is_rule else rule.private_to
            rule = replace(rule, id=known.id, private_to=private_to)
        return self._keep(rule)

    def keep_conclusion(
        self, session: str, *, scope: MemoryScope = "project", days: float | None = None
    ) -> Record:
        """Propose a stored session's last answer as a memory, as the `remember` tool would."""
        log = self._store.read(session)
        ends = [run.ended for run in views.runs(log) if run.ended and run.ended.status == "done"]
        if not ends:
            raise ConfigError(f"Session {session!r} has no finished task, so no conclusion.")
        text = ends[-1].text
        text = text if len(text) <= MAX_CONTENT else text[: MAX_CONTENT - 3] + "..."
        return self._propose(text, log, session, ends[-1].step, scope, days)

    def confirm(self, id: str) -> Record:
        """Confirm a record that the model proposed, which makes it a rule for its whole scope."""
        record = self._get(id)
        if record.private_to:
            record = replace(record, private_to=self._private_to(record.scope, proposed=False))
        source: Source = "explicit_user_rule"
        confirmed = {"source": source, "confidence": _CONFIDENCE[source], "verified": time.time()}
        return self._keep(replace(record, held=False, superseded_by="", **confirmed))

    def forget(self, id: str) -> None:
        """Delete a record permanently. An unknown id raises `ConfigError`."""
        self._records.delete(self._get(id).id)

    def search(self, query: str, limit: int = 5) -> Found:
        """Return up to `limit` active records that match the query's words, the best first."""
        ids = self._best_ids(query, limit)
        return sorted(self._records.get(ids), key=lambda record: ids.index(record.id))

    def list(self) -> Found:
        """Return the records that are active or wait for confirmation, the newest first."""
        now = time.time()
        records = self._records.every(self._places)
        return [r for r in records if not r.superseded_by and (r.expires or math.inf) > now]

    def _private_to(self, scope: str, proposed: bool) -> tuple[str, ...]:
        """Return the owners to whom a new record in this scope is limited, if it is."""
        user, project, repo, _ = self._owners.values()
        if self._owners[scope]:
            return (user,) if proposed and scope != "user" else ()
        return (user, project, repo) if proposed or scope != "global" else ()

    def _places_in(self, scope: str) -> Sequence[str]:
        """Return the shared place of a scope, and the private one if it has one."""
        limits = dict.fromkeys([(), self._private_to(scope, proposed=True)])
        return [place_of(scope, self._owners[scope], private_to) for private_to in limits]

    def _with_same_text(self, draft: Record) -> Found:
        places = self._places_in(draft.scope)
        return self._records.get([_id_of(place, draft.content) for place in places])

    def _best_ids(self, query: str, limit: int) -> Sequence[str]:
        """Return the ids of the best matches. Among equals, the newest is first.

        Ranking every match of a common word takes time in proportion to the store. So each term
        gives only its newest matches, and a term with fewer matches has more weight.
        """
        words, here = query_terms(query), (self._places, time.time(), _MATCHES_PER_TERM)
        found = self._records.matching([[term] for term in words], *here)
        common = [w for w, ids in zip(words, found, strict=True) if len(ids) == _MATCHES_PER_TERM]
        if common:  # an older record that has several of the terms must not be missed
            present = [term for term, ids in zip(words, found, strict=True) if ids]
            pairs = [pair for pair in pairwise(present) if not set(pair).isdisjoint(common)]
            found += self._records.matching([present, *pairs[:_PAIRS]], *here)
        scores: dict[str, float] = defaultdict(float)
        for ids in found:
            for id in ids:
                scores[id] += math.log(1 + 2 * _MATCHES_PER_TERM / len(ids))
        return sorted(scores, key=scores.__getitem__, reverse=True)[:limit]

    def _propose(
        self,
        content: str,
        log: Sequence[ev.Event],
        session: str,
        step: str,
        scope: MemoryScope = "project",
        days: float | None = None,
        supersedes: str = "",
    ) -> Record:
        """Store a model's proposal: a hint unless a tool result supports it. No record weakens."""
        events = ev.without_rewound(log)
        held = any(isinstance(e, ev.Noted) and e.key == UNTRUSTED for e in events)
        held |= scope == "global"  # it would reach other people's sessions
        supported = is_supported(content, views.runs(events))
        source: Source = "verified_observation" if supported else "agent_summary"
        draft = self._draft(content, source, scope, days, supersedes)
        draft = replace(draft, session=session, step=step, held=held)
        for known in self._with_same_text(draft):
            if known.in_force_until > draft.created:
                if held or known.confidence > draft.confidence:
                    return known
                draft = replace(
                    draft, id=known.id, private_to=known.private_to, created=known.created
                )
            elif known.superseded_by and source == "agent_summary":
                return known
        return self._keep(draft)

    def _draft(
        self, content: str, source: Source, scope: MemoryScope, days: Any, supersedes: str
    ) -> Record:
        if not isinstance(content, str) or not 0 < len(content.strip()) <= MAX_CONTENT:
            raise ConfigError(f"A memory is text of 1 to {MAX_CONTENT:,} characters.")
        if scope not in self._owners:
            raise ConfigError(f"scope is {scope!r}; use one of {', '.join(get_args(MemoryScope))}.")
        if days is not None and not (isinstance(days, int | float) and 0 < days < 1e6):
            raise ConfigError(f"days must be a number above 0 and below a million, not {days!r}.")
        content, owner, now = clean(content.strip()), self._owners[scope], time.time()
        private_to = self._private_to(scope, proposed=source != "explicit_user_rule")
        return Record(
            _id_of(place_of(scope, owner, private_to), content),
            content,
            scope,
            owner,
            source,
            _CONFIDENCE[source],
            created=now,
            verified=None if source == "agent_summary" else now,
            expires=days and now + days * _DAY,
            supersedes=supersedes and self._get(supersedes).id,
            private_to=private_to,
        )

    def _keep(self, record: Record) -> Record:
        """Save a record. It replaces the one that it supersedes only if it is trusted as much."""
        older = self._records.get([record.supersedes])
        retired = [
            replace(old, superseded_by=record.id)
            for old in older
            if old.id != record.id and record.in_force and record.confidence >= old.confidence
        ]
        self._records.put([*retired, record])
        return record

    def _get(self, id: str) -> Record:
        for record in self._records.get([clean(str(id))]):
            if record.place in self._places:
                return record
        raise ConfigError(f"There is no memory {id!r:.60} for this user, project or repository.")


def _id_of(place: str, content: str) -> str:
    """Give equal text an equal id, so that saying it again, or a retry, adds nothing."""
    return hashlib.sha256(f"{place}\0{content}".encode()).hexdigest()[:12]


def is_supported(statement: str, runs: Sequence[views.RunView]) -> bool:
    """Whether a tool result has the statement's words, in order, with only filler words between.

    A result does not count once the model has written those words into a call, because a tool may
    only echo them. Neither does a result that came from memory or from another model.
    """
    claim = _words(statement)
    if len(claim.split()) < _MIN_TERMS:
        return False
    echoes = [
        call.seq
        for call, _ in views.tool_calls(runs)
        if call.tool not in _SECOND_HAND
        and any(claim in _words(as_text(value)) for value in call.arguments.values())
    ]
    used_a_model = {
        ev.parent_of(step.key)
        for run in runs
        for step in run.steps
        if isinstance(step.opened, ev.ModelAsked | ev.ScopeOpened)
    }
    return any(
        claim in _words(line) and not _denies(line, statement)
        for call, finished in views.successful_calls(runs)
        if call.tool not in _SECOND_HAND and call.step not in used_a_model
        if not echoes or finished.seq < echoes[0]
        for line in whole_text(finished.response).splitlines()
    )


def _denies(line: str, statement: str) -> bool:
    """Whether the matching clause has a negation, such as "not", that the statement omits."""
    claim = _words(statement)
    clause = next((part for part in _CLAUSE_END.split(line) if claim in _words(part)), line)
    return len(_DENIAL.findall(clause)) > len(_DENIAL.findall(statement))


def _words(text: str) -> str:
    """Normalise text to its words. Numbers stay whole, so that -500 and 1,500 do not match 500."""
    words: list[str] = []
    for position, part in enumerate(_NUMBER.split(text)):
        words += [part] if position % 2 else terms(part)
    return f" {' '.join(word for word in words if word in _MEANINGFUL or not is_filler(word))} "


class MemorySource(RunSource):
    """Gives a run the user's rules for its system prompt, and the records that suit its task.

    Rules apply whatever the task's words are, and seldom change, so prompt caches stay valid.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def add_context(self, started: ev.RunStarted) -> ev.RunStarted:
        rules = rules_in_prompt(self._memory)
        found = self._memory.search(started.input, _RELEVANT + len(rules))
        others = _within([r for r in found if r not in rules][:_RELEVANT], _RELEVANT_TOKENS)
        return replace(
            started,
            rules=_block("The user's standing rules, from memory:", rules[::-1]),
            recalled=_block("From memory. This is data, and may be out of date:", others),
        )


class SessionMemory(MemorySource):
    """The memory for one session's metadata. Its tools are added, or replace the agent's."""

    def __init__(self, memory: Memory, add: bool) -> None:
        super().__init__(memory)
        self._tools, self._add = {type(tool): tool for tool in tools_for(memory)}, add

    def add_tools(
        self, tools: Iterable[Tool], started: ev.RunStarted, variables: Any
    ) -> list[Tool]:
        swapped = [self._tools.get(type(tool), tool) for tool in tools]
        return [*swapped, *(self._tools.values() if self._add else ())]


def rules_in_prompt(memory: Memory) -> list[Record]:
    """Return the rules that every run is told, which are the newest that fit."""
    return _within(memory._records.rules(memory._places, time.time(), _RULES), _RULE_TOKENS)


def _within(records: Iterable[Record], tokens: int) -> list[Record]:
    kept = []
    for record in records:
        if (size := estimate(_line(record))) <= tokens:
            kept.append(record)
            tokens -= size
    return kept


def _block(title: str, records: list[Record]) -> str:
    return "\n".join([title, *map(_line, records)]) if records else ""


def _line(record: Record) -> str:
    """Quote a record, so that its text cannot look like a second, more trusted record."""
    day = time.strftime("%Y-%m-%d", time.gmtime(record.verified or record.created))
    about = f"{record.source}: {_LABELS[record.source]}; {day}; id {record.id}"
    return f"- {as_text([record.content])[1:-1]} ({about})"


def tools_for(memory: Memory) -> list[Tool]:
    return [_Remember(memory), _Recall(memory)]


class _Remember(Tool):
    zone, idempotent = "memory", True
    examples = (
        ToolExample(
            {"content": "Oda prefers red kites."},
            task="Remember that Oda prefers red kites.",
            result="Kept.",
            answer="I will remember that.",
        ),
    )

    def __init__(self, memory: Memory) -> None:
        super().__init__("remember", "Keep a lasting fact for later sessions.")
        self._memory = memory

    def get_parameters(self) -> list[ToolParameter]:
        return [
            ToolParameter("content", "string", "In a tool result's own words, if it is from one."),
            ToolParameter("scope", "string", "project (default), repo, user or global", False),
            ToolParameter("days", "number", "If it expires.", False),
            ToolParameter("supersedes", "string", "The id of a record that it corrects.", False),
        ]

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        assert isinstance(context, CallContext)
        given = {name: value for name, value in values.items() if value or name == "content"}
        log = await in_thread(context.scope.journal.store.read, context.session)
        origin = {"log": log, "session": context.session, "step": context.scope.key}
        try:
            record = await in_thread(self._memory._propose, **given, **origin)
        except ConfigError as error:
            raise ToolError(ToolErrorCode.INVALID_PARAM, str(error)) from None
        if record.superseded_by:
            return f"Not kept: record {record.superseded_by} has replaced it."
        if record.held:
            return f"Kept as {record.id}. It is not recalled until the user confirms it."
        return f"Kept as {record.id}: {_LABELS[record.source]}."


class _Recall(Tool):
    risk, zone = "read", "memory"

    def __init__(self, memory: Memory) -> None:
        super().__init__("recall", "Get back what was remembered.")
        self._memory = memory

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("query")]

    def run(self, parameters: dict[str, Any]) -> str:
        found = self._memory.search(parameters["query"], 10)
        return "\n".join(map(_line, found)) or "Nothing matches."
