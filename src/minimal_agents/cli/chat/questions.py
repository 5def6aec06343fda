"""Asks the person a run's question: an approval, an unknown outcome, or the model's own."""

import re

from ...contracts import events as ev
from ...contracts.text import NO, YES
from ...contracts.tools import ToolError
from ...core import Session
from ...core.session import runner_of
from ...permission.always import propose_rules, rules_file, save_project_rules
from ..commands.run import SessionCall, answer_from, wants_words
from ..output import every_call_in
from .keyboard import ANSWER_PROMPT
from .open_chat import Chat

_REPLY = re.compile(r"([^\s,，:：]*)[\s,，:：]*(.*)", re.DOTALL)
TOO_EARLY = '"{}" came before you could read the question. Answer again.'
_ALWAYS, _IN_PROJECT = ("a", "always", "总是"), ("p", "project")
_SHORT_ANSWERS = (*YES, *NO, *_ALWAYS, *_IN_PROJECT)


def ask(chat: Chat, session: Session, asked: ev.HumanAsked) -> str:
    """Go on with the person's answer. If they enter anything else, return that line.

    `session` is the chat's own, or that of one of its background calls.
    """
    if chat.last_question != asked:
        chat.last_question = asked
        chat.view.question(asked)
    rules = _rules_for(chat, session, asked)

    def is_over() -> bool:  # its time has run out, or another process has answered
        return chat.has_work() or asked not in runner_of(session).state().run.pending

    try:
        text, is_answer = chat.keyboard.answer(_choices(asked, rules), is_over)
    except KeyboardInterrupt:
        chat.view.inform("The question is withdrawn, and nothing was approved.")
        session.cancel()
        return ""
    if not is_answer and text.lower() in _SHORT_ANSWERS:
        chat.view.inform(TOO_EARLY.format(text))
        return ""
    if is_answer and asked.calls and text.lower() in ("l", "list"):
        chat.view.diff(every_call_in(asked))
        return ""
    always = is_answer and rules and text.lower() in (*_ALWAYS, *_IN_PROJECT)
    if not (is_answer and (answer := _answer_from(chat, "yes" if always else text, asked))):
        if text.lower() not in _SHORT_ANSWERS:
            return text
        chat.view.inform("No rule can spare this question. Answer y or n.")
        return ""
    chat.echo(text, ANSWER_PROMPT)
    if always:
        _allow(chat, rules, in_project=text.lower() in _IN_PROJECT)
    if session is chat.session:
        chat.turn(answer)
    else:
        chat.answer_call(session, asked, answer)
    return ""


def _choices(asked: ev.HumanAsked, rules: list[str]) -> str:
    if wants_words(asked):
        return "Esc stops the turn instead."
    words = ", and words if you like" * (asked.kind == "question")
    lines = [f"y  yes{words}", "n  no, and a reason if you like"]
    if asked.kind == "unknown_outcome":
        lines.append("r  it did happen, and its result: text, or a JSON object or list")
    if asked.calls:
        lines.append("l  list every call")
    if rules:
        lines.append(f"a  always in this session: {', '.join(rules)}")
        lines.append("p  always in this project")
    return "\n".join(lines)


def _answer_from(chat: Chat, text: str, asked: ev.HumanAsked) -> SessionCall | None:
    if wants_words(asked):
        return answer_from(text, "", asked) if chat.is_message(text) else None
    reply = _REPLY.match(text)
    assert reply  # it matches any text
    word, rest = reply[1].lower(), reply[2]
    is_sentence = rest and word in NO and word != "n"  # "no need to test" must keep its "no"
    return answer_from(word, text if is_sentence else rest, asked)


def _rules_for(chat: Chat, session: Session, asked: ev.HumanAsked) -> list[str]:
    """Return the rules that "always" would add, or none if they would not spare this question."""
    state, tool = runner_of(session).state(), chat.agent.tool_registry.get_tool(asked.tool)
    is_of_a_gate = isinstance(state.run.steps[asked.step].opened, ev.ToolProposed)
    if asked.kind != "approval" or tool is None or not is_of_a_gate:
        return []
    try:
        meaning = tool.meaning_of(asked.arguments)
    except ToolError:
        return []
    # A pattern that names no argument is for the first one in the schema.
    first = {name: None for name in tool.get_schema().get("properties", ()) if name in meaning}
    return propose_rules(chat.policy(), tool, first | meaning, state.variables.untrusted)


def _allow(chat: Chat, rules: list[str], in_project: bool) -> None:
    if in_project:
        save_project_rules(chat.workspace, rules)
    else:
        runner = runner_of(chat.session)
        runner.settings = runner.settings | {"allow": [*runner.settings.get("allow", ()), *rules]}
    chat.agent.config.allow = [*chat.agent.config.allow, *rules]
    where = f"in this project ({rules_file(chat.workspace)})" if in_project else "in this session"
    chat.view.inform(f"Allowed {where}: {', '.join(rules)}")
