"""What every agent has: a model, tools, limits, a history and sessions."""

import inspect
import os
import uuid
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self

from ..blocking import adapter, steps
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.messages import Message
from ..contracts.result import RunCancelled, RunFailed, RunWaiting
from ..contracts.store import Store
from ..memory import Memory, MemorySource, tools_for
from ..permission.policy import Policy
from ..runtime.run import Run, ToolLike, run_sub_agent
from ..runtime.runner import Advanced, Start, check_session_id
from ..runtime.scope import AgentSpec, Scope, Source, enclosing_scope
from ..skills.toolset import Skills, SkillSource, as_loader, instructions
from ..stores.opening import StoreSpec, open_store
from ..threads import block_on
from ..tools.base import Tool
from ..tools.registry import ToolRegistry
from ..tools.schema import OutputType
from .config import AgentConfig
from .llm import HelloAgentsLLM, as_llm
from .rule_check import warn_of_rules
from .session import Observer, Session
from .sub_agent import SubAgent

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant. Answer in the user's language."

_ERRORS = {"failed": RunFailed, "waiting": RunWaiting, "cancelled": RunCancelled}


class SkillRenderer(Protocol):
    def render(self, name: str, args: str = "", /) -> str | None: ...


class AgentBase:
    """The base of every agent. Subclass it with an async `solve`, or with a blocking `run`.

    `llm` is a model spec such as "deepseek:deepseek-flash", a `HelloAgentsLLM` or a backend.
    `tools` are functions, `Tool` objects or other agents. `store` is a file's path or a PostgreSQL
    URL; without one, sessions are kept in memory and end with the process.
    """

    _history: list[Message]
    _routes_keywords = False  # whether `solve` acts on the keywords of skills itself
    _loop_tools: Iterable[Tool] = ()  # those that a built-in `solve` adds, which rules may name

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        agent._history = []  # a subclass may set `history` before it calls `super().__init__`
        return agent

    def __init__(
        self,
        name: str,
        llm: HelloAgentsLLM | str | Any,
        *,
        system_prompt: str | None = None,
        tool_registry: ToolRegistry | None = None,
        config: AgentConfig | None = None,
        skill_resolver: SkillRenderer | None = None,
        tools: Iterable["ToolLike | AgentBase"] = (),
        skills: Skills = None,
        store: StoreSpec = None,
        output_type: Any = None,
        memory: Memory | bool | None = None,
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
        self.output_type = output_type
        self.tool_registry = ToolRegistry() if tool_registry is None else tool_registry
        for tool in ToolRegistry(t.as_tool() if isinstance(t, AgentBase) else t for t in tools):
            self.tool_registry.register_tool(tool)
        self.skills = as_loader(skills, self.tool_registry)
        self._session_store = open_store(store)
        if not isinstance(memory, Memory | bool | None):
            raise ConfigError(f"memory= takes True or a Memory, not {memory!r:.80}.")
        self._memory = (
            Memory(self._session_store, project=name) if memory is True else memory or None
        )
        for tool in tools_for(self._memory) if self._memory else ():
            if tool.name not in self.tool_registry:
                self.tool_registry.register_tool(tool)
        self._open_sessions: weakref.WeakValueDictionary[str, Session] = (
            weakref.WeakValueDictionary()
        )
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

    def session(self, id: str | None = None) -> Session:
        """Open the conversation with this id in the agent's store, or a new one."""
        id = uuid.uuid4().hex[:12] if id is None else id
        check_session_id(id)
        return self._open_sessions.get(id) or self._open_sessions.setdefault(
            id, Session(self, id, self._session_store)
        )

    def as_tool(self, description: str | None = None, *, name: str | None = None) -> Tool:
        """Make this agent a tool of another. Each call starts with an empty context."""
        return SubAgent(self, name, description)

    @property
    def history(self) -> list[Message]:
        """Each turn's input and answer. Edit it, and the next `run` starts from what you left."""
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
        if self._memory and (scope := adapter.scope_of(self)):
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
        """Run a tool through the gates, and return the text of its message to the model."""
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

    def _system_text(self) -> str:
        return DEFAULT_SYSTEM_PROMPT if self.system_prompt is None else self.system_prompt

    def _turns(self) -> list[Message]:
        return list(map(Message.of, self.history))

    def _turn_limit(self) -> int:
        return self.config.max_tool_iterations

    def _policy(self, nested: bool = False) -> Policy:
        config = self.config
        mode = config.mode or ("auto" if nested else "ask")  # a sub-agent is bound by its parent's
        return Policy.read(mode, config.allow, config.ask, config.deny)

    def _spec(
        self, options: Mapping[str, Any], nested: bool = False, use_solve: bool = False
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
        sources: list[Source] = [MemorySource(self._memory)] if self._memory else []
        if not blocking and (options.get("skill") or self.skills.sources):
            render, by_keyword = self._resolve_skill_context, not self._routes_keywords
            sources.insert(0, SkillSource(self.skills, self.name, render, by_keyword))
        return AgentSpec(
            name=self.name,
            code=adapter.BlockingRun(self, options) if blocking else self.solve,
            model=llm._for_agent(),
            instructions=self._system_text(),
            tools=lambda: self.tool_registry or (),
            sources=sources,
            policy=self._policy(nested),
            output=output if isinstance(output, OutputType | None) else OutputType(output),
            run_options=options,
            model_options=llm._with_defaults({**passed_on, "skill": None, "skill_args": None}),
            owner=self,
            max_turns=self._turn_limit(),
            max_tokens=config.max_total_tokens,
            max_tool_calls=config.max_tool_calls,
            max_seconds=config.max_seconds,
            max_cost=config.max_cost,
            prices=config.prices,
            window=config.context_window,
            max_menu_tokens=config.max_menu_tokens,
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
        spec = self._spec(options, nested=True, use_solve=own_run is not None)
        outcome = await run_sub_agent(parent, spec, task, self._turns())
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


# For the command, the server and workers.


def store_of(agent: AgentBase) -> Store:
    return agent._session_store


def add_observer(agent: AgentBase, observer: Observer) -> None:
    """Call `observer` with the events of each session that is opened from now on."""
    agent._observers.append(observer)


def recall_from(agent: AgentBase, memory: Memory | None) -> None:
    """Give an agent's runs context from this memory, without adding the memory's tools."""
    agent._memory = memory
