"""`python agent.py`: a plain chat, or the folder's test cases."""

import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import partial

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..core import Session
from ..folder.assembly import with_model
from ..folder.config_file import read_as
from ..folder.settings import Texts
from ..session.stores import open_store
from ..threads import block_on
from .loading import open_agent
from .output import one_line, print_text, say
from .running import advance, open_session
from .settings import settings_for

_GOODBYES = ("exit", "quit", "/exit", "/quit", "退出")


@dataclass(frozen=True)
class Case:
    input: str
    skill: str | None = None
    tools: Texts = ()
    contains: Texts = ()


def main(arguments: Namespace) -> int:
    return _test(arguments) if arguments.test else _chat(arguments)


def _chat(arguments: Namespace) -> int:
    code = 0
    with open_session(arguments, new=True, connect=arguments.mcp) as session:
        say("Type a message, or exit." + ("" if arguments.mcp else " --mcp connects the servers."))
        while code != 3:  # a question that nobody answered holds the session
            print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()) or line.strip().lower() in _GOODBYES:
                break
            if line.strip():
                code = advance(arguments, session, partial(Session.send, text=line.strip()))
    return code


def _test(arguments: Namespace) -> int:
    path = arguments.folder / "cases.yaml"
    if not (cases := read_as(tuple[Case, ...], path)):
        raise ConfigError(f"{path} has no cases. Add one, as in `- input: hello`.")
    passed = 0
    with open_agent(with_model(settings_for(arguments)[0], say), open_store(None)) as agent:
        for case in cases:
            faults = _check(case, agent.session())
            print_text("\n    ".join([f"{'FAIL' if faults else 'ok  '} {case.input}", *faults]))
            passed += not faults
    print_text(f"{passed} of {len(cases)} passed.")
    return 0 if passed == len(cases) else 1


def _check(case: Case, session: Session) -> list[str]:
    result = block_on(session.send(case.input))
    if result.status != "done":
        return [f"The run ended as {result.status}: {result.text}"]
    names = {e.step: e.tool for e in session.events() if isinstance(e, ev.ToolProposed)}
    ran = {
        names[e.step] for e in session.events() if isinstance(e, ev.ToolFinished) and e.response.ok
    }
    faults = [f"{name} did not run, or failed." for name in case.tools if name not in ran]
    if case.skill and result.skill != case.skill:
        faults.append(f"The skill was {result.skill or 'none'}, not {case.skill}.")
    absent = [text for text in case.contains if text.casefold() not in result.text.casefold()]
    return faults + [f"The reply lacks {text!r}: {one_line(result.text, 300)}" for text in absent]
