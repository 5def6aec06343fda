"""The answer "always": the allow rules that it stands for, and where a project keeps them."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ..contracts.errors import ConfigError
from ..contracts.tools import Gated
from ..paths import home, resolved
from . import shell
from .access import ELEVATED, access_of
from .policy import Arguments, Policy, command_of
from .rules import literal

# The first words that say what a command does, whatever follows them. This is a list of what is
# known to be narrow, because no list of dangerous programs is ever complete.
_CHECKERS = r"pytest|unittest|mypy|pyright|ruff|black|flake8|pylint|jest|vitest|mocha|tsc|eslint"
_PREFIX = re.compile(
    rf"""(
        ((uv|poetry|pdm)[ ]run[ ]|npx[ ]|python[\d.]*[ ]-m[ ])?({_CHECKERS}|prettier)
      | (python[\d.]*[ ]-m[ ]|uv[ ])?pip3?[ ](install|list|show|download)
      | (uv|poetry|pdm)[ ](add|sync|lock|install)
      | (npm|pnpm|yarn|bun)[ ](test|install|ci|add|run[ ]\w[\w:.-]*)
      | (cargo|go|dotnet)[ ](test|build|check|clippy|fmt|vet)
      | git[ ](add|commit|status|diff|log|show)
      | ls|cat|head|tail|wc|grep|pwd|echo|mkdir
    )(?=[ ]|$)""",
    re.VERBOSE,
)


def propose_rules(
    policy: Policy, tool: Gated, arguments: Arguments, untrusted: Sequence[str] = ()
) -> list[str]:
    """Return the allow rules to offer as "always" for a call, or none if it would still ask.

    `arguments` come from `tool.meaning_of`. A well-known command gets a prefix, as in
    `run_command(pytest *)` or `run_command:network(pip install *)`. Any other command, and each
    part of a compound one, is allowed only word for word. A filter such as `| tail -3` needs no
    rule of its own, because a rule that names a level covers it.

    A `full` command gets no rule. It may run hooks and programs from the workspace, so a rule for
    it would let any sandboxed command run code outside the sandbox.
    """
    if (command := command_of(tool, arguments)) is not None:
        access, parts = access_of(tool, arguments), shell.parse(command).words
        if access == "full":
            return []
        main = shell.without_filters(command)
        name = f"{tool.name}:{access}" if access in ELEVATED else tool.name
        if access and main != parts:
            name, parts = f"{tool.name}:{access if access in ELEVATED else 'write'}", main
        rules = [f"{name}({_pattern(words, alone=main == [words])})" for words in parts]
    elif tool.zone == "files" and "path" in arguments:
        rules = [f"{tool.name}(path={literal(arguments['path'])})"]
    else:
        rules = [tool.name]
    added = Policy.read(policy.mode, rules).allow
    widened = Policy(policy.mode, [*policy.allow, *added], policy.ask, policy.deny)
    allowed = widened.judge(tool, arguments, untrusted).action == "allow"
    return list(dict.fromkeys(rules)) if allowed else []


def _pattern(words: Sequence[str], alone: bool) -> str:
    text = " ".join(literal(word).replace(" ", "\\ ") for word in words)
    if alone and (prefix := _PREFIX.match(text)):
        return f"{prefix[0]} *"
    return f"command={text}" if "=" in text or not text else text


class _Saved(msgspec.Struct):
    workspace: str  # for a person who reads the file
    allow: list[str]


def rules_file(workspace: str | Path) -> Path:
    """Where a project's rules are kept: under MINIMAL_AGENTS_HOME, which no tool can write."""
    name = hashlib.sha256(os.fsencode(resolved(workspace))).hexdigest()[:16]
    return home() / "projects" / f"{name}.json"


def project_rules(workspace: str | Path) -> list[str]:
    """Return the allow rules that the user has saved for a workspace."""
    file = rules_file(workspace)
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Saved).allow
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.DecodeError) as error:
        message = f"Cannot read the saved rules in {file}: {error}. Correct or delete the file."
        raise ConfigError(message) from None


def save_project_rules(workspace: str | Path, rules: Iterable[str]) -> None:
    """Add allow rules to those that `project_rules` returns for a workspace."""
    file, allow = rules_file(workspace), [*project_rules(workspace), *rules]
    saved = _Saved(ascii(str(resolved(workspace)))[1:-1], list(dict.fromkeys(allow)))
    draft = file.with_suffix(f".{os.urandom(4).hex()}.tmp")
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(saved)))
        draft.replace(file)
    except OSError as error:
        raise ConfigError(f"Cannot save the rules in {file}: {error.strerror}.") from None
