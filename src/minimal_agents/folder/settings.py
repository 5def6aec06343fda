"""Everything that can be set, and its reader, whose errors name the file, the line and a fix.

A field here is a key of config.yaml, and a flag of its name sets it. A field named like one of
`AgentConfig` goes there, and one of `Model` goes to `HelloAgentsLLM`.
"""

import difflib
import io
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta

from ..contracts.errors import ConfigError
from ..contracts.model import Calling
from ..contracts.text import keep_secret
from ..mcp.config import BLOCK_KEYS, OTHER_NAMES, PLACEHOLDER, is_block
from ..paths import home, resolved
from ..permission.policy import Mode
from ..permission.rules import read_rule
from ..providers.profiles import split_spec
from ..yaml_text import Keys, parse_yaml, read_text

Strategy = Literal["minimal", "react", "plan", "checklist", "routed"]
Menu = Literal["auto", "short", "full"]
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Texts = tuple[str, ...]

ADDED_TO = ("allow", "ask", "deny", "hide", "domains", "add_dirs")
_PASTED = (*BLOCK_KEYS, "inputs")  # VS Code puts `inputs` beside its `servers`
_JSON_BLOCK = re.compile(
    rf'(?m)^(?:"?(?:mcp_servers|{"|".join(_PASTED)})"?:\s*)?(?=\{{\s*(?:"|/[/*]))|^(?=//\s)'
)
# Quoted text, a YAML comment, a bracket, or the start of a JSON comment.
_JSON_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^'\n]*'|\s#.*|[][{}]|(?<![\w:/.*~-])/[/*]""")
_RULE_KEYS = {(*at, key) for at in ((), ("permissions",)) for key in ("allow", "ask", "deny")}
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_UNSET = ("", "~", "null")
_SWITCH = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_WANTED = {bool: "true or false", Count: "a whole number from 1 up", Amount: "a number from 0 up"}

_from_dotenv: dict[str, tuple[str, Path]] = {}  # by variable: the value, and its file


@dataclass(frozen=True, kw_only=True)
class Model:
    model: str | None = None
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    temperature: Amount | None = None
    max_tokens: Count | None = None
    calling: Calling | None = None
    profile: Any = None
    fallbacks: Texts | None = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_turns: Count = 50
    max_tool_calls: Count | None = None
    max_total_tokens: Count | None = None
    max_seconds: Amount | None = None
    max_cost: Amount | None = None
    context_window: Count | None = None
    max_menu_tokens: Count | None = None
    plan_max_steps: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Permissions:
    mode: Mode | None = None
    allow: Texts = ()
    ask: Texts = ()
    deny: Texts = ()
    hide: Texts = ()
    domains: Texts = ()
    add_dirs: Texts = ()
    network: bool = False
    sandbox: bool = True
    guard_effects: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Route:
    keywords: Texts = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    patterns: Texts = ()


@dataclass(frozen=True, kw_only=True)
class Server:
    name: str = ""
    command: str | None = None
    args: Texts = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    transport: str | None = None
    type: str | None = None
    timeout: Amount | None = None
    start_timeout: Amount | None = None
    untrusted: bool = False
    legacy_protocol: bool = False
    disabled: bool = False
    enabled: bool = True  # what other programs write in place of `disabled`
    enabled_tools: Texts | None = None
    disabled_tools: Texts = ()
    unmarked_tools: Literal["run", "ask"] | None = None
    env_file: str | None = None
    route_keywords: dict[str, Route] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SubAgent(Model):
    name: str
    description: str | None = None
    system_prompt: str | None = None
    strategy: Strategy = "minimal"
    max_turns: Count | None = None
    tools: Texts | None = None  # unset: all of its parent's


@dataclass(frozen=True, kw_only=True)
class Settings(Model, Limits, Permissions):
    name: str = "assistant"
    system_prompt: str | None = None
    strategy: Strategy | None = None
    menu: Menu | None = None  # unset: "auto", or "short" for an agent folder
    thinking: bool = True
    memory: bool = True
    code: bool = False  # offer run_code
    prices: dict[str, dict[str, Amount]] = field(default_factory=dict)
    builtin_tools: Texts = ()
    databases: Texts = ()
    skill_keywords: dict[str, Texts] = field(default_factory=dict)
    tool_routes: dict[str, Route] = field(default_factory=dict)
    mcp_servers: tuple[Server, ...] = ()
    sub_agents: tuple[SubAgent, ...] = ()
    # config.yaml cannot set these two.
    folder: Path | None = None
    workspace: Path = Path()

    @property
    def way_of_working(self) -> Strategy:
        routes = self.tool_routes or any(server.route_keywords for server in self.mcp_servers)
        return self.strategy or ("routed" if routes or self.skill_keywords else "minimal")

    def overridden(self, given: Mapping[str, Any]) -> "Settings":
        return replace(self, **layered(vars(self), given))


_SECTIONS = {"limits": Limits, "permissions": Permissions}


def layered(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings: `over` replaces values and adds rules. A new server drops the URL and key."""
    merged = {**under, **over}
    if provider_of(over) and "base_url" not in over:
        merged["base_url"] = None
    if over.get("base_url") and "model" not in over and provider_of(under) == "local":
        merged["model"] = None
    before, after = (layer.get("base_url") or provider_of(layer) for layer in (under, merged))
    if before and before != after and under.get("api_key"):
        merged["api_key"] = over.get("api_key")
    for key in over.keys() & ADDED_TO:
        merged[key] = tuple(dict.fromkeys([*under.get(key, ()), *over[key]]))
    return merged


def provider_of(layer: Mapping[str, Any]) -> str | None:
    spec = layer.get("model") or ""
    prefix = spec.partition(":")[0].lower()
    return prefix if prefix == "local" or split_spec(spec)[0] else None


def load_settings(folder: Path) -> Settings:
    return Settings(**read_folder(folder), folder=folder)


def read_folder(folder: Path) -> dict[str, Any]:
    """Load an agent folder's .env, and return the values that its config.yaml sets."""
    if not (path := folder / "config.yaml").exists():
        raise ConfigError(f"There is no {path}. `minimal-agents init DIR` makes an agent folder.")
    if os.path.isfile(folder / ".env"):  # a folder of that name is a virtual environment
        _load_dotenv(folder / ".env")
    return read_config(folder)


def read_config(folder: Path) -> dict[str, Any]:
    reader = _reader_of(folder / "config.yaml")
    values = reader.given(Settings, reader.document.data or "", ())
    keep_secret(values.get("api_key"))
    for key in values.keys() & {"databases", "add_dirs"}:
        values[key] = tuple(str(folder / os.path.expanduser(name)) for name in values[key])
    unmarked = "ask" if resolved(folder) == home() else "run"
    if servers := values.get("mcp_servers"):
        values["mcp_servers"] = tuple(
            replace(s, name=s.name or f"server{n}", unmarked_tools=s.unmarked_tools or unmarked)
            for n, s in enumerate(servers, 1)
        )
    return values


def _load_dotenv(path: Path) -> None:
    """Add a file's variables to the environment. Only those of an earlier .env are replaced."""
    import dotenv

    for name, value in dotenv.dotenv_values(stream=io.StringIO(read_text(path))).items():
        taken = name in os.environ and not dotenv_of(name)
        if value is None or taken or name == "MINIMAL_AGENTS_HOME":  # the store is open already
            continue
        try:
            os.environ[name] = value
        except ValueError as error:
            raise ConfigError(f"{path} cannot set {name!r}: {error}.") from None
        _from_dotenv[name] = value, path
        keep_secret(value if _SECRET_NAME.search(name) else None)


def dotenv_of(variable: str) -> Path | None:
    """Return the .env file that gave a variable its value, if one did."""
    value, path = _from_dotenv.get(variable, (None, None))
    return path if os.environ.get(variable) == value else None


def read_as(kind: Any, path: Path) -> Any:
    reader = _reader_of(path)
    return reader.read(kind, reader.document.data or "", ())


def _reader_of(path: Path) -> "_Reader":
    text = read_text(path)
    _refuse_json_comments(text, path)
    return _Reader(_fix_pasted_json(text), str(path))


def _refuse_json_comments(text: str, path: Path) -> None:
    """Refuse a comment in pasted JSON. YAML reads it as data, even a server that it hides."""
    end = 0
    while block := _JSON_BLOCK.search(text, end):
        depth, end = 0, len(text)
        for token in _JSON_TOKEN.finditer(text, block.end()):
            if token[0] in ("//", "/*"):
                line = text.count("\n", 0, token.start()) + 1
                fix = "Remove the comment, or start each of its lines with #."
                raise ConfigError(f"{path}, line {line}: YAML has no {token[0]} comments. {fix}")
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if depth <= 0:
                end = token.end()
                break


def _fix_pasted_json(text: str) -> str:
    """Make a pasted JSON block of servers valid YAML: add a key, and replace leading tabs."""
    if not re.search(r"(?m)^\w", text):
        return text
    text = re.sub(rf'(?m)^(?=\{{\s*"({"|".join(_PASTED)})")', "mcpServers: ", text)
    return re.sub(r"(?m)^\t+(?=[\]}])", " ", text)


def hint(name: str, known: Collection[str]) -> str:
    swapped = [word for word in known if sorted(word) == sorted(name)]
    near = swapped or difflib.get_close_matches(name, known, 1)
    return f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(known) or 'none'}."


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        # The wanted type decides what a value means, so a keyword such as 3.10 stays as written.
        self.document = parse_yaml(text, source, strings=True)
        self._guessed = parse_yaml(text, source).data
        self._servers: set[str] = set()

    def read(self, kind: Any, value: Any, keys: Keys) -> Any:
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        if kind is Any:
            return self._expand(reduce(getitem, keys, self._guessed), keys)
        if kind is Route and not isinstance(value, dict):
            return Route(keywords=self.read(tuple[str, ...], value, keys))
        if isinstance(kind, type) and is_dataclass(kind):
            return self._record(kind, value, keys)
        if get_origin(kind) is dict:
            pairs = self._mapping(value, keys).items()
            return {key: self.read(get_args(kind)[1], item, (*keys, key)) for key, item in pairs}
        if get_origin(kind) is tuple:
            return self._list(get_args(kind)[0], value, keys)
        return self._scalar(kind, value, keys)

    def _list(self, kind: Any, value: Any, keys: Keys) -> tuple[Any, ...]:
        if isinstance(value, list):
            return tuple(self.read(kind, item, (*keys, i)) for i, item in enumerate(value))
        for block in BLOCK_KEYS if kind is Server and isinstance(value, dict) else ():
            if is_block(block, value.get(block)):
                return self._list(kind, value[block], (*keys, block))
        if isinstance(value, dict) and "name" in getattr(kind, "__dataclass_fields__", ()):
            named = ((name, self._mapping(item, (*keys, name))) for name, item in value.items())
            return tuple(self.read(kind, {"name": n, **item}, (*keys, n)) for n, item in named)
        if isinstance(value, dict):
            raise self._error("must be a list, as in [a, b].", keys)
        return () if value in _UNSET else (self.read(kind, value, keys),)

    def _record(self, kind: type, value: Any, keys: Keys) -> Any:
        values = self.given(kind, value, keys)
        for key in fields(kind):
            if key.name not in values and key.default is key.default_factory is MISSING:
                raise self._error(f"needs the key {key.name}.", keys)
        for number, pattern in enumerate(values.get("patterns", ())):
            try:
                re.compile(pattern)
            except re.error as error:
                fault = f"has a bad pattern: {error}. Write (?P<argument>...)."
                raise self._error(fault, (*keys, "patterns", number)) from None
        if kind is Server and values.get("name"):
            if values["name"] in self._servers:
                raise self._error(f"has two servers named {values['name']}. Rename one.", keys)
            self._servers.add(values["name"])
        return kind(**values)

    def given(self, kind: type, value: Any, keys: Keys) -> dict[str, Any]:
        known = {f.name: f.type for f in fields(kind) if f.name not in ("folder", "workspace")}
        extra = (*_SECTIONS, *_PASTED) if kind is Settings else ()
        values: dict[str, Any] = {}
        for key, item in self._mapping(value, keys).items():
            here, name = (*keys, key), OTHER_NAMES.get(key, key) if kind is Server else key
            if name not in known and key not in extra:
                if {*keys} & {*BLOCK_KEYS} and not difflib.get_close_matches(key, known, 1, 0.85):
                    continue  # a setting of the program that the block was copied from
                raise self._error(f"is not a key here. {hint(key, [*known, *extra])}", here)
            if item in _UNSET or key == "inputs" or (name == "url" != key and "url" in value):
                continue
            name = "mcp_servers" if key in BLOCK_KEYS else name
            if key in _SECTIONS:
                found = self.given(_SECTIONS[key], item, here)
            else:
                found = {name: self.read(known[name], item, here)}
            for name, read in found.items():
                if name in values and not isinstance(read, tuple):
                    raise self._error(f"sets {name} a second time. Keep one.", here)
                if read != "":
                    values[name] = values[name] + read if name in values else read
        return values

    def _mapping(self, value: Any, keys: Keys) -> dict[str, Any]:
        if isinstance(value, dict) or value in _UNSET:
            return value if isinstance(value, dict) else {}
        raise self._error('must hold "key: value" lines, with a space after the colon.', keys)

    def _scalar(self, kind: Any, value: Any, keys: Keys) -> Any:
        if not isinstance(value, str):
            raise self._error("must be one value. Put quotes around text with brackets.", keys)
        text = self._expand(value, keys)
        try:
            if {keys[:1], keys[:2]} & _RULE_KEYS:
                read_rule(text)
            plain = _SWITCH.get(text.lower(), text) if kind is bool else text
            return msgspec.convert(plain, kind, strict=False)
        except ConfigError as error:
            raise self.document.error(str(error), *keys) from None
        except msgspec.ValidationError:
            choice = get_origin(kind) is Literal
            fix = hint(text, get_args(kind)) if choice else f"Write {_WANTED.get(kind, kind)}."
            raise self._error(f"cannot be {value!r:.60}. {fix}", keys) from None

    def _expand(self, value: Any, keys: Keys) -> Any:
        def fill(found: re.Match[str]) -> str:
            escaped, name, default = found.groups()
            if escaped:
                return found[0][1:]
            if default is None and name not in os.environ:
                if PLACEHOLDER.fullmatch(found[0]) and keys[0] in ("mcp_servers", *BLOCK_KEYS):
                    return found[0]  # an editor's placeholder, filled in when the server starts
                fix = f"Set it, or write ${{{name}:-default}}, or $${{{name}}} for that text."
                raise self._error(f"uses the variable {name}, which is not set. {fix}", keys)
            text = os.environ.get(name) or default or ""
            keep_secret(text if _SECRET_NAME.search(name) else None)
            return text

        if isinstance(value, list):
            return [self._expand(item, keys) for item in value]
        if isinstance(value, dict):
            return {key: self._expand(item, keys) for key, item in value.items()}
        return _VARIABLE.sub(fill, value) if isinstance(value, str) else value

    def _error(self, fault: str, keys: Keys) -> ConfigError:
        name = ".".join(key for key in keys if isinstance(key, str)) or "The file"
        return self.document.error(f"{name} {fault}", *keys)
