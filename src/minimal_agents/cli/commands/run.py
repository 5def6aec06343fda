"""The commands that advance a session: `run`, `resume`, `approve`, `deny` and `replay`."""

import contextlib
import json
import os
import select
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any

from ...contracts import events as ev
from ...contracts.errors import ConfigError, LogMismatch
from ...contracts.result import Result
from ...contracts.text import NO, YES, as_data, redact
from ...core import AgentBase, Session
from ...core.session import runner_of
from ...decoding import decode
from ...runtime.commands import CANCELLED, Start
from ...threads import block_on
from ..background_calls import asking, calls_of, finish_calls
from ..loading import open_agent
from ..output import (
    describe_usage,
    every_call_in,
    print_json,
    print_result,
    print_text,
    question_of,
    say,
    showing_progress,
)
from ..settings import log_of, read_script, settings_for, settled, store_for

SessionCall = Callable[[Session], Coroutine[Any, Any, Result]]

_EXIT_CODES = {"done": 0, "failed": 1, "waiting": 3, "limit": 4, "cancelled": 130, "refused": 1}
_MAX_PIPED_MB = 4
_WAIT_SECONDS = 3  # a parent process often leaves its own stdin open, and never writes to it


def run(arguments: Namespace) -> int:
    if arguments.script:
        return _run_script(arguments)
    if not (task := _with_piped_input(arguments.task)).strip():
        raise ConfigError("The task is empty; say what you want done.")
    chosen = {"skill": arguments.skill, "skill_args": task} if arguments.skill else {}
    return _advance(arguments, lambda s: s.send(task, images=arguments.image, **chosen), new=True)


def _run_script(arguments: Namespace) -> int:
    if arguments.skill or arguments.image:
        raise ConfigError("A script runs with no model, so it takes no --skill or --image.")
    start = Start(read_script(arguments.task), previous="interrupted", is_script=True)

    async def begin(session: Session) -> Result:
        result = (await runner_of(session).advance(start)).result
        assert result
        return result

    return _advance(arguments, begin, new=True)


def resume(arguments: Namespace) -> int:
    return _advance(arguments, Session.resume)


def approve(arguments: Namespace) -> int:
    step, seq, by = arguments.step, arguments.seq, arguments.by
    return _advance(arguments, lambda s: s.approve(step, answer=arguments.answer, seq=seq, by=by))


def deny(arguments: Namespace) -> int:
    step, seq, by = arguments.step, arguments.seq, arguments.by
    return _advance(arguments, lambda s: s.deny(arguments.reason, step=step, seq=seq, by=by))


def resolve(arguments: Namespace) -> int:
    seq, by = arguments.seq, arguments.by
    return _advance(arguments, lambda s: s.resolve(as_data(arguments.result), seq=seq, by=by))


def signal(arguments: Namespace) -> int:
    value = arguments.value
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)

    async def send(session: Session) -> Result:
        stored = Result("done", "The signal is stored, for the run to take.", session.id)
        return await session.signal(arguments.signal, value) or stored

    return _advance(arguments, send)


def replay(arguments: Namespace) -> int:
    if arguments.waiting:
        return _replay_waiting(arguments)
    with open_session(arguments) as (_, session):
        block_on(session.replay())
    return report(arguments, Result("done", "Every step matches the log.", session.id))


def _replay_waiting(arguments: Namespace) -> int:
    """Name each waiting session that could not go on with today's agent, and the cause."""
    waiting, stranded = store_for(arguments).sessions(None, "waiting"), {}
    for info in waiting:
        try:
            with open_session(Namespace(**vars(arguments) | {"session": info.id})) as (_, session):
                block_on(session.replay())
        except (ConfigError, LogMismatch) as error:
            stranded[info.id] = redact(str(error))
    print_result(arguments, stranded, "\n".join(f"{id}: {why}" for id, why in stranded.items()))
    say(f"{len(waiting) - len(stranded)} of {len(waiting)} waiting sessions match the log.")
    return 1 if stranded else 0


@contextlib.contextmanager
def open_session(
    arguments: Namespace, new: bool = False, connect: bool = True
) -> Iterator[tuple[AgentBase, Session]]:
    store = store_for(arguments, create=new)
    if new:
        events = store.read(arguments.session) if arguments.session else []
    else:
        events = log_of(store, arguments.session)
        if not any(isinstance(event, ev.RunStarted) and event.settings for event in events):
            raise ConfigError(
                f"Session {arguments.session!r} was started by a program, whose tools this command "
                "does not have. Continue it there, through agent.session(id)."
            )
    settings, remembered = settings_for(arguments, events)
    began = next((e for e in reversed(events) if isinstance(e, ev.RunStarted)), None)
    if getattr(arguments, "script", False) if new else began and began.is_script:
        # No model is asked, so none is announced, and there is no reason for a short menu.
        menu = settings.menu or (None if settings.folder else "full")
        settings = replace(settings, model=settings.model or "local:", menu=menu)
    settings, logged = settled(settings, remembered, events, say, resumes=not new)
    with open_agent(settings, store, connect) as agent:
        session = agent.session(arguments.session)
        runner_of(session).settings = logged
        yield agent, session


@contextlib.contextmanager
def open_service(arguments: Namespace) -> Iterator[tuple[AgentBase, dict[str, Any]]]:
    """Load one agent for many sessions, with the settings to log in each of them."""
    arguments.session = None
    with open_session(arguments, new=True) as (agent, blank):
        yield agent, runner_of(blank).settings


def _advance(arguments: Namespace, begin: SessionCall, new: bool = False) -> int:
    """Run `begin` on the session. On a terminal, also ask the user its pending questions."""
    with open_session(arguments, new) as (agent, session), showing_progress(session):
        call = runner_of(session).state().run.started.call
        conversation = agent.session(call.session) if call else session
        try:
            result = _with_calls(arguments, agent, conversation, block_on(begin(session)))
            while result.pending and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
                if (answer := _ask(result.pending[0])) is None:
                    break
                answered = block_on(answer(agent.session(result.session)))
                result = _with_calls(arguments, agent, conversation, answered)
        except KeyboardInterrupt:
            report(arguments, session.result or Result("cancelled", "Interrupted.", session.id))
            raise
        return report(arguments, result, runner_of(session).state().run.started.is_script)


def _with_calls(
    arguments: Namespace, agent: AgentBase, conversation: Session, result: Result
) -> Result:
    """Wait for the background calls, which would end with this process. Return what to report.

    That is a call's question, or else the conversation's last result. Earlier answers are printed.
    """

    def replies_to_an_outcome() -> bool:
        return bool(runner_of(conversation).state().run.started.notice)

    is_own = result.session == conversation.id
    has_calls = calls_of(agent, conversation) or replies_to_an_outcome()
    if is_own and not (result.status == "done" and has_calls):
        return result
    block_on(finish_calls(agent, conversation))
    results, latest = [result] * is_own, conversation.result
    if latest and replies_to_an_outcome() and result.status != "waiting":
        results += [latest] * (latest.to_dict() != result.to_dict())
    if (call := asking(agent, conversation)) and call is not conversation and call.result:
        results.append(call.result)
    *earlier, last = results or [result]
    for answer in earlier:
        if answer.status == "done" and not arguments.json:
            print_text(answer.text)
    return last


def _ask(asked: ev.HumanAsked) -> SessionCall | None:
    happened = " If it did happen, type r and its result." * (asked.kind == "unknown_outcome")
    choices = f"Type y, or n and a reason if you like.{happened} Enter decides later."
    choices += " l lists every call." * bool(asked.calls)
    say(f"{question_of(asked)}\n{'Enter decides later.' if wants_words(asked) else choices}")
    word, _, rest = sys.stdin.readline().strip().partition(" ")
    while asked.calls and word.lower() in ("l", "list"):
        say(f"{every_call_in(asked)}\n{choices}")
        word, _, rest = sys.stdin.readline().strip().partition(" ")
    return answer_from(word, rest, asked) or (_ask(asked) if word else None)


def wants_words(asked: ev.HumanAsked) -> bool:
    """Whether whatever is typed is the answer. Such a question guards no action."""
    return asked.kind == "question" and asked.tool == "ask_user"


def answer_from(word: str, rest: str, asked: ev.HumanAsked) -> SessionCall | None:
    """Read a typed reply. "Yes, but" approves no call: only a question takes words with a yes."""
    if word and wants_words(asked):
        return lambda session: session.approve(answer=f"{word} {rest}".strip(), seq=asked.seq)
    if word.lower() in YES and (not rest or asked.kind == "question"):
        return lambda session: session.approve(answer=rest, seq=asked.seq)
    if word.lower() in NO:
        return lambda session: session.deny(rest, seq=asked.seq)
    if word.lower() in ("r", "resolve") and rest and asked.kind == "unknown_outcome":
        return lambda session: session.resolve(as_data(rest), seq=asked.seq)
    return None


def session_arguments(session: str, arguments: Namespace) -> str:
    """The arguments that name this session. A store's URL is left out: it may hold a password."""
    store = "URL" if "://" in (arguments.store or "") else arguments.store
    return shlex.join([session, *(["--store", store] if store else [])])


def report(arguments: Namespace, result: Result, of_script: bool = False) -> int:
    where = session_arguments(result.session, arguments)
    if arguments.json:
        print_json(result.to_dict())
    elif result.status in ("done", "limit"):
        print_text(result.text)
    match result.status:
        case "waiting":
            if result.waits and not result.pending:
                say(result.text)
                for name in (wait.signal for wait in result.waits if wait.signal):
                    say(f"Send it with: minimal-agents signal {where} {shlex.quote(name)} [VALUE]")
                if any(wait.until for wait in result.waits):
                    say(f"After that time, go on with: minimal-agents resume {where}")
            for asked in result.pending:
                say(f"Waiting at step {asked.step}: {question_of(asked)}")
                named = f"{where} --seq {asked.seq}"
                words = " --answer TEXT" * wants_words(asked)
                say(f"Answer with: minimal-agents approve {named}{words}  (or deny)")
                if asked.calls:
                    say(f"To read every call: minimal-agents show {where}")
                if asked.kind == "unknown_outcome":
                    say(f"If it did happen: minimal-agents resolve {named} RESULT")
        case "failed" if of_script:
            say(f"Error: {result.text}\nSession {result.session}.")
        case "failed":
            say(f"Error: {result.text}")
            say(f"Try again with: minimal-agents resume {where} [--model SPEC] [--base-url URL]")
        case "refused":
            say(f"Refused: {result.text}")
        case "cancelled":
            if result.text.startswith(f"{CANCELLED.text} "):  # it names calls that had started
                say(result.text)
            say(f"Interrupted. Go on with: minimal-agents resume {where}")
        case "limit":
            say(f"Stopped at a limit, so this is partial. Session {result.session}.")
        case "done":
            say(f"Session {result.session}, {describe_usage(result.usage)}.")
    return _EXIT_CODES[result.status]


def _with_piped_input(task: str) -> str:
    """Append piped input to the task. If the task is or ends in `-`, wait for it without limit."""
    waits = task == "-" or task.endswith(" -")
    task = task[:-1].rstrip() if waits else task
    if sys.stdin is None or not (waits or _has_input()):
        return task
    raw = sys.stdin.buffer.read((_MAX_PIPED_MB << 20) + 1)
    if len(raw) > _MAX_PIPED_MB << 20:
        raise ConfigError(f"The piped input is over {_MAX_PIPED_MB} MB; save it in the workspace.")
    if (decoded := decode(raw)) is None:
        raise ConfigError("The piped input is not text. For a picture, use --image.")
    return "\n\n".join(filter(str.strip, (task, decoded[0].replace("\r\n", "\n").rstrip())))


def _has_input() -> bool:
    try:
        if sys.stdin.isatty():
            return False
        if os.name == "nt" or select.select([sys.stdin], [], [], _WAIT_SECONDS)[0]:
            return True
    except (OSError, ValueError):  # it is no real file
        return False
    say(f'No piped input came in {_WAIT_SECONDS} s. To wait for it, end the task with " -".')
    return False
