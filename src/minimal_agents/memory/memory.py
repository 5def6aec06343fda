"""`Memory`: stores and searches the records of one user, project and repository."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, get_args

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.memory import MemoryScope, Record, Source
from ..contracts.text import clean
from ..log import views
from ..log.variables import UNTRUSTED
from ..search import query_terms
from ..stores.opening import StoreSpec, open_store
from .evidence import is_supported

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

Matching = Callable[[Sequence[Sequence[str]]], list[list[str]]]


class Memory:
    """Long-term memory for an agent's `memory=`, kept in `store`: a path, a URL, or None for RAM.

    It sees the global records and those of its own `user`, `project` and `repo`, and no others.
    """

    def __init__(
        self, store: StoreSpec = None, *, user: str = "", project: str = "", repo: str = ""
    ) -> None:
        self._store = open_store(store)
        self._records = self._store.records
        owners = {"user": user, "project": project, "repo": repo, "global": ""}
        self._owners = {scope: clean(str(owner)) for scope, owner in owners.items()}
        self._places = [f"{scope}:{owner}" for scope, owner in self._owners.items()]

    def add(
        self,
        content: str,
        *,
        scope: MemoryScope = "project",
        days: float | None = None,
        supersedes: str = "",
    ) -> Record:
        """Store a user's rule. It expires after `days`, and replaces the record `supersedes`."""
        return self._keep(self._draft(content, "explicit_user_rule", scope, days, supersedes))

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
        """Confirm a record that the model proposed, which makes it a rule of the user's."""
        source: Source = "explicit_user_rule"
        confirmed = {"source": source, "confidence": _CONFIDENCE[source], "verified": time.time()}
        return self._keep(replace(self._get(id), held=False, superseded_by="", **confirmed))

    def forget(self, id: str) -> None:
        """Delete a record permanently. An unknown id raises `ConfigError`."""
        self._records.delete(self._get(id).id)

    def search(self, query: str, limit: int = 5) -> Found:
        """Return up to `limit` active records that match the query's words, the best first."""
        here = self._places, time.time(), _MATCHES_PER_TERM
        ids = _best_ids(query, lambda groups: self._records.matching(groups, *here), limit)
        return sorted(self._records.get(ids), key=lambda record: ids.index(record.id))

    def list(self) -> Found:
        """Return the records that are active or wait for confirmation, the newest first."""
        now = time.time()
        records = self._records.every(self._places)
        return [r for r in records if not r.superseded_by and (r.expires or math.inf) > now]

    def _rules(self, limit: int) -> Found:
        return self._records.rules(self._places, time.time(), limit)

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
        for known in self._records.get([draft.id]):
            if known.in_force_until > draft.created:
                if held or known.confidence > draft.confidence:
                    return known
                draft = replace(draft, created=known.created)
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
        # Equal text gets an equal id, so that saying it again, or a retry, adds nothing.
        id = hashlib.sha256(f"{scope}:{owner}\0{content}".encode()).hexdigest()[:12]
        return Record(
            id,
            content,
            scope,
            owner,
            source,
            _CONFIDENCE[source],
            created=now,
            verified=None if source == "agent_summary" else now,
            expires=days and now + days * _DAY,
            supersedes=supersedes and self._get(supersedes).id,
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


def _best_ids(query: str, matching: Matching, limit: int) -> list[str]:
    """Return the ids of the best matches. Among equals, the newest is first.

    Ranking every match of a common word takes time in proportion to the store. So each term gives
    only its newest matches, and a term with fewer matches has more weight.
    """
    terms = query_terms(query)
    found = matching([[term] for term in terms])
    common = [term for term, ids in zip(terms, found, strict=True) if len(ids) == _MATCHES_PER_TERM]
    if common:  # an older record that has several of the terms must not be missed
        present = [term for term, ids in zip(terms, found, strict=True) if ids]
        pairs = [pair for pair in pairwise(present) if not set(pair).isdisjoint(common)]
        found += matching([present, *pairs[:_PAIRS]])
    scores: dict[str, float] = defaultdict(float)
    for ids in found:
        for id in ids:
            scores[id] += math.log(1 + 2 * _MATCHES_PER_TERM / len(ids))
    return sorted(scores, key=scores.__getitem__, reverse=True)[:limit]
