"""Commands that need only the store."""

import uuid
from argparse import Namespace
from datetime import datetime

import msgspec

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..providers.calling import as_sent
from ..runtime.asking import request_of
from ..runtime.session_log import SessionLog, fold
from ..session.state import State
from .output import one_line, print_json, print_text, say
from .settings import log_of, store_for
from .timeline import describe


def sessions(arguments: Namespace) -> int:
    found = store_for(arguments).sessions()
    if arguments.json:
        print_json(msgspec.to_builtins(found))
    elif not found:
        say("There are no sessions yet.")
    for info in () if arguments.json else found:
        when = datetime.fromtimestamp(info.updated).strftime("%Y-%m-%d %H:%M")
        print_text(f"{info.id:12}  {when}  {info.status:11}  {one_line(info.title, 60)}")
    return 0


def show(arguments: Namespace) -> int:
    events = log_of(store_for(arguments), arguments.session)
    if arguments.request:
        print_json(
            _request(events, arguments.request, arguments.session), None if arguments.json else 2
        )
        return 0
    began, requests = events[0].time, 0
    for event in events:
        if arguments.json:
            print_json(msgspec.to_builtins(event))
            continue
        began = event.time if isinstance(event, ev.RunStarted) else began
        line = one_line(describe(event), 160)
        if isinstance(event, ev.ModelAsked):
            requests += 1
            line += f" (request {requests})"
        print_text(f"{event.seq:4} {event.time - began:7.1f}s  {event.step:8} {line}")
    return 0


def _request(events: list[ev.Event], number: int, session: str) -> dict[str, object]:
    asked = [event for event in events if isinstance(event, ev.ModelAsked)]
    if number > len(asked):
        raise ConfigError(f"This session made {len(asked)} model calls, so there is no {number}.")
    event = asked[number - 1]
    request = request_of(fold(State(), events[: event.seq], session), event)
    replies = (e for e in events[event.seq :] if isinstance(e, ev.ModelAnswered))
    calling = next((e.response.calling for e in replies if e.step == event.step), "native")
    request = as_sent(request, calling)
    return {
        "model": event.model,
        "messages": [message.to_dict() for message in request.messages],
        "tools": [tool.to_dict() for tool in request.tools],
        **({"schema": request.schema} if request.schema else {}),
        **request.options,
    }


def fork(arguments: Namespace) -> int:
    store, branch = store_for(arguments), uuid.uuid4().hex[:12]
    log_of(store, arguments.session)
    SessionLog(store, arguments.session).fork(arguments.at, branch)
    if arguments.json:
        print_json({"id": branch, "session": branch})
    else:
        print_text(branch)
    return 0


def delete(arguments: Namespace) -> int:
    from ..core import rewind

    store = store_for(arguments)
    if all(info.id != arguments.session for info in store.sessions()):  # a damaged one can go too
        log_of(store, arguments.session)
    rewind.delete(store, arguments.session)
    return 0
