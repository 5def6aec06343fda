"""The `sessions` and `show` commands, which only read the store."""

from argparse import Namespace
from datetime import datetime

import msgspec

from ...contracts import events as ev
from ...contracts.errors import ConfigError
from ...runtime.requests import PastRequest
from ..output import one_line, print_json, print_text, say
from ..settings import log_of, store_for
from ..timeline import describe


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
    if arguments.case:
        from ...evals.export import as_case

        print(as_case(events))
        return 0
    if arguments.tokens and not arguments.request:
        raise ConfigError("--tokens breaks down one request; say which with --request N.")
    if arguments.request:
        _show_request(PastRequest(events, arguments.request, arguments.session), arguments)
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


def _show_request(request: PastRequest, arguments: Namespace) -> None:
    if not arguments.tokens:
        return print_json(request.to_dict(), None if arguments.json else 2)
    tokens = request.tokens()
    if arguments.json:
        return print_json(tokens)
    totals = {
        "in all, estimated": tokens["estimated"],
        "reported by the server": tokens["reported"],
    }
    rows = (tokens["sources"] | totals).items()
    return print_text("\n".join(f"{count:8,}  {source}" for source, count in rows if count))
