"""What every agent has: a model, tools, limits, a history and sessions."""

import copy
import inspect
import json
import os
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, Protocol, Self, TypedDict, Unpack, get_args, overload

from typing_extensions import TypeForm, TypeVar

from ..blocking import adapter, steps
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.events import Status
from ..contracts.messages import Message, as_message
from ..contracts.model import Model
from ..contracts.result import Result, RunCancelled, RunFailed, RunWaiting
from ..contracts.store import SessionInfo, Store
from ..contracts.text import clean
from ..log.state import State
from ..memory import Memory, MemorySource, SessionMemory, tools_for
from ..permission.policy import Policy
from ..runtime.commands import Start
from ..runtime.run import Run, ToolLike, run_sub_agent
from ..runtime.runner import Advanced, Runner, check_session_id
from ..runtime.scope import AgentSpec, Scope, Source, enclosing_scope
from ..runtime.worker import Worker, poll
from ..skills.toolset import Skills, SkillSource, as_loader, instructions
from ..stores.opening import StoreSpec, open_store
from ..threads import block_on
from ..tools.base import Tool
from ..tools.registry import ToolRegistry
from ..tools.schema import OutputType
from .checks import read_checks
from .config import AgentConfig
from .llm import HelloAgentsLLM, as_llm, is_plain_data
from .rule_check import warn_of_rules
from .session import Observer, Session, belongs
from .sub_agent import HandoffTo, SubAgent

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant. Answer in the user's language."

Metadata = Mapping[str, Any]
T = TypeVar("T")
Output = TypeVar("Output", default=str)  # what an agent answers with

_MAX_METADATA = 16_000
_STATUSES = (*get_args(Status), "running", "interrupted", "rewound")
_ERRORS = {
    "failed": RunFailed,
    "refused": RunFailed,
    "waiting": RunWaiting,
    "cancelled": RunCancelled,
}


class SkillRenderer(Protocol):
    def render(self, name: str, args: str = "", /) -> str | None: ...


class AgentSettings(TypedDict, total=False):
    """The keyword arguments that every agent takes, besides `output_type`."""

    system_prompt: str | Callable[[Metadata], str] | None
    tool_registry: ToolRegistry | None
    config: AgentConfig | None
    skill_resolver: SkillRenderer | None
    tools: Iterable["ToolLike | AgentBase[Any]"]
    skills: Skills
    store: StoreSpec
    memory: Memory | bool | Callable[[Metadata], Memory | None] | None
    deps: Callable[[Metadata], Any] | None
    check_input: Iterable[Callable[..., Any]]
    check_output: Iterable[Callable[..., Any]]


class AgentBase(Generic[Output]):
    """The base of every agent. Subclass it with an async `solve`, or with a blocking `run`.

    `llm` is a model spec such as "deepseek:deepseek-flash", a `HelloAgentsLLM` or a backend.
    `tools` are functions, `Tool` objects or other agents, and are added to `tool_registry`. `store`
    is a file's path or a PostgreSQL URL. Without one, sessions end with the process.

    `config` has the limits and permissions. `skills` are folders, files or `Skill` values.
    `output_type` is the type, or the JSON Schema, of the answer. `memory=True` keeps a long-term
    memory in the store.

    `system_prompt` and `memory` may be functions of a session's metadata. `deps` is a function of
    the metadata that builds live objects, such as clients and secrets, which are never logged.

    `check_input` and `check_output` list functions `f(value)` or `f(value, run)`, which may raise
    `Refuse` or `Retry`. No tool runs before the input has passed, and no answer is shown before it
    has passed.
    """

    _history: list[Message]
    _routes_keywords = False  # whether `solve` acts on the keywords of skills itself
    _loop_tools: Iterable[Tool] = ()  # those that a built-in `solve` adds, which rules may name

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        agent._history = []  # a subclass may set `history` before it calls `super().__init__`
        return agent

    @overload
    def __init__(
        self,
        name: str,
        llm: Any,
        *,
        output_type: TypeForm[Output] = ...,
        **settings: Unpack[AgentSettings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        llm: Any,
        *,
        output_type: Mapping[str, Any] | None,
        **settings: Unpack[AgentSettings],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        llm: HelloAgentsLLM | str | Any,
        *,
        system_prompt: str | Callable[[Metadata], str] | None = None,
        tool_registry: ToolRegistry | None = None,
        config: AgentConfig | None = None,
        skill_resolver: SkillRenderer | None = None,
        tools: Iterable["ToolLike | AgentBase[Any]"] = (),
        skills: Skills = None,
        store: StoreSpec = None,
        output_type: Any = None,
        memory: Memory | bool | Callable[[Metadata], Memory | None] | None = None,
        deps: Callable[[Metadata], Any] | None = None,
        check_input: Iterable[Callable[..., Any]] = (),
        check_output: Iterable[Callable[..., Any]] = (),
    ) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"An agent's first argument is its name, not {name!r:.80}.")
        if isinstance(config, dict):
            raise ConfigError("config= takes an AgentConfig; write AgentConfig(**settings).")
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigError("tools= takes a list; put yours in [ ].")
        self.name = name
        self.llm = as_llm(llm)
        self.system_prompt = system_prompt
        self.config = config or AgentConfig()
        self.skill_resolver = skill_resolver
        self.output_type: Any = output_type
        self.tool_registry = ToolRegistry() if tool_registry is None else tool_registry
        for tool in ToolRegistry(t.as_tool() if isinstance(t, AgentBase) else t for t in tools):
            self.tool_registry.register_tool(tool)
        self.skills = as_loader(skills, self.tool_registry)
        self._session_store = open_store(store)
        if not (isinstance(memory, Memory | bool | None) or callable(memory)):
            raise ConfigError(f"memory= takes True, a Memory or a function, not {memory!r:.80}.")
        if not (deps is None or callable(deps)):
            raise ConfigError("deps= takes a function of the metadata; write deps=lambda _: value.")
        self._check_input = read_checks(check_input, "check_input")
        self._check_output = read_checks(check_output, "check_output")
        self._deps, self._worker = deps, Worker()
        self._memory_for = memory if callable(memory) else None
        self._memory = memory if isinstance(memory, Memory) else None
        if memory is True:  # sessions with different metadata may be different people's
            self._memory = Memory(self._session_store, project=name)
            self._memory_for = partial(_memory_by_metadata, self._memory, self._session_store, name)
        for tool in tools_for(self._memory) if self._memory else ():
            if tool.name not in self.tool_registry:
                self.tool_registry.register_tool(tool)
        self._open_sessions: weakref.WeakValueDictionary[str, Session] = (
            weakref.WeakValueDictionary()
        )
        self._open_runners = weakref.WeakValueDictionary[str, Runner]()
        self._observers: list[Observer] = []  # of every session
        self._own_session: Session | None = None
        self._process = 0  # the process that opened it

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not AgentBase.run and not adapter.overrides_run(cls):
            adapter.log_own_run(cls, AgentBase._submit)

    async def solve(self, run: Run, task: str) -> Any:
        """Take steps through `run`, and return the answer. It runs again on every resume."""
        raise ConfigError(f"{type(self).__name__} must define `async def solve` or `def run`.")

    @overload
    def run(self, input_text: str, *, output_type: TypeForm[T], **options: Any) -> T: ...
    @overload
    def run(self, input_text: str, *, output_type: Mapping[str, Any], **options: Any) -> Any: ...
    @overload
    def run(self, input_text: str, **options: Any) -> Output: ...
    def run(
        self,
        input_text: str,
        *,
        skill: str | None = None,
        skill_args: str = "",
        **model_options: Any,
    ) -> Any:
        """Work on a task, continuing `history`. Return text, or a value of the `output_type`.

        It raises `RunWaiting` if a person must answer first, and `RunFailed` if the run fails.
        """
        chosen = {"skill": skill, "skill_args": skill_args} if skill else {}
        return self._submit(input_text, chosen | model_options)

    def session(
        self, id: str | None = None, *, metadata: Metadata | None = None
    ) -> Session[Output]:
        """Open the conversation with this id in the agent's store, or a new one.

        `metadata` is JSON that says who it is for. It is logged once, and is never sent to the
        model. Opening a session with other metadata than it has raises `ConfigError`.
        """
        new, id = id is None, uuid.uuid4().hex[:12] if id is None else id
        check_session_id(id)
        wanted = None if metadata is None else checked_metadata(metadata)
        if (runner := self._open_runners.get(id)) and not runner.can_be_shared(wanted):
            runner.check_owner(wanted)
            # Whoever still holds the earlier session object keeps its metadata, and is refused.
            self._open_sessions.pop(id, None)
            self._open_runners.pop(id, None)
        session = self._open_sessions.get(id) or self._open_sessions.setdefault(
            id, Session(self, id, self._session_store)
        )
        # A worker may hold the runner of a session object that is gone.
        session._runner = self._open_runners.setdefault(id, session._runner)
        if wanted is not None:
            session._runner.check_owner(None if new else wanted)
            session._runner.metadata = wanted
        return session

    def sessions(
        self,
        *,
        status: str | None = None,
        metadata: Metadata | None = None,
        limit: int = 50,
        before: SessionInfo | str | float | None = None,
    ) -> list[SessionInfo]:
        """List the store's sessions that have this status and these metadata, the latest first.

        For the next page, pass the last one as `before`. Its id, or a time, will also do.
        """
        if status not in (None, *_STATUSES):
            raise ConfigError(f"status is {status!r}; use one of {', '.join(_STATUSES)}.")
        if not (isinstance(limit, int) and limit >= 0):
            raise ConfigError(f"limit must be a whole number from 0 up, not {limit!r}.")
        cursor = (before, "") if isinstance(before, int | float) else None
        if isinstance(before, SessionInfo):
            cursor = before.updated, before.id
        elif isinstance(before, str):
            cursor = Runner(self._session_store, before).require().time, before
        return self._session_store.sessions(limit, status, checked_metadata(metadata or {}), cursor)

    async def work(self) -> None:
        """Until cancelled, advance this agent's sessions that are due, queued or interrupted.

        It also runs the schedules that name this agent. Any number of processes may do so at once.
        On a cancel, the steps in flight may finish.
        """
        mine = Worker()

        async def wake(runner: Runner) -> None:
            mine.wake(runner)

        def is_ours(state: State) -> bool:
            return belongs(state.run.started, self.name, {})

        try:
            store, open_session = self._session_store, lambda id: self.session(id)._runner
            await poll(store, self.name, open_session, is_ours, wake, mine, start_slot=wake)
        finally:
            await mine.close()

    def as_tool(self, description: str | None = None, *, name: str | None = None) -> Tool:
        """Make this agent a tool of another. Each call starts with an empty context."""
        return SubAgent(self, name, description)

    def as_handoff(self, description: str | None = None, *, name: str | None = None) -> Tool:
        """Make a tool with which another agent hands its conversation to this one, for one run."""
        return HandoffTo(self, name, description)

    @property
    def history(self) -> list[Message]:
        """The inputs and answers of `run` so far. The next `run` starts from it, also if edited."""
        return adapter.history_of(self, self._history)

    @history.setter
    def history(self, messages: list[Message]) -> None:
        self.history[:] = messages

    # For subclasses in the blocking style.

    def _build_messages(
        self, user_input: str, extra_system_prompt: str | None = None
    ) -> list[dict[str, Any]]:
        """Return the system message, the history and the input, as dicts for `llm.complete`."""
        rules = ""
        if (self._memory or self._memory_for) and (scope := adapter.scope_of(self)):
            rules, user_input = scope.input.rules, scope.with_memories(user_input)
        system = "\n\n".join(filter(None, (self._system_text(), rules, extra_system_prompt)))
        opening = [Message("system", system)] if system else []
        return [m.to_dict() for m in (*opening, *self._turns(), Message("user", user_input))]

    def _resolve_skill_context(self, skill: str | None, skill_args: str | None = "") -> str | None:
        """Return a skill's instructions, or None if no skill is named."""
        if not skill:
            return None
        if self.skill_resolver is None or self.skills.get_skill(skill):
            return instructions(self.skills, skill, skill_args or "")
        return self.skill_resolver.render(skill, skill_args or "")

    def _execute_tool_call(self, tool_name: str, arguments: dict[str, Any]) -> str:
        """Judge and run a tool call, and return the text of its message to the model."""
        scope = adapter.scope_of(self)
        if scope is None:
            tool = self.tool_registry.get_tool(tool_name)
            if tool and self._policy().judge(tool, arguments).action != "allow":
                raise ConfigError(f"{tool_name} needs permission, so call it from within `run`.")
            return self.tool_registry.execute_tool(tool_name, arguments).to_message()
        return steps.relay_call(scope, tool_name, arguments)

    def _save_turn(self, user_input: str, assistant_output: str) -> None:
        """Add a turn to `history`, in place of the input and what `run` returns."""
        self.history.append(Message("user", user_input))
        self.history.append(Message("assistant", assistant_output))

    # How the runtime sees this agent.

    def _system_text(self, metadata: Metadata | None = None) -> str:
        if not callable(prompt := self.system_prompt):
            return DEFAULT_SYSTEM_PROMPT if prompt is None else prompt
        if metadata is None:
            metadata = scope.state.metadata if (scope := adapter.scope_of(self)) else {}
        if not isinstance(text := prompt(copy.deepcopy(metadata)), str):
            raise ConfigError(f"The system_prompt function must return text, not {text!r:.80}.")
        return text

    def _memory_sources(self, metadata: Metadata) -> list[Source]:
        memory = self._memory_for(copy.deepcopy(metadata)) if self._memory_for else self._memory
        if not isinstance(memory, Memory | None):
            raise ConfigError(f"The memory function must return a Memory, not {memory!r:.80}.")
        if memory is None or memory is self._memory:
            return [MemorySource(memory)] if memory else []
        return [SessionMemory(memory, add=self._memory is None)]

    def _turns(self) -> list[Message]:
        return list(map(as_message, self.history))

    def _turn_limit(self) -> int:
        return self.config.max_tool_iterations

    def _policy(self, nested: bool = False) -> Policy:
        config = self.config
        mode = config.mode or ("auto" if nested else "ask")  # a sub-agent is bound by its parent's
        return Policy.read(mode, config.allow, config.ask, config.deny)

    def _spec(
        self,
        options: Mapping[str, Any],
        metadata: Metadata,
        nested: bool = False,
        use_solve: bool = False,
    ) -> AgentSpec:
        """Freeze this agent's settings, and the options of one run, for the runtime."""
        config, llm, options = self.config, as_llm(self.llm), dict(options)
        if config.allow or config.ask or config.deny:
            warn_of_rules(self, nested)
        blocking = adapter.overrides_run(type(self)) and not use_solve
        its_own = blocking and "output_type" in inspect.signature(self.run).parameters
        output = self.output_type if its_own else options.pop("output_type", self.output_type)
        # A blocking `run` gets the options as arguments. It reads skills and calls models itself.
        passed_on = {} if blocking else options
        sources = self._memory_sources(metadata)
        if not blocking and (options.get("skill") or self.skills.sources):
            render, by_keyword = self._resolve_skill_context, not self._routes_keywords
            sources.insert(0, SkillSource(self.skills, self.name, render, by_keyword))
        return AgentSpec(
            name=self.name,
            code=adapter.BlockingRun(self, options) if blocking else self.solve,
            model=llm._for_agent(config.context_window),
            instructions=self._system_text(metadata),
            tools=lambda: self.tool_registry or (),
            sources=sources,
            policy=self._policy(nested),
            output=output if isinstance(output, OutputType | None) else OutputType(output),
            run_options=options,
            model_options=llm._with_defaults({**passed_on, "skill": None, "skill_args": None}),
            deps=_built_once(self._deps, metadata) if self._deps else None,
            connect=_connect,
            owner=self,
            check_input=() if use_solve else self._check_input,  # the `run` around it has them
            check_output=() if use_solve else self._check_output,
            max_turns=self._turn_limit(),
            max_tokens=config.max_total_tokens,
            max_tool_calls=config.max_tool_calls,
            max_seconds=config.max_seconds,
            max_cost=config.max_cost,
            prices=config.prices,
            window=config.context_window,
            max_menu_tokens=config.max_menu_tokens,
            guard_effects=config.guard_effects,
        )

    def _submit(self, task: str, options: dict[str, Any]) -> Any:
        """Do the work of `run`, in the agent's own session or as a part of an enclosing run."""
        if scope := enclosing_scope():
            return steps.take_step(scope, self._nested_turn(scope, task, options))
        adapter.warn_if_stray(self.llm)
        if self._own_session is None or self._process != os.getpid():  # each fork has its own
            self._own_session, self._process = self.session(), os.getpid()
        session = self._own_session
        # If the last run still waits, its caller got `RunWaiting` and has chosen to go on.
        start = Start(task, options, history=self._turns(), previous="waiting")
        try:
            result, outcome, _ = advanced = block_on(session._runner.advance(start))
        except SessionBusy:
            raise SessionBusy(
                f"{self.name} is already running, and has one history. "
                "For conversations side by side, use agent.session()."
            ) from None
        self._update_history(session, advanced)
        assert result and outcome
        if result.status == "limit":
            warnings.warn(f"{self.name} stopped at a limit; its answer is partial.", stacklevel=3)
        elif result.status != "done":
            raise _ERRORS[result.status](result) from outcome.error
        return outcome.value

    async def _nested_turn(self, parent: Scope, task: str, options: dict[str, Any]) -> Any:
        own_run = adapter.own_run_of(self)  # set if this is `super().run` inside it
        if own_run and parent.spec.output and options.get("output_type", self.output_type) is None:
            options = options | {"output_type": parent.spec.output}
        spec = self._spec(
            options, parent.state.metadata, nested=True, use_solve=own_run is not None
        )
        outcome = await run_sub_agent(parent, spec, task, self._turns())
        if outcome.status == "refused":
            raise RunFailed(Result("refused", outcome.text, parent.journal.session))
        if outcome.history is None:
            self._save_turn(task, outcome.text)
        else:
            self.history = outcome.history
        if own_run and outcome.status == "limit":
            own_run.partial = True
        return outcome.value

    def _update_history(self, session: Session, advanced: Advanced | None = None) -> None:
        """After a finished run or a rewind, make `history` show the agent's own session."""
        if session is not self._own_session:  # named sessions never see each other's words
            return
        if advanced is None:
            self._history[:] = session._runner.state().turns.messages
        elif (execution := advanced.execution) and execution.journal.state.run.finished:
            self._history[:] = execution.journal.state.turns.messages
            for saved, edited in (
                advanced.outcome.other_histories.values() if advanced.outcome else ()
            ):
                saved[:] = edited


def _built_once(build: Callable[[Metadata], Any], metadata: Metadata) -> Callable[[], Any]:
    built, lock = list[Any](), threading.Lock()  # tools may ask for it from several threads

    def get() -> Any:
        with lock:
            built[:] = built or [build(copy.deepcopy(metadata))]
        return built[0]

    return get


def _connect(given: Any) -> tuple[Model, Mapping[str, Any]]:
    llm = as_llm(given)
    return llm._for_agent(), llm._with_defaults({})


def _memory_by_metadata(shared: Memory, store: Store, name: str, metadata: Metadata) -> Memory:
    user = json.dumps(metadata, sort_keys=True, ensure_ascii=False)
    return Memory(store, project=name, user=user) if metadata else shared


def checked_metadata(metadata: Metadata) -> dict[str, Any]:
    """Return metadata as the log will hold it, or raise if it is not a small JSON object."""
    if not (isinstance(metadata, Mapping) and is_plain_data(metadata)):
        raise ConfigError(
            "metadata= takes a dict of JSON values. Live objects go in the agent's deps= function."
        )
    if len(text := clean(json.dumps(dict(metadata), ensure_ascii=False))) > _MAX_METADATA:
        raise ConfigError(f"metadata may have {_MAX_METADATA:,} characters of JSON at most.")
    stored: dict[str, Any] = json.loads(text)
    return stored


# For the command, the server and workers.


def store_of(agent: AgentBase[Any]) -> Store:
    return agent._session_store


def has_checks(agent: AgentBase[Any]) -> bool:
    return bool(agent._check_input or agent._check_output)


def add_observer(agent: AgentBase[Any], observer: Observer) -> None:
    """Call `observer` with the events of each session that is opened from now on."""
    agent._observers.append(observer)


def recall_from(agent: AgentBase[Any], memory: Memory | None) -> None:
    """Give an agent's runs context from this memory, without adding the memory's tools."""
    agent._memory = memory
