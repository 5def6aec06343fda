"""The commands and their flags. Nothing heavy is imported here, so that `--help` is quick."""

import argparse
import functools
from argparse import ArgumentParser
from typing import TypeAlias

_Subparsers: TypeAlias = "argparse._SubParsersAction[ArgumentParser]"
_SWITCH = argparse.BooleanOptionalAction
_SESSION = "a session, as listed by `sessions`"
_EXIT_CODES = (
    "Exit codes: 0 done, 1 failed or refused, 2 bad usage or configuration, "
    "3 waiting for a person, a signal or a timer, 4 stopped at a limit, 130 interrupted."
)


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="minimal-agents",
        description="Run an agent whose every step is logged, gated and resumable.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,  # or each new flag could break a script that shortens an old one
    )
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    command = functools.partial(_command, commands)

    run = command("run", "run:run", "Work on a task.", id=False)
    _task_or_script(run)
    run.add_argument("--session", metavar="ID", help="continue or name a session")
    run.add_argument("--skill", metavar="NAME", help="use this skill")
    run.add_argument("--image", metavar="FILE", action="append", default=[], help="attach an image")
    _agent(run)

    chat = command("chat", "chat:run", "Talk with the agent. This is the default.", id=False)
    chat.set_defaults(mcp=True)
    _conversation(chat)
    _agent(chat)

    serve = command("serve", "serve:serve", "Serve a page, an API and MCP.", id=False)
    serve.add_argument("--port", type=int, default=8765, metavar="N", help="default: 8765")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    summary = "a name by which clients reach this server (repeatable)"
    serve.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=summary)
    summary = "a web client's origin, such as https://chat.example.com (repeatable)"
    serve.add_argument("--allow-origin", action="append", default=[], metavar="URL", help=summary)
    serve.add_argument("--stdio", action="store_true", help="speak only MCP, on stdin and stdout")
    worker = command("worker", "worker:work", "Run sessions that Temporal hands out.", id=False)
    worker.add_argument("--jobs", type=_count, default=50, metavar="N", help="sessions at once")
    defaults = {None: "none, and runs stay here", "": "TEMPORAL_ADDRESS, or 127.0.0.1:7233"}
    for sub, address in ((serve, None), (worker, "")):
        summary = f"Temporal's address (default: {defaults[address]})"
        sub.add_argument("--temporal", metavar="HOST:PORT", default=address, help=summary)
        sub.add_argument("--queue", metavar="NAME", help="default: the agent's name")
        _agent(sub)
    _agent(command("acp", "acp:serve", "Serve an editor, on stdin and stdout.", id=False))

    _schedule(commands.add_parser("schedule", help="Add, list and remove tasks that come back."))

    _overrides(command("resume", "run:resume", "Go on with a run that was cut short."))
    approve = command("approve", "run:approve", "Say yes to a pending question, and go on.")
    approve.add_argument("--answer", default="", metavar="TEXT", help="if it asks for words")
    deny = command("deny", "run:deny", "Say no to a pending question, and go on.")
    deny.add_argument("--reason", default="", metavar="TEXT", help="passed on to the model")
    resolve = command("resolve", "run:resolve", "Give the result of a call that did happen.")
    resolve.add_argument(
        "result", metavar="RESULT", help="what the call returned: text, or a JSON object or list"
    )
    for sub in (approve, deny, resolve):
        sub.add_argument("--seq", type=_count, metavar="N", help="which question (default: first)")
        sub.add_argument("--by", default="", metavar="NAME", help="who answers, for the log")
    for sub in (approve, deny):
        sub.add_argument("--step", help="the question's step, which unlike a seq can recur")

    signal = command("signal", "run:signal", "Send a signal to a run that waits for it.")
    signal.add_argument("signal", metavar="NAME")
    signal.add_argument("value", metavar="VALUE", nargs="?", help="JSON, or else text")
    command("cancel", "sessions:cancel", "Give up a run that waits, failed or was cut short.")

    command("sessions", "sessions:sessions", "List sessions, the latest first.", id=False)
    show = command("show", "sessions:show", "Print a session's log.")
    show.add_argument("--request", type=_count, metavar="N", help="what model call N was sent")
    show.add_argument("--tokens", action="store_true", help="that request's size, by source")
    show.add_argument("--script", action="store_true", help="its latest script, for `run --script`")
    show.add_argument("--case", action="store_true", help="the session as a case for `eval`")
    summary = "Check today's agent against a session's log."
    replay = command("replay", "run:replay", summary, id=False)
    which = replay.add_mutually_exclusive_group(required=True)
    which.add_argument("session", metavar="ID", nargs="?", help=_SESSION)
    which.add_argument("--waiting", action="store_true", help="every session whose run waits")
    _overrides(replay)
    fork = command("fork", "sessions:fork", "Branch a session, and print the new id.")
    fork.add_argument("--at", type=_count, metavar="N", help="the last event to keep, as in `show`")
    rewind = command("rewind", "sessions:rewind", "Take files and conversation back together.")
    summary = "the last event to keep (default: undo the last task)"
    rewind.add_argument("--to", type=int, metavar="N", help=summary)
    rewind.add_argument("--yes", action="store_true", help="do not ask first")
    command("delete", "sessions:delete", "Remove a session and its artifacts for good.")

    doctor = command("doctor", "doctor:run", "Check the setup, and test the model.", id=False)
    _places(doctor)
    _overrides(doctor)

    config = command("config", "config:show", "Show each setting and its source.", id=False)
    config.add_argument("--session", metavar="ID", help="with the flags that it remembers")
    _agent(config)

    init = command("init", "folder:init", "Write a working agent into a folder.", id=False)
    init.add_argument("path", metavar="DIR")
    for name in ("tools", "skills"):
        summary = f"List the {name} that load, and those that do not."
        _places(listing := command(name, f"folder:{name}", summary, id=False))
        _overrides(listing)
    login = command(
        "login", "login:login", "Sign in to an MCP server, in a browser.", id=False, store=False
    )
    summary = "an OAuth scope to ask for too (repeatable)"
    login.add_argument("--scope", action="append", default=[], help=summary)
    logout = command(
        "logout", "login:logout", "Delete an MCP server's tokens.", id=False, store=False
    )
    for sub in (login, logout):
        sub.add_argument("url", metavar="URL", help="the server's `url`, exactly as configured")
    _memory(commands.add_parser("memory", help="List, add, confirm and forget what is remembered."))
    evals = command("eval", "eval:run", "Run a file of test cases.", id=False)
    evals.add_argument("file", metavar="FILE")
    evals.set_defaults(mcp=True)
    _places(evals)
    _trials(evals)
    _overrides(evals)
    return top


def _task_or_script(sub: ArgumentParser) -> None:
    sub.add_argument("task", metavar="TASK", help="what to do, or with --script a file")
    sub.add_argument(
        "--script", action="store_true", help="run the script in a file, with no model"
    )


def _schedule(top: ArgumentParser) -> None:
    actions = top.add_subparsers(title="actions", metavar="ACTION", required=True)
    action = functools.partial(_command, actions, id=False)
    add = action("add", "schedule:add", "Have a task run at set times.")
    add.add_argument("name", metavar="NAME")
    add.add_argument("cron", metavar="CRON", help="five fields, as in '30 9 * * MON-FRI'")
    _task_or_script(add)
    add.add_argument("--tz", required=True, metavar="ZONE", help="such as Europe/Berlin or UTC")
    summary = "how late a run may still start (default: 15)"
    add.add_argument("--max-delay", type=_count, default=15, metavar="MINUTES", help=summary)
    summary = "the name of an agent in your own program, whose work() runs it"
    add.add_argument("--agent-name", metavar="NAME", help=summary)
    _places(add)
    _boundaries(add)
    action("list", "schedule:listing", "Show each schedule's next time and last outcome.")
    remove = action("remove", "schedule:remove", "Remove a schedule. Its sessions stay.")
    remove.add_argument("name", metavar="NAME")


def _memory(top: ArgumentParser) -> None:
    actions = top.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, function: str, summary: str) -> ArgumentParser:
        sub = _command(actions, name, f"memory:{function}", summary, id=False)
        sub.add_argument("--workspace", metavar="DIR", default=".", help="the project (default .)")
        return sub

    action("list", "listing", "List this user's, project's and repository's records.")
    add = action("add", "add", "Store a rule of your own.")
    add.add_argument("text", metavar="TEXT", nargs="?")
    add.add_argument("--session", metavar="ID", help="propose its last answer, in place of TEXT")
    add.add_argument("--scope", choices=["project", "repo", "user", "global"], default="project")
    add.add_argument("--days", type=float, metavar="N", help="when it expires")
    add.add_argument("--supersedes", metavar="ID", default="", help="a record that it replaces")
    action("confirm", "confirm", "Make a proposal your own rule.").add_argument("id", metavar="ID")
    action("forget", "forget", "Remove a record for good.").add_argument("id", metavar="ID")


def _trials(sub: ArgumentParser) -> None:
    group = sub.add_argument_group("test cases")
    group.add_argument("--repeat", type=_count, default=1, metavar="N", help="runs of each case")
    group.add_argument("--jobs", type=_count, metavar="N", help="default: 4, or 1 if embedded")
    group.add_argument("--baseline", metavar="FILE", help="a saved report to compare with")
    group.add_argument("--save", metavar="FILE", help="write the report as JSON")
    group.add_argument("--junit", metavar="FILE", help="write the report as JUnit XML")
    summary = "test the skills' examples too (default: yes)"
    group.add_argument("--examples", action=_SWITCH, default=True, help=summary)


def _command(
    commands: _Subparsers,
    name: str,
    function: str,
    summary: str,
    id: bool = True,
    store: bool = True,
) -> ArgumentParser:
    sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    sub.set_defaults(command=function)
    if id:
        sub.add_argument("session", metavar="ID", help=_SESSION)
    if store:
        sub.add_argument(
            "--store", metavar="PATH_OR_URL", help="where sessions and memory are kept"
        )
    sub.add_argument("--json", action="store_true", help="print JSON")
    return sub


def script_parser() -> ArgumentParser:
    top = ArgumentParser(description="Chat with this folder's agent.", allow_abbrev=False)
    top.set_defaults(json=False, store=None, workspace=None)
    _conversation(top)
    top.add_argument("--mcp", action="store_true", help="connect the MCP servers")
    top.add_argument("--test", action="store_true", help="run cases.yaml")
    _trials(top)
    _overrides(top)
    return top


def _conversation(sub: ArgumentParser) -> None:
    sub.add_argument("--session", metavar="ID", help="continue or name a session")
    summary = "continue this workspace's latest session"
    sub.add_argument("--continue", dest="go_on", action="store_true", help=summary)


def _agent(sub: ArgumentParser) -> None:
    strategies = ["minimal", "react", "plan", "checklist", "routed"]
    sub.add_argument("--strategy", choices=strategies, help="the way of working")
    _places(sub)
    _overrides(sub)


def _places(sub: ArgumentParser) -> None:
    sub.add_argument("--agent", dest="folder", metavar="DIR", help="an agent folder")
    sub.add_argument("--workspace", metavar="DIR", help="the folder that tools may see (default .)")
    summary = "a SQLite file, CSV file or workbook to query (repeatable)"
    sub.add_argument("--db", dest="databases", metavar="FILE", action="append", help=summary)


def _overrides(sub: ArgumentParser) -> None:
    sub.add_argument("--model", metavar="SPEC", help="provider:model, local:REPO, or a name")
    sub.add_argument("--base-url", metavar="URL", help="a Chat Completions server")
    sub.add_argument("--max-turns", type=_count, metavar="N", help="default: 50")
    sub.add_argument("--context-window", type=_count, metavar="TOKENS", help="default: the model's")
    # A copy of `contracts.model.Calling`, whose module would make `--help` import msgspec.
    ways = ["auto", "native", "text", "constrained", "reasoned"]
    sub.add_argument("--calling", choices=ways, help="how tools are offered (default: auto)")
    summary = "the prompt and tools for a small or a capable model (default: auto)"
    sub.add_argument("--menu", choices=["auto", "short", "full"], help=summary)
    sub.add_argument("--code", action=_SWITCH, help="let the model write scripts (default: no)")
    sub.add_argument("--memory", action=_SWITCH, help="use what is remembered (default: yes)")
    _boundaries(sub)


def _boundaries(sub: ArgumentParser) -> None:
    sub.add_argument("--mode", choices=["read-only", "ask", "auto"], help="default: ask")
    limits = sub.add_argument_group("boundaries (the first six can be repeated)")
    for flag, metavar, summary in (
        ("--allow", "RULE", "run these calls unasked, as in 'run_command(pytest *)'"),
        ("--ask", "RULE", "ask before these calls"),
        ("--deny", "RULE", "never run these calls"),
        ("--hide", "PATTERN", "hide these files from every tool"),
        ("--domain", "DOMAIN", "let fetch_url reach this domain"),
    ):
        key = "domains" if flag == "--domain" else flag[2:]
        limits.add_argument(flag, dest=key, metavar=metavar, action="append", help=summary)
    summary = "another folder that tools may read and write"
    limits.add_argument("--add-dir", dest="add_dirs", metavar="DIR", action="append", help=summary)
    limits.add_argument("--network", action=_SWITCH, help="for commands (default: no)")
    limits.add_argument("--sandbox", action=_SWITCH, help="for commands (default: yes)")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
