"""The `chat` command: read a message or slash command, run the turn, and ask for approvals."""

import contextlib
import os
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ...contracts import events as ev
from ...contracts.errors import AgentError, ConfigError
from ...contracts.result import Result
from ...contracts.text import YES
from ...contracts.tools import ToolError
from ...core import Session
from ...core.session import runner_of
from ...folder.settings import hint
from ...paths import resolved
from ...permission import shell
from ...permission.policy import Policy, command_of
from ...permission.rules import literal
from ...providers.connect import is_bare_name
from ...threads import block_on
from ..commands.run import SessionCall, answer_from, open_session, report, session_arguments
from ..commands.sessions import describe_rewind
from ..output import answers, describe_usage, one_line, print_text, say
from ..settings import store_for
from .terminal import Keyboard, LiveView, View

_GOODBYES = ("exit", "quit", "/exit", "/quit", "退出")
_REPLY = re.compile(r"([^\s,，:：]*)[\s,，:：]*(.*)")
_SLASH_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)  # so /etc/hosts is a message
_MORE_HELP = """/SKILL TEXT  use that skill
/exit        leave; so does Ctrl-D
Ctrl-C stops a turn. Alt-Enter, or \\ and Enter, starts a new line. Up recalls earlier messages."""


class Chat:
    """An open chat: its agent, session, screen and keyboard."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self._loaded = arguments, contextlib.ExitStack()
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.view = LiveView() if answers().isatty() and not plain else View()
        self.reload()
        self.keyboard = Keyboard(lambda: _command_names(self))

    def reload(self, **changes: Any) -> None:
        """Build the agent again from its settings. If that fails, the old agent is kept."""
        arguments, fresh = Namespace(**vars(self.arguments) | changes), contextlib.ExitStack()
        self.agent, self.session = fresh.enter_context(open_session(arguments, True, arguments.mcp))
        arguments.session = self.session.id
        self.close()
        self.arguments, self._loaded = arguments, fresh

    def close(self) -> None:
        self._loaded.close()

    def turn(self, begin: SessionCall) -> Result | None:
        try:
            with self.view.showing(self.session):
                result = block_on(begin(self.session))
        except KeyboardInterrupt:
            if not self.keyboard.live:
                raise SystemExit(130) from None
            self.view.inform("Stopped. /resume goes on, or say something else.")
            return None
        if result.status in ("done", "limit"):
            self.view.answer(result.text)
            prefix = "Stopped at a limit. " if result.status == "limit" else ""
            state = runner_of(self.session).state()
            seconds = state.run.clock(state.time)
            self.view.inform(f"{prefix}{describe_usage(result.usage)}, {seconds:.1f} s\n")
        elif result.status == "failed":
            say(f"Error: {result.text}\n/resume tries again, and /model changes the model.")
        return result


def run(arguments: Namespace) -> int:
    if arguments.json:
        raise ConfigError("chat is for people. For JSON, use run --json with --session.")
    if arguments.go_on and not arguments.session:
        arguments.session = _latest(arguments)
    with contextlib.closing(Chat(arguments)) as chat:
        return _talk(chat)


def _talk(chat: Chat) -> int:
    chat.view.inform(f"{chat.agent.name} on {chat.agent.llm.model}. /help lists the commands.")
    if not chat.arguments.mcp:
        chat.view.inform("--mcp connects the servers.")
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
    if runner_of(chat.session).state().seq:
        where = session_arguments(chat.session.id, chat.arguments)
        chat.view.inform(f"Go on later with: minimal-agents chat --session {where}")
    return code


def _recap(chat: Chat) -> None:
    state = runner_of(chat.session).state()
    for turn in state.turns.messages[-2:]:
        chat.view.recap(turn)
    if state.seq and not (state.run.finished or state.run.pending):
        chat.view.inform("The last turn did not finish. /resume goes on with it.")


def _handle_line(chat: Chat, line: str) -> Result | None:
    """Run a slash command, or send the line as a message, which may call a skill."""
    if found := _SLASH_COMMAND.fullmatch(line):
        if command := _COMMANDS.get(found[1]):
            return command(chat, found[2] or "")
        if not chat.agent.skills.get_skill(found[1]):
            name = f"/{found[1]}"
            raise ConfigError(f"There is no command {name}. {hint(name, _command_names(chat))}")
    return chat.turn(lambda session: session.send(line))


def _answer_pending(chat: Chat, result: Result | None) -> Result | None:
    try:
        while result and result.pending:
            result = chat.turn(_ask_user(chat, result.pending[0]))
    except KeyboardInterrupt:
        chat.session.cancel()
        chat.view.inform("Stopped, and nothing was approved.")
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
            last = runs[-1] if runs else {}
            if last.get("workspace") == here and folder in (None, last.get("folder")):
                return info.id
    raise ConfigError(f"There is no session to continue in {here}. Leave out --continue.")


def _ask_user(chat: Chat, asked: ev.HumanAsked) -> SessionCall:
    rules = _rules_for(chat, asked)
    chat.keyboard.discard_typed()
    chat.view.question(asked)
    if rules:
        chat.view.inform(f"Always means, for this session: allow {', '.join(rules)}")
    words = " [words]" if asked.kind == "question" else ""
    resolve = ", (r)esolve RESULT" if asked.kind == "unknown_outcome" else ""
    choices = f"(y)es{words}, (n)o [reason]{resolve}{', (a)lways' if rules else ''}: "
    while True:
        reply = _REPLY.match(chat.keyboard.line(choices))
        assert reply  # it matches the empty string
        word, rest = reply[1].lower(), reply[2]
        if rules and not rest and word in ("a", "always", "总是"):
            _allow(chat, rules)
            word = "yes"
        if answer := answer_from(word, rest, asked):
            return answer


def _rules_for(chat: Chat, asked: ev.HumanAsked) -> list[str]:
    """Return the narrowest rules that allow this call, or none if it would still be asked."""
    tool, config = chat.agent.tool_registry.get_tool(asked.tool), chat.agent.config
    if asked.kind != "approval" or tool is None:
        return []
    try:
        meaning = tool.meaning_of(asked.arguments)
    except ToolError:
        return []
    if (command := command_of(tool, meaning)) is not None:
        rules = [f"{tool.name}(command={literal(part)})" for part in shell.parse(command).parts]
    elif tool.zone == "files":
        rules = [f"{tool.name}(path={literal(meaning['path'])})"]
    else:
        rules = [tool.name]
    untrusted = runner_of(chat.session).state().variables.untrusted
    policy = Policy.read(config.mode or "ask", [*config.allow, *rules], config.ask, config.deny)
    verdict = policy.judge(tool, meaning, untrusted)
    return list(dict.fromkeys(rules)) if verdict.action == "allow" else []


def _allow(chat: Chat, rules: list[str]) -> None:
    chat.agent.config.allow = [*chat.agent.config.allow, *rules]
    runner = runner_of(chat.session)
    runner.settings = runner.settings | {"allow": [*runner.settings.get("allow", ()), *rules]}


# The slash commands. Each function's docstring is its line in /help.
def _help(chat: Chat, _: str) -> None:
    """list these commands"""
    print_text("".join(f"/{name:11} {do.__doc__}\n" for name, do in _COMMANDS.items()) + _MORE_HELP)


def _skills(chat: Chat, _: str) -> None:
    """list the skills"""
    lines = [f"/{skill.name}  {one_line(skill.description, 70)}" for skill in chat.agent.skills]
    print_text("\n".join(lines) or "There are no skills.")


def _tools(chat: Chat, _: str) -> None:
    """list the tools"""
    lines = [f"{t.name:18} {one_line(t.description, 60)}" for t in chat.agent.tool_registry]
    print_text("\n".join(lines) or "There are no tools.")


def _model(chat: Chat, spec: str) -> None:
    """show the model, or change it with /model SPEC"""
    if spec:
        chat.reload(model=spec, base_url=chat.arguments.base_url if is_bare_name(spec) else None)
    chat.view.inform(f"The model is {chat.agent.llm.model}.")


def _compact(chat: Chat, _: str) -> None:
    """summarise the conversation so far"""
    chat.session.compact()
    chat.view.inform("The conversation will be summarised before the next request.")


def _rewind(chat: Chat, event: str) -> None:
    """undo the last turn and its file changes, or go back to event N with /rewind N"""
    if event and not event.isdecimal():
        raise ConfigError("/rewind takes an event's number, as `minimal-agents show` lists them.")
    plan = chat.session.rewind(int(event) if event else None, dry_run=True)
    print_text(describe_rewind(plan, done=False))
    try:
        agreed = chat.keyboard.line("Rewind? (y)es, (n)o: ").lower() in YES
    except EOFError:
        agreed = False
    if agreed:
        chat.session.rewind(plan.to)
    chat.view.inform("Rewound." if agreed else "Nothing changed.")


def _reload(chat: Chat, _: str) -> None:
    """read config, tools, skills and servers again"""
    chat.reload()
    tools, skills = len([*chat.agent.tool_registry]), len(chat.agent.skills.list_skills())
    chat.view.inform(f"Loaded {tools} tools and {skills} skills.")


def _resume(chat: Chat, _: str) -> Result | None:
    """go on with a turn that was stopped or failed"""
    return chat.turn(Session.resume)


_COMMANDS: dict[str, Callable[[Chat, str], Result | None]] = {
    command.__name__[1:]: command
    for command in (_help, _skills, _tools, _model, _compact, _rewind, _reload, _resume)
}


def _command_names(chat: Chat) -> list[str]:
    return [f"/{name}" for name in (*_COMMANDS, "exit", *chat.agent.skills.list_skills())]
