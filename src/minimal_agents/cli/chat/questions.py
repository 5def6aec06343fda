"""Asks the person a run's question: an approval, an unknown outcome, or the model's own."""

import re

from ...contracts import events as ev
from ...contracts.text import NO, YES
from ...contracts.tools import ToolError
from ...core.session import runner_of
from ...permission import shell
from ...permission.policy import command_of
from ...permission.rules import literal
from ..commands.run import SessionCall, answer_from, wants_words
from .keyboard import ANSWER_PROMPT
from .open_chat import Chat

_REPLY = re.compile(r"([^\s,，:：]*)[\s,，:：]*(.*)", re.DOTALL)
_ALWAYS, _IN_PROJECT = ("a", "always", "总是"), ("p", "project")
_SHORT_ANSWERS = (*YES, *NO, *_ALWAYS, *_IN_PROJECT)


def ask(chat: Chat, asked: ev.HumanAsked) -> str:
    """Go on with the person's answer. If they enter anything else, return that line."""
    if chat.last_question != asked.seq:
        chat.last_question = asked.seq
        chat.view.question(asked)
    rules = _rules_for(chat, asked)

    def is_over() -> bool:  # its time has run out, or another process has answered
        return chat.has_work() or asked not in runner_of(chat.session).state().run.pending

    try:
        text, is_answer = chat.keyboard.answer(_choices(asked, rules), is_over)
    except KeyboardInterrupt:
        chat.view.inform("The question is withdrawn, and nothing was approved.")
        chat.session.cancel()
        return ""
    if not is_answer and text.lower() in _SHORT_ANSWERS:
        chat.view.inform(f'"{text}" came before you could read the question. Answer again.')
        return ""
    if not (is_answer and (answer := _answer_from(chat, text, asked, rules))):
        return text
    chat.echo(text, ANSWER_PROMPT)
    chat.turn(answer)
    return ""


def _choices(asked: ev.HumanAsked, rules: list[str]) -> str:
    if wants_words(asked):
        return "Esc stops the turn instead."
    words = ", and words if you like" * (asked.kind == "question")
    lines = [f"y  yes{words}", "n  no, and a reason if you like"]
    if asked.kind == "unknown_outcome":
        lines.append("r  it did happen, and its result")
    if rules:
        lines.append(f"a  always in this session: {', '.join(rules)}")
    return "\n".join(lines)


def _answer_from(
    chat: Chat, text: str, asked: ev.HumanAsked, rules: list[str]
) -> SessionCall | None:
    if wants_words(asked):
        return answer_from(text, "", asked) if chat.is_message(text) else None
    reply = _REPLY.match(text)
    assert reply  # it matches any text
    word, rest = reply[1].lower(), reply[2]
    if rules and not rest and word in _ALWAYS:
        _allow(chat, rules)
        word = "yes"
    return answer_from(word, rest, asked)


def _rules_for(chat: Chat, asked: ev.HumanAsked) -> list[str]:
    """Return the narrowest rules that allow this call, or none if it would still be asked."""
    tool = chat.agent.tool_registry.get_tool(asked.tool)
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
    verdict = chat.policy(*rules).judge(tool, meaning, untrusted)
    return list(dict.fromkeys(rules)) if verdict.action == "allow" else []


def _allow(chat: Chat, rules: list[str]) -> None:
    chat.agent.config.allow = [*chat.agent.config.allow, *rules]
    runner = runner_of(chat.session)
    runner.settings = runner.settings | {"allow": [*runner.settings.get("allow", ()), *rules]}
