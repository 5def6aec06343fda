"""The HTTP API. It keeps no state of its own, so it may be killed at any time."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from agents import follow_up, order_id, support
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import PositiveInt

from minimal_agents import ConfigError, Session, SessionBusy

if TEMPORAL := os.environ.get("TEMPORAL_ADDRESS"):  # then worker.py advances the runs
    from minimal_agents.temporal import Workers

    support_workers, follow_up_workers = Workers(support), Workers(follow_up)

ACCOUNTS = {  # by bearer token. Put your own sign-in here.
    f"{tenant}-{user}": (role, {"tenant": tenant, "user": user})
    for tenant in ("acme", "globex")
    for user, role in {"ann": "customer", "maria": "manager", "post": "carrier"}.items()
}


def signed_in(role: str) -> Any:
    def who(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Any:
        has_role, metadata = ACCOUNTS.get(token.credentials, (None, None))
        if has_role != role:
            raise HTTPException(403)
        return metadata

    return Depends(who)


Customer = Annotated[dict[str, str], signed_in("customer")]
Manager = Annotated[dict[str, str], signed_in("manager")]
Carrier = Annotated[dict[str, str], signed_in("carrier")]


def open_chat(who: Customer) -> Session:  # it blocks, and FastAPI runs a plain `def` on a thread
    return support.session(f"{who['tenant']}:{who['user']}:chat", metadata=who)


Chat = Annotated[Session, Depends(open_chat)]
Text = Annotated[str, Body(max_length=4000)]


def sessions_of(tenant: str, status: str | None = None) -> Iterator[Session]:
    last = None
    while page := support.sessions(status=status, metadata={"tenant": tenant}, before=last):
        yield from (support.session(info.id) for info in page)
        last = page[-1]


@contextlib.asynccontextmanager
async def working(_: FastAPI) -> AsyncIterator[None]:
    """Wake timers, and go on with whatever a crash has interrupted."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(agent.work()) for agent in (support, follow_up) if not TEMPORAL]
        yield
        for task in tasks:
            task.cancel()


app = FastAPI(lifespan=working)


@app.exception_handler(ConfigError)  # such as a question that has been answered already
@app.exception_handler(SessionBusy)
def conflict(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)


@app.post("/chat", status_code=202)
async def say(who: Customer, chat: Chat, id: Text, text: Text) -> None:
    """Store a message. Sending the same `id` again changes nothing."""
    if TEMPORAL:
        await support_workers.submit(chat.id, text, when_busy="queue", key=id, metadata=who)
    else:
        await chat.start(text, when_busy="queue", idempotency_key=id)


@app.get("/chat/events", response_class=EventSourceResponse)
async def events(
    chat: Chat, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """Stream the answers. Tool calls, reasoning and the causes of failures stay on the server."""
    async for event in chat.follow(after=last_event_id):
        if event.type == "text_delta" and event.is_answer:
            yield ServerSentEvent(event="delta", data=event.text)
        elif event.type == "run_ended":
            answered = event.status in ("done", "limit", "refused")
            text = event.text if answered else "Sorry, we cannot answer just now."
            yield ServerSentEvent(event="answer", data=text, id=str(event.seq))


@app.get("/chat")
def history(chat: Chat) -> list[dict[str, str]]:
    return [{"role": message.role, "text": message.content} for message in chat.messages()]


@app.get("/approvals")
def approvals(who: Manager) -> list[dict[str, Any]]:
    return [
        {
            "url": f"/approvals/{session.id}/{asked.step}/{asked.seq}",
            "question": asked.question,
            "arguments": asked.arguments,
        }
        for session in sessions_of(who["tenant"], "waiting")
        if (result := session.result)
        for asked in result.pending
    ]


@app.post("/approvals/{id}/{step}/{seq}", status_code=202)
async def decide(
    who: Manager,
    id: str,
    step: str,
    seq: int,
    approve: Annotated[bool, Body()],
    cents: Annotated[PositiveInt | None, Body()] = None,
) -> None:
    """Deny a refund, or approve it, for another amount if `cents` is given."""
    owner = await asyncio.to_thread(lambda: support.session(id).metadata)
    if owner.get("tenant") != who["tenant"]:
        raise HTTPException(404)
    changed, by = {"cents": cents} if cents else None, who["user"]
    if TEMPORAL and approve:
        await support_workers.approve(id, step, seq=seq, arguments=changed, by=by)
    elif TEMPORAL:
        await support_workers.deny(id, step, seq=seq, by=by)
    elif approve:
        await support.session(id).approve(seq=seq, arguments=changed, by=by)
    else:
        await support.session(id).deny(seq=seq, by=by)


@app.post("/webhooks/delivered", status_code=202)
async def delivered(
    who: Carrier, id: Text, user: Text, order: Annotated[int, Body()], place: Text
) -> None:
    """The carrier may send an event twice, or before the order is tracked."""
    session = order_id(who["tenant"], user, order)
    if TEMPORAL:
        await follow_up_workers.signal(session, "delivered", place, key=id)
    else:
        await follow_up.session(session).signal("delivered", place, idempotency_key=id)


@app.get("/bill")
def bill(who: Manager) -> dict[str, int]:
    return {"tokens": sum(session.usage.total_tokens for session in sessions_of(who["tenant"]))}
