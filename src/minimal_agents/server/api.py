"""The JSON API. Each route's docstring and body type go into the OpenAPI document."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..context.past_request import PastRequest
from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.messages import Usage
from ..contracts.result import Result
from ..core import Session
from ..core.session import WhenBusy, runner_of, without_held_text
from ..log.views import SessionView
from ..runtime import answers, commands
from ..runtime.worker import result_for
from ..stores.nonblocking import off_loop
from ..tools.results import to_response
from .http import data, idempotency_key, read, reply, stream
from .service import Service

_IDLE_POLLS = 50  # between keep-alives
_CACHED_VIEWS = 16


class Resume(Struct, forbid_unknown_fields=True, kw_only=True):
    wait: Annotated[bool, Meta(description="Reply only once the run ends or waits.")] = False


class Input(Resume):
    text: str
    skill: str = ""
    when_busy: WhenBusy = "refuse"
    metadata: Annotated[dict[str, Any], Meta(description="Who a new session is for.")] | None = None
    images: Annotated[list[bytes], Meta(description="PNG, JPEG, GIF or WebP files.")] = []


class Signal(Resume):
    name: Annotated[str, Meta(min_length=1)]
    value: Any = None


_Seq = Annotated[int, Meta(ge=1, description="The seq of a pending question.")]


class Answer(Resume):
    seq: _Seq | None = None
    step: Annotated[str, Meta(description="Its step, if there is no seq. A step can recur.")] = ""
    text: Annotated[str, Meta(description="The answer's words, or the reason to deny.")] = ""
    by: Annotated[str, Meta(description="Who answers.")] = ""

    def __post_init__(self) -> None:
        if not (self.seq or self.step):  # it could answer a question that nobody has seen
            raise ValueError("Name the question by its `seq`, or by its `step`")


class Approval(Answer):
    arguments: Annotated[dict[str, Any], Meta(description="The call's arguments to change.")] = {}


class Resolution(Resume):
    seq: _Seq
    result: Annotated[Any, Meta(description="What the call returned: text or any JSON value.")]
    by: str = ""


class Fork(Struct, forbid_unknown_fields=True):
    at: Annotated[int, Meta(ge=1, description="The last event to keep.")] | None = None


class SessionStatus(Struct, kw_only=True):
    """The status of a session's latest run: a result's status, `running` or `rewound`."""

    id: str
    status: str
    text: str = ""
    pending: list[ev.HumanAsked] = []
    usage: Usage = Usage()
    writable: bool = True
    waits: list[ev.WaitStarted] = []


SessionStatus.__name__ = "Standing"  # the schema's released name, which generated clients use


@dataclass
class _CachedView:
    session: Session  # kept, so that its state is not read again for each request
    view: SessionView = field(default_factory=SessionView)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Api:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._views: dict[str, _CachedView] = {}  # by session, the most recently read last

    async def sessions(self, request: Request) -> Response:
        """List sessions, the latest first."""
        query = request.query_params
        try:
            metadata = msgspec.json.decode(query.get("metadata", "{}"), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            raise HTTPException(400, "metadata must be a JSON object.") from None
        listing = partial(
            self._service.agent.sessions,
            status=query.get("status"),
            metadata=metadata,
            limit=whole_number(query.get("limit", "200")),
            before=query.get("before"),
        )
        return reply(await off_loop(listing))

    async def start(self, request: Request) -> Response:
        """Start a session with its first input."""
        return await self._input(request, self._service.opened_by(idempotency_key(request)))

    async def input(self, request: Request) -> Response:
        """Send input to a session, which is made if it is new."""
        return await self._input(request, self._service.agent.session(request.path_params["id"]))

    async def status(self, request: Request) -> Response:
        """The status of a session's latest run."""
        return await self._status_reply(await self._session(request))

    async def approve(self, request: Request) -> Response:
        """Say yes to a pending question."""
        return await self._answer(request, Approval)

    async def deny(self, request: Request) -> Response:
        """Say no to a pending question."""
        return await self._answer(request, Answer)

    async def resolve(self, request: Request) -> Response:
        """Say that a call with an unknown outcome did happen, and give its result."""
        session, given = await self._session(request), await read(request, Resolution)
        answer = answers.Answer(False, seq=given.seq, result=to_response(given.result), by=given.by)
        return await self._resume(request, session, answer, given.wait)

    async def resume(self, request: Request) -> Response:
        """Resume a run that failed, was cancelled or was interrupted. This approves nothing."""
        session, given = await self._session(request), await read(request, Resume)
        return await self._resume(request, session, None, given.wait)

    async def signal(self, request: Request) -> Response:
        """Send a signal to a run that waits for it, now or later."""
        session = self._service.agent.session(request.path_params["id"])  # it may not have begun
        given = await read(request, Signal)
        await self._service.signal(session, given.name, given.value, idempotency_key(request))
        if not (started := (await runner_of(session).refresh()).run.started).seq:
            kept = "The signal is kept for this session's first run."
            return reply(SessionStatus(id=session.id, status="waiting", text=kept), 202)
        return await self._accepted(session, started, given.wait)

    async def cancel(self, request: Request) -> Response:
        """Stop the run, or withdraw its questions."""
        session = await self._session(request)
        await self._service.cancel(session, idempotency_key(request))
        return await self._status_reply(session)

    async def fork(self, request: Request) -> Response:
        """Branch a session. The branch does nothing until it is resumed or given input."""
        session, given = await self._session(request), await read(request, Fork)
        branch = await self._service.fork(session, given.at, idempotency_key(request))
        return await self._status_reply(branch, 201)

    async def events(self, request: Request) -> Response:
        """The log after `Last-Event-ID`, then live events and deltas, until the run stops."""
        session, query = await self._session(request), request.query_params
        after = whole_number(request.headers.get("last-event-id") or query.get("after", "0"))

        async def lines() -> AsyncIterator[bytes]:
            idle = 0
            async for item in self._service.follow(session, after, query.get("follow") == "true"):
                if item is None:
                    if idle % _IDLE_POLLS == 0:
                        yield b": waiting\n\n"
                    idle += 1
                else:
                    id_line = b"id: %d\n" % item.seq if isinstance(item, ev.Event) else b""
                    yield id_line + data(without_held_text(item))

        return stream(lines())

    async def runs(self, request: Request) -> Response:
        """Runs with their steps, or only those that changed since the event `after`."""
        session, after = await self._session(request), request.query_params.get("after", "0")
        async with self.view_of(session) as view:
            return reply(view.changes(whole_number(after)))

    async def request(self, request: Request) -> Response:
        """A model call's request, rebuilt from the log in Chat Completions form. Count from 1."""
        session, number = await self._session(request), whole_number(request.path_params["number"])
        return reply(PastRequest(await off_loop(session.events), number, session.id).to_dict())

    @contextlib.asynccontextmanager
    async def view_of(self, session: Session) -> AsyncIterator[SessionView]:
        """Give a session's runs and steps, which do not change within the block."""
        cached = self._views[session.id] = self._views.pop(session.id, _CachedView(session))
        cached.session, read_after = session, partial(self._service.store.read, session.id)
        if len(self._views) > _CACHED_VIEWS:
            del self._views[next(iter(self._views))]
        async with cached.lock:
            view, cached.view = cached.view, SessionView()  # a read that fails leaves none behind
            cached.view = await off_loop(view.caught_up, read_after)
            yield cached.view

    async def _session(self, request: Request) -> Session:
        return await self._service.session(request.path_params["id"])

    async def _input(self, request: Request, session: Session) -> Response:
        given = await read(request, Input)
        options: dict[str, Any] = {"images": given.images} if given.images else {}
        options |= {"skill": given.skill, "skill_args": given.text} if given.skill else {}
        key, agent = idempotency_key(request), self._service.agent
        session = await off_loop(partial(agent.session, session.id, metadata=given.metadata))
        if given.when_busy != "refuse":
            start = commands.Start(given.text, options, key)
            key = await self._service.post(session, start, given.when_busy == "steer")
            if not given.wait:
                return await self._status_reply(session, 202)
            return reply(_of(await result_for(runner_of(session), key, advance=False)))
        started = await self._service.submit(session, given.text, options, key)
        return await self._accepted(session, started, given.wait)

    async def _answer(self, request: Request, body: type[Answer]) -> Response:
        session, given = await self._session(request), await read(request, body)
        changed = given.arguments if isinstance(given, Approval) else None
        answer = answers.Answer(
            body is Approval, given.text, given.seq, given.step, None, changed, given.by
        )
        return await self._resume(request, session, answer, given.wait)

    async def _resume(
        self, request: Request, session: Session, answer: answers.Answer | None, wait: bool
    ) -> Response:
        command = commands.Resume(answer, idempotency_key(request))
        try:
            started = await self._service.resume(session, command)
        except ConfigError as error:  # the request is valid, but the session's state has changed
            raise SessionBusy(str(error)) from None
        return await self._accepted(session, started, wait)

    async def _accepted(self, session: Session, started: ev.RunStarted, wait: bool) -> Response:
        if not wait:
            return await self._status_reply(session, 202)
        return reply(_of(await self._service.outcome(session, started)))

    async def _status_reply(self, session: Session, code: int = 200) -> Response:
        return reply(await self.status_of(session), code)

    async def status_of(self, session: Session) -> SessionStatus:
        state, fault = await runner_of(session).refresh(), self._service.fault_of(session.id)
        if result := state.result(session.id):
            status = _of(result)
        elif state.is_open or not state.seq:
            status = SessionStatus(
                id=session.id, status="failed" if fault else "running", text=fault
            )
        else:
            pending = state.run.pending
            name = "waiting" if pending else "rewound"
            status = SessionStatus(id=session.id, status=name, pending=pending)
        status.writable = self._service.may_write(state)
        return status


def _of(result: Result) -> SessionStatus:
    fields = ("status", "text", "pending", "usage", "waits")
    return SessionStatus(id=result.session, **{name: getattr(result, name) for name in fields})


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 15):
        raise HTTPException(400, f"{text!r:.40} is not a whole number of up to 15 digits.")
    return int(text)
