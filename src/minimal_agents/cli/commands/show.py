"""The `sessions` and `show` commands, which only read the store."""

from argparse import Namespace
from datetime import datetime

from ...context.past_request import PastRequest
from ...contracts import events as ev
from ...contracts.errors import ConfigError
from ..output import describe, one_line, print_json, print_result, say
from ..settings import log_of, store_for


def sessions(arguments: Namespace) -> None:
    found, lines = store_for(arguments).sessions(), []
    for info in found:
        when = datetime.fromtimestamp(info.updated).strftime("%Y-%m-%d %H:%M")
        lines.append(f"{info.id:12}  {when}  {info.status:11}  {one_line(info.title, 60)}")
    print_result(arguments, found, "\n".join(lines))
    if not (found or arguments.json):
        say("There are no sessions yet.")


def show(arguments: Namespace) -> None:
    events = log_of(store_for(arguments), arguments.session)
    if arguments.case:
        from ...evals.cases import as_case

        print(as_case(events))
    elif arguments.tokens and not arguments.request:
        raise ConfigError("--tokens breaks down one request; say which with --request N.")
    elif arguments.request:
        _show_request(PastRequest(events, arguments.request, arguments.session), arguments)
    else:
        _show_log(events, arguments)


def _show_log(events: list[ev.Event], arguments: Namespace) -> None:
    began, requests = events[0].time, 0
    for event in events:
        began = event.time if isinstance(event, ev.RunStarted) else began
        line = f"{event.seq:4} {event.time - began:7.1f}s  {event.step:8} "
        line += one_line(describe(event), 160)
        if isinstance(event, ev.ModelAsked):
            requests += 1
            line += f" (request {requests})"
        print_result(arguments, event, line)


def _show_request(request: PastRequest, arguments: Namespace) -> None:
    if not arguments.tokens:
        return print_json(request.to_dict(), None if arguments.json else 2)
    tokens = request.tokens()
    totals = {"in all, estimated": "estimated", "reported by the server": "reported"}
    rows = tokens["sources"] | {label: tokens[key] for label, key in totals.items()}
    lines = (f"{count:8,}  {source}" for source, count in rows.items() if count)
    return print_result(arguments, tokens, "\n".join(lines))
