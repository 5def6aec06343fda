"""The routes that only the page uses. They change with it, and are no part of the JSON API.

The page asks for what changed, and holds no connection open: a browser allows six to one server.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..contracts import events as ev
from ..contracts.errors import StoreError
from ..contracts.model import Delta, ReasoningDelta, Retrying, TextDelta
from ..contracts.store import SessionInfo
from ..contracts.text import clean
from ..core import Session
from ..core.agent_base import add_observer
from ..core.session import runner_of
from ..log.views import RunChanges, RunView, SessionView, has_failed
from ..runtime import schedules
from ..stores.nonblocking import off_loop
from ..threads import in_thread
from ..tools.builtin.shell.command import watch_output
from ..tools.builtin.shell.jobs import running_jobs
from . import uploads
from .api import Api, whole_number
from .http import read, reply
from .markdown import Tree, tree_of
from .service import NotFound, Service

_LISTED = 50  # sessions in one reply
_SEARCH_SECONDS = 0.5  # for one reply; the page then asks for the rest
_COUNTED = 100  # of the latest waiting sessions, for the number beside the filter
_OUTPUT_LINES, _OUTPUT_WIDTH = 8, 300  # of a running command
_PICK_UP_SECONDS = 10
_AROUND_MATCH = 40  # characters


class Upload(Struct, forbid_unknown_fields=True):
    name: str
    data: bytes


@dataclass
class _Reply:
    """What has come so far of a model's reply."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    retries: list[dict[str, Any]] = field(default_factory=list)
    is_answer: bool = False
    heard: float = 0.0  # the time of the last delta


class _Progress:
    """What a run that this process advances has streamed. The log has none of it."""

    def __init__(self, session: str) -> None:
        self.replies: dict[str, _Reply] = {}  # by step
        self._output: dict[str, deque[str]] = {}  # by the idempotency key of a running command
        self._keys: dict[str, str] = {}  # by step
        self.watching = contextlib.ExitStack()
        self.watching.enter_context(watch_output(session, self._add_output))

    def add(self, item: ev.Event | Delta) -> None:
        if isinstance(item, ev.ModelAnswered | ev.ModelFailed | ev.ToolFinished):
            self.replies.pop(item.step, None)
            self._output.pop(self._keys.pop(item.step, ""), None)
        elif isinstance(item, ev.ToolStarted):
            self._keys[item.step] = item.idempotency_key
        elif isinstance(item, TextDelta | ReasoningDelta | Retrying):
            so_far = self.replies.setdefault(item.step, _Reply())
            so_far.heard = now = time.time()
            if isinstance(item, Retrying):
                so_far.text, so_far.reasoning = [], []
                so_far.retries.append({"reason": item.reason, "time": now + item.delay})
            elif isinstance(item, TextDelta):
                so_far.text.append(item.text)
                so_far.is_answer = item.is_answer
            else:
                so_far.reasoning.append(item.text)

    def output(self) -> dict[str, str]:
        """The last lines of each running command, without any key in them."""
        return {
            key: "\n".join(clean(line)[:_OUTPUT_WIDTH] for line in lines.copy())
            for key, lines in self._output.copy().items()
        }

    def _add_output(self, key: str, text: str) -> None:
        self._output.setdefault(key, deque(maxlen=_OUTPUT_LINES)).extend(text.splitlines())


class PageApi:
    def __init__(self, service: Service, api: Api) -> None:
        self._service, self._api, self._store = service, api, service.store
        self._progress: dict[str, _Progress] = {}  # by session
        self._parent = lru_cache(maxsize=4096)(self._read_parent)
        self._asks = lru_cache(maxsize=4096)(self._read_asks)
        add_observer(service.agent, self._observe)

    def routes(self) -> list[Route]:
        return [
            Route("/api/page/sessions", self.sessions),
            Route("/api/page/session", self.session),
            Route("/api/page/result", self.result),
            Route("/api/page/schedules", self.schedules),
            Route("/api/page/files", self.upload, methods=["POST"]),
        ]

    async def sessions(self, request: Request) -> Response:
        """One page of sessions. `next` is the `before` of the following page, if there is one."""
        query = request.query_params
        try:
            before = msgspec.json.decode(query.get("before", "null"), type=tuple[float, str] | None)
        except msgspec.DecodeError:
            raise HTTPException(400, "before must be the `next` of an earlier reply.") from None
        words = query.get("search", "").casefold().split()
        return reply(await in_thread(self._list, words, query.get("asking") == "true", before))

    async def session(self, request: Request) -> Response:
        """All that the page shows of one session. Of its runs, only what changed after `since`."""
        session = await self._service.session(request.query_params.get("id", ""))
        since = whole_number(request.query_params.get("since", "0"))
        # A message or a reply moves into the log, so the log is read last and nothing is missed.
        inbox = await off_loop(self._store.inbox, session.id)
        progress = self._progress.get(session.id)
        replies, output = (progress.replies.copy(), progress.output()) if progress else ({}, {})
        status = await self._api.status_of(session)
        if status.status == "running" and await self._is_interrupted(session):
            status.status = "interrupted"
        async with self._api.view_of(session) as view:
            changes = _without_known_pictures(view.changes(since), since)
            queued = [
                {"key": entry.key, "kind": entry.kind, "text": message.input}
                for entry in inbox
                if (message := entry.started) and message.key not in view.keys
            ]
            shown = {
                "now": time.time(),
                "status": status,
                "parent": view.parent,
                "changes": changes,
                "failed": _failed_calls(changes),
                "queued": queued,
                "output": output,
                "jobs": await in_thread(running_jobs, session.id),
                "background": await self._background_calls(view),
            }
            return reply(shown | await in_thread(_parsed, changes, replies))

    async def _is_interrupted(self, session: Session) -> bool:
        """Whether an open run's writer has died. A run that was just submitted has none yet."""
        is_recent = time.time() - (await runner_of(session).refresh()).time < _PICK_UP_SECONDS
        return not (is_recent or await off_loop(self._store.is_held, session.id))

    async def _background_calls(self, view: SessionView) -> list[dict[str, Any]]:
        """The calls that went to sessions of their own, and have not ended there."""
        calls = []
        for step in view.steps.values():
            if (id := step.started and step.started.background) and f"{id} ended" not in view.keys:
                run = (await runner_of(self._service.agent.session(id)).refresh()).run
                status = run.ended.status if run.ended else "running"
                if run.started.call and status not in ("done", "cancelled"):
                    facts = {"title": run.started.input, "asks": bool(run.pending)}
                    calls.append({"id": id, "status": status, **facts})
        return calls

    async def result(self, request: Request) -> Response:
        """The whole of a tool's result that was cut."""
        session = await self._service.session(request.query_params.get("id", ""))
        name = request.query_params.get("artifact", "")
        if (text := await off_loop(self._store.get_artifact, session.id, name)) is None:
            raise NotFound(f"Session {session.id!r} has no result named {name!r:.80}.")
        return reply({"text": text})

    async def schedules(self, _: Request) -> Response:
        """The store's schedules, without the settings and scripts that they keep."""
        shown = ("name", "task", "cron", "time_zone")
        found = []
        for info in await in_thread(schedules.list_schedules, self._store):
            facts = asdict(info)
            schedule = facts.pop("schedule")
            found.append(facts | {name: getattr(schedule, name) for name in shown})
        return reply(found)

    async def upload(self, request: Request) -> Response:
        """Take an attached file, and reply with the text that stands for it in the message."""
        given = await read(request, Upload)
        read_only = self._service.agent.config.mode == "read-only"
        attach = partial(uploads.attach, given.name, given.data, self._service.workspace, read_only)
        return reply({"text": await in_thread(attach)})

    def _observe(self, session: str, item: ev.Event | Delta) -> None:
        if isinstance(item, ev.RunEnded | ev.RunResumed):
            if progress := self._progress.pop(session, None):
                progress.watching.close()
        elif progress := self._progress.get(session):
            progress.add(item)
        elif isinstance(item, ev.ToolStarted) or not isinstance(item, ev.Event):
            self._progress.setdefault(session, _Progress(session)).add(item)

    # The list of sessions. These methods block.

    def _list(
        self, words: list[str], asking: bool, before: tuple[float, str] | None
    ) -> dict[str, Any]:
        found: list[dict[str, Any]] = []
        deadline, rest = time.monotonic() + _SEARCH_SECONDS, None
        for info in self._each("waiting" if asking else None, before):
            if rest and (len(found) == _LISTED or time.monotonic() > deadline):
                break
            rest = info.updated, info.id
            asks = info.status == "waiting" and self._asks(info.id, info.updated)
            if (asks or not asking) and (match := self._match(info, words)) is not None:
                parent = self._parent(info.id, info.title)
                found.append(asdict(info) | {"asks": asks, "parent": parent, "match": match})
        else:
            rest = None
        waiting = self._store.sessions(_COUNTED, "waiting")
        return {
            "agent": self._service.agent.name,
            "sessions": found,
            "next": rest,
            "schedules": len(self._store.inbox(schedules.INBOX)),
            "asking": sum(self._asks(info.id, info.updated) for info in waiting),
        }

    def _each(self, status: str | None, before: tuple[float, str] | None) -> Iterator[SessionInfo]:
        while some := self._store.sessions(_LISTED + 1, status, {}, before):
            yield from some
            before = some[-1].updated, some[-1].id

    def _match(self, info: SessionInfo, words: list[str]) -> str | None:
        """Return None unless a session has every word. Quote a match that its title lacks."""
        if not (words := [w for w in words if w not in f"{info.id} {info.title}".casefold()]):
            return ""
        said = " ".join(" ".join(map(_said, ev.without_rewound(self._log(info.id)))).split())
        folded = said.casefold()
        if not all(word in folded for word in words):
            return None
        start = max(folded.index(words[0]) - _AROUND_MATCH // 4, 0)
        return "…" * bool(start) + said[start : start + len(words[0]) + 2 * _AROUND_MATCH]

    def _log(self, id: str) -> list[ev.Event]:
        try:
            return self._store.read(id)
        except StoreError:  # one damaged log must not hide the list; opening it says what is wrong
            return []

    def _read_parent(self, id: str, title: str) -> str:
        """The title is part of the cache's key, since an id can be deleted and used again."""
        return next((e.parent for e in reversed(self._log(id)) if isinstance(e, ev.Forked)), "")

    def _read_asks(self, id: str, updated: float) -> bool:
        """Whether a session waits for a person, and not only for a time or a signal."""
        try:
            return bool(runner_of(self._service.agent.session(id)).state().run.pending)
        except StoreError:
            return False


def _said(event: ev.Event) -> str:
    if isinstance(event, ev.RunStarted):
        return event.input
    return event.text if isinstance(event, ev.Steered | ev.RunEnded) else ""


def _without_known_pictures(changes: RunChanges, since: int) -> RunChanges:
    """A run is sent each time that it changes. Its pictures are large, and are sent once."""

    def lighter(run: RunView) -> RunView:
        started = replace(run.started, images=()) if run.started.seq <= since else run.started
        steers = [replace(one, images=()) if one.seq <= since else one for one in run.steers]
        return replace(run, started=started, steers=steers)

    return changes if changes.complete else replace(changes, runs=list(map(lighter, changes.runs)))


def _failed_calls(changes: RunChanges) -> list[int]:
    """Return the seq of each result that is a failure, such as a command's bad exit code."""
    ends = (step.outcome for run in changes.runs for step in run.steps)
    return [end.seq for end in ends if isinstance(end, ev.ToolFinished) and has_failed(end)]


def _parsed(changes: RunChanges, replies: dict[str, _Reply]) -> dict[str, Any]:
    """Parse what the model wrote: `prose` by the seq of its event, and `replies` by their step."""
    prose: dict[int, Tree] = {}
    for run in changes.runs:
        if end := run.ended:
            prose[end.seq] = tree_of(end.partial if end.status == "cancelled" else end.text)
        for step in run.steps:
            if isinstance(step.outcome, ev.ModelAnswered) and step.outcome.response.content:
                prose[step.outcome.seq] = tree_of(step.outcome.response.content)
    so_far = {
        step: vars(one) | {"text": tree_of("".join(one.text)), "reasoning": "".join(one.reasoning)}
        for step, one in replies.items()
    }
    return {"prose": prose, "replies": so_far}
