"""Reads a message, shows the turn, asks about approvals, and reads the next."""

import contextlib
from argparse import Namespace

from ...contracts import events as ev
from ...contracts.errors import AgentError, ConfigError
from ...contracts.result import Result
from ...paths import resolved
from ..commands.run import how_to_name, report
from ..output import say
from ..settings import store_for
from . import approvals, slash_commands
from .state import Chat

_GOODBYES = ("exit", "quit", "/exit", "/quit", "退出")


def run(arguments: Namespace) -> int:
    if arguments.json:
        raise ConfigError("chat is for people. For JSON, use run --json with --session.")
    if arguments.go_on and not arguments.session:
        arguments.session = _latest(arguments)
    with contextlib.closing(Chat(arguments, slash_commands.names)) as chat:
        return _talk(chat)


def _talk(chat: Chat) -> int:
    chat.view.note(f"{chat.agent.name} on {chat.agent.llm.model}. /help lists the commands.")
    if not chat.arguments.mcp:
        chat.view.note("--mcp connects the servers.")
    _recap(chat)
    result, code = chat.session.result, 0
    while not (result and result.pending and not chat.keyboard.live):
        if result and result.pending:
            result = _answer_pending(chat, result)
        line = chat.keyboard.message()
        if line is None or line.lower() in _GOODBYES:
            break
        try:
            result = _handle_line(chat, line)
            code = int(bool(result and result.status == "failed" and not chat.keyboard.live))
        except AgentError as error:
            say(f"Error: {error}")
            result, code = chat.session.result, int(not chat.keyboard.live)
        except KeyboardInterrupt:
            result = None
    else:
        return report(chat.arguments, result)  # nobody is there to answer
    if chat.session._log.state().seq:
        where = how_to_name(chat.session.id, chat.arguments)
        chat.view.note(f"Go on later with: minimal-agents chat --session {where}")
    return code


def _recap(chat: Chat) -> None:
    state = chat.session._log.state()
    for turn in state.turns[-2:]:
        chat.view.recap(turn)
    if state.seq and not (state.run.finished or state.run.pending):
        chat.view.note("The last turn did not finish. /resume goes on with it.")


def _handle_line(chat: Chat, line: str) -> Result | None:
    if command := slash_commands.named_in(line, chat):
        return command()
    return chat.turn(lambda session: session.send(line))


def _answer_pending(chat: Chat, result: Result | None) -> Result | None:
    try:
        while result and result.pending:
            result = chat.turn(approvals.ask(chat, result.pending[0]))
    except KeyboardInterrupt:
        chat.session.cancel()
        chat.view.note("Stopped, and nothing was approved.")
    except EOFError:
        assert result
        raise SystemExit(report(chat.arguments, result)) from None
    except AgentError as error:
        say(f"Error: {error}")
    return chat.session.result


def _latest(arguments: Namespace) -> str:
    store, here = store_for(arguments, create=True), str(resolved(arguments.workspace or "."))
    folder = arguments.folder and str(resolved(arguments.folder))
    for info in store.sessions():
        with contextlib.suppress(AgentError):
            runs = [e.settings for e in store.read(info.id) if isinstance(e, ev.RunStarted)]
            if (
                runs
                and runs[-1].get("workspace") == here
                and folder in (None, runs[-1].get("folder"))
            ):
                return info.id
    raise ConfigError(f"There is no session to continue in {here}. Leave out --continue.")
