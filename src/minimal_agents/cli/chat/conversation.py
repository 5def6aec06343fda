"""The `chat` command: read a line, do what it says, and ask the questions of the run."""

import contextlib
import re
from argparse import Namespace

from ...contracts import events as ev
from ...contracts.errors import AgentError, ConfigError
from ...contracts.result import Result
from ...core.session import runner_of
from ...paths import resolved
from ...threads import block_on
from ..background_calls import asking, calls_of, finish_calls
from ..commands.run import report, session_arguments
from ..output import say
from ..settings import store_for
from . import slash_commands
from .open_chat import Chat
from .questions import ask

_GOODBYES = ("exit", "quit", "/exit", "/quit", "退出")
_OWN_COMMAND = re.compile(r"!(?!\[)\s*(\S.*)", re.DOTALL)  # ![ begins a picture in Markdown


def run(arguments: Namespace) -> int:
    if arguments.json:
        raise ConfigError("chat is for people. For JSON, use run --json with --session.")
    if arguments.go_on and not arguments.session:
        arguments.session = _latest(arguments)
    with contextlib.closing(Chat(arguments, slash_commands.meanings, _is_message)) as chat:
        _greet(chat)
        code = _talk(chat)
        sessions = *calls_of(chat.agent, chat.session), chat.session
        if any(runner_of(session).is_writing for session in sessions):
            chat.view.inform("Waiting for a background call. Ctrl-C leaves it unfinished.")
            with chat.keyboard.interruptible():
                block_on(finish_calls(chat.agent, chat.session))
        if (waiting := asking(chat.agent, chat.session)) and (result := waiting.result):
            return report(chat.arguments, result)
        if runner_of(chat.session).state().seq:
            where = session_arguments(chat.session.id, chat.arguments)
            chat.view.inform(f"Go on later with: minimal-agents chat --session {where}")
        return code


def _greet(chat: Chat) -> None:
    model, mode = chat.agent.llm.model, chat.agent.config.mode or "ask"
    chat.view.inform(f"{chat.agent.name} on {model}, in {mode} mode. /help lists the commands.")
    if not chat.arguments.mcp:
        chat.view.inform("--mcp connects the servers.")
    state = runner_of(chat.session).state()
    for turn in state.turns.messages[-2:]:
        chat.view.recap(turn)
    if state.seq and not (state.run.finished or state.run.pending):
        chat.view.inform("The last turn did not finish. /resume goes on with it.")


def _talk(chat: Chat) -> int:
    """Go on until the person leaves, or until a question has nobody to answer it."""
    failed = False
    while True:
        try:
            line = _next_line(chat)
            if line.lower() in _GOODBYES:
                break
            if line:
                result = _handle_line(chat, line)
                failed = bool(result and result.status == "failed")
        except EOFError:
            break
        except AgentError as error:
            say(f"Error: {error}")
            failed = True
        except KeyboardInterrupt:
            if not chat.keyboard.live:
                raise
    return int(failed and not chat.keyboard.live)


def _next_line(chat: Chat) -> str:
    """Let the session go on, and ask its question or read a line. "" is nothing to handle."""
    try:
        if chat.has_work():
            chat.turn()
        if pending := runner_of(chat.session).state().run.pending:
            return ask(chat, chat.session, pending[0]) if chat.keyboard.live else "exit"
        if not chat.keyboard.live:
            return chat.keyboard.message(chat.has_work)
        if (call := asking(chat.agent, chat.session)) and (result := call.result):
            return ask(chat, call, result.pending[0]) if result.pending else ""
        return chat.keyboard.message(
            lambda: chat.has_work() or bool(asking(chat.agent, chat.session))
        )
    except AgentError as error:  # wait for the person, since trying again could fail for ever
        say(f"Error: {error}")
        return chat.keyboard.message(lambda: False)


def _is_message(line: str) -> bool:
    """Whether a line can steer a turn. Any other waits for the turn to end."""
    special = slash_commands.PATTERN.fullmatch(line) or _OWN_COMMAND.fullmatch(line)
    return not (special or line.lower() in _GOODBYES)


def _handle_line(chat: Chat, line: str) -> Result | None:
    """Run a slash command or the person's own, or send a message, which may call a skill."""
    chat.echo(line)
    if command := slash_commands.find(chat, line):
        return command()
    if chat.keyboard.live and (own := _OWN_COMMAND.fullmatch(line)):  # never from a pipe
        chat.run_own_command(own[1])
        return None
    return chat.send(line)


def _latest(arguments: Namespace) -> str:
    store, here = store_for(arguments, create=True), str(resolved(arguments.workspace or "."))
    folder = arguments.folder and str(resolved(arguments.folder))
    for info in store.sessions():
        with contextlib.suppress(AgentError):
            runs = [e.settings for e in store.read(info.id) if isinstance(e, ev.RunStarted)]
            last = runs[-1] if runs else {}
            if last.get("workspace") == here and folder in (None, last.get("folder")):
                return info.id
    raise ConfigError(f"There is no session to continue in {here}. Leave out --continue.")
