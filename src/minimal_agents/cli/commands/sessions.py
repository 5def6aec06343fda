"""The commands that read or change stored sessions without loading an agent."""

import sys
import uuid
from argparse import Namespace
from datetime import datetime

import msgspec

from ...context.past_request import PastRequest
from ...contracts import events as ev
from ...contracts.errors import ConfigError
from ...contracts.text import YES
from ...core import rewind as rewinding
from ...log import views
from ...runtime import branches
from ...runtime.runner import Runner
from ..output import describe, every_call_in, one_line, print_json, print_result, print_text, say
from ..rewind_summary import describe_rewind
from ..settings import log_of, store_for

_WIDTH = 160  # characters of an event's text in `show`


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
    elif arguments.script:
        script = _latest_script(events, arguments.session)
        print_result(arguments, {"script": script}, script)
    elif arguments.tokens and not arguments.request:
        raise ConfigError("--tokens breaks down one request; say which with --request N.")
    elif arguments.request:
        _show_request(PastRequest(events, arguments.request, arguments.session), arguments)
    else:
        _show_log(events, arguments)


def _latest_script(events: list[ev.Event], session: str) -> str:
    from ...tools.builtin.code.tool import NAME, script_in

    calls = views.tool_calls(views.runs(events))
    scripts = [call.arguments["code"] for call, step in calls if call.tool == NAME and step.started]
    if not scripts:
        raise ConfigError(
            f"Session {session!r} has run no script. The model needs --code for that."
        )
    return script_in(scripts[-1]).rstrip()


def _show_log(events: list[ev.Event], arguments: Namespace) -> None:
    began, requests = events[0].time, 0
    for event in events:
        began = event.time if isinstance(event, ev.RunStarted) else began
        columns = f"{event.seq:4} {event.time - began:7.1f}s  {event.step:8} "
        line = columns + one_line(describe(event), _WIDTH)
        if isinstance(event, ev.ModelAnswered) and (thought := event.response.reasoning.strip()):
            line += "\n" + " " * len(columns) + one_line(f"thought: {thought}", _WIDTH)
        if isinstance(event, ev.ModelAsked):
            requests += 1
            line += f" (request {requests})"
        if traceback := _traceback_in(event):
            line += f"\n{traceback.rstrip()}"
        if isinstance(event, ev.HumanAsked) and event.calls:
            line += f"\n{every_call_in(event)}"
        print_result(arguments, event, line)


def _traceback_in(event: ev.Event) -> str:
    if isinstance(event, ev.ToolFinished):
        return str((event.response.error_info or {}).get("traceback", ""))
    return event.traceback if isinstance(event, ev.RunEnded) else ""


def _show_request(request: PastRequest, arguments: Namespace) -> None:
    if not arguments.tokens:
        return print_json(request.to_dict(), None if arguments.json else 2)
    tokens = request.tokens()
    totals = {"in all, estimated": "estimated", "reported by the server": "reported"}
    rows = tokens["sources"] | {label: tokens[key] for label, key in totals.items()}
    lines = (f"{count:8,}  {source}" for source, count in rows.items() if count)
    return print_result(arguments, tokens, "\n".join(lines))


def fork(arguments: Namespace) -> None:
    branch = uuid.uuid4().hex[:12]
    branches.fork(_runner(arguments), arguments.at, branch)
    print_result(arguments, {"id": branch, "session": branch}, branch)


def cancel(arguments: Namespace) -> None:
    _runner(arguments).cancel()


def delete(arguments: Namespace) -> None:
    store = store_for(arguments)
    if all(info.id != arguments.session for info in store.sessions()):
        log_of(store, arguments.session)  # skipped for a listed session, which may be damaged
    rewinding.delete(store, arguments.session)


def _runner(arguments: Namespace) -> Runner:
    log_of(store := store_for(arguments), arguments.session)
    return Runner(store, arguments.session)


def rewind(arguments: Namespace) -> int:
    runner, agreed = _runner(arguments), arguments.yes
    seen = runner.state().seq
    plan = rewinding.rewind_in_detail(runner, arguments.to, dry_run=not agreed)
    report = plan.report
    if not arguments.json:
        print_text(describe_rewind(plan, runner.session, agreed))
    if not agreed and not arguments.json and sys.stdin and sys.stdin.isatty():
        say("Rewind? [y/N]")
        if agreed := sys.stdin.readline().strip().lower() in YES:
            if runner.state().seq != seen:
                raise ConfigError("The session moved on after this preview. Rewind again.")
            done = rewinding.rewind_in_detail(runner, report.to, dry_run=False)
            if done.report != report:
                print_text(describe_rewind(done, runner.session, True))
    if arguments.json:
        print_json({"rewound": agreed, **msgspec.to_builtins(report)})
    say(f"Rewound to event {report.to}." if agreed else "Nothing changed. To rewind, add --yes.")
    return 0 if agreed else 3
