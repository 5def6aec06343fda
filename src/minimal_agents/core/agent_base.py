"""What every agent has: a model, tools, limits, a history and sessions."""

import uuid
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, Protocol, Self

from ..contracts.errors import ConfigError
from ..contracts.messages import Message
from ..contracts.result import RunCancelled, RunFailed, RunWaiting
from ..contracts.store import check_session_id
from ..memory import Memory
from ..memory.tools import tools_for
from ..runtime.own_loop import relay_call, wait_for
from ..runtime.run import Run, ToolLike
from ..runtime.scope import Kit, Limits, Scope, enclosing_scope
from ..skills.toolset import Offer, Skills, as_loader, instructions
from ..stores.opening import StoreSpec, open_store
from ..threads import block_on
from ..tools.base import Tool
from ..tools.registry import ToolRegistry
from . import working
from .config import AgentConfig
from .llm import HelloAgentsLLM, as_llm
from .session import Observer, Session
from .sub_agent import SubAgent

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant. Answer in the user's language."

_ERRORS = {"failed": RunFailed, "waiting": RunWaiting, "cancelled": RunCancelled}


class SkillRenderer(Protocol):
    def render(self, name: str, args: str = "", /) -> str | None: ...


class AgentBase:
    """Subclass this with an async `solve`, or with a blocking `run`."""

    _history: list[Message]
    _routes_keywords = False  # whether `solve` acts on the keywords of skills itself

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
        self._remembers = (
            Memory(self._session_store, project=name) if memory is True else memory or None
        )
        for tool in tools_for(self._remembers) if self._remembers else ():
            if tool.name not in self.tool_registry:
                self.tool_registry.register_tool(tool)
        self._open_sessions: weakref.WeakValueDictionary[str, Session] = (
            weakref.WeakValueDictionary()
        )
        self._observers: list[Observer] = []  # of every session
        self._own_session: Session | None = None
        self._blocked_in: list[Scope] = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        working.put_on_the_runtime(cls, AgentBase.run)

    async def solve(self, run: Run, task: str) -> Any:
        """The agent's way of working: take steps through `run`, and return the answer."""
        raise ConfigError(f"{type(self).__name__} must define `async def solve` or `def run`.")

    def run(
        self,
        input_text: str,
        *,
        skill: str | None = None,
        skill_args: str = "",
        **model_options: Any,
    ) -> Any:
        """Work on a task, continuing `history`. Returns text, or a value of the `output_type`."""
        chosen = {"skill": skill, "skill_args": skill_args} if skill else {}
        return self._submit(input_text, chosen | model_options)

    def session(self, id: str | None = None) -> Session:
        """The conversation with this id in the agent's store, or a new one."""
        id = uuid.uuid4().hex[:12] if id is None else id
        check_session_id(id)
        return self._open_sessions.get(id) or self._open_sessions.setdefault(
            id, Session(self, id, self._session_store)
        )

    def as_tool(self, description: str | None = None, *, name: str | None = None) -> Tool:
        """This agent as another's tool. Each call starts with an empty context."""
        return SubAgent(self, name, description)

    @property
    def history(self) -> list[Message]:
        """Each turn's input and answer. Edit it, and the next `run` starts from what you left."""
        return working.history_of(self)

    @history.setter
    def history(self, messages: list[Message]) -> None:
        self.history[:] = messages

    # For subclasses in the blocking style.

    def _build_messages(
        self, user_input: str, extra_system_prompt: str | None = None
    ) -> list[dict[str, Any]]:
        rules = ""
        if self._remembers and (scope := working.scope_of(self)):
            rules, user_input = scope.kit.rules, scope.kit.request(user_input)
        system = "\n\n".join(filter(None, (self._system_text(), rules, extra_system_prompt)))
        opening = [Message("system", system)] if system else []
        return [m.to_dict() for m in (*opening, *self._turns(), Message("user", user_input))]

    def _resolve_skill_context(self, skill: str | None, skill_args: str | None = "") -> str | None:
        if not skill:
            return None
        if self.skill_resolver is None or self.skills.get_skill(skill):
            return instructions(self.skills, skill, skill_args or "")
        return self.skill_resolver.render(skill, skill_args or "")

    def _execute_tool_call(self, tool_name: str, arguments: dict[str, Any]) -> str:
        scope = working.scope_of(self)
        if scope is None:
            tool = self.tool_registry.get_tool(tool_name)
            if tool and self.config._policy("ask").judge(tool, arguments).action != "allow":
                raise ConfigError(f"{tool_name} needs permission, so call it from within `run`.")
            return self.tool_registry.execute_tool(tool_name, arguments).to_message()
        return wait_for(scope, relay_call(scope, tool_name, arguments))

    def _save_turn(self, user_input: str, assistant_output: str) -> None:
        self.history.append(Message("user", user_input))
        self.history.append(Message("assistant", assistant_output))

    # How the runtime sees this agent.

    def _system_text(self) -> str:
        return DEFAULT_SYSTEM_PROMPT if self.system_prompt is None else self.system_prompt

    def _turns(self) -> list[Message]:
        return [m if isinstance(m, Message) else Message.from_dict(m) for m in self.history]

    def _turn_limit(self) -> int:
        return self.config.max_tool_iterations

    def _kit(self, job: working.Assignment, nested: bool) -> Kit:
        config, llm = self.config, as_llm(self.llm)
        limits = Limits(
            self._turn_limit(),
            config.max_total_tokens,
            config.max_tool_calls,
            config.max_seconds,
            config.max_menu_tokens,
            config.max_cost,
            config.context_window,
        )
        offer = Offer(self.skills, self.name, self.tool_registry, job.options.get("skill"))
        # A blocking agent writes its own requests from its registry, so nothing there is hidden.
        plain = job.blocking or not self.skills.list_skills()
        return Kit(
            llm._for_agent(),
            "\n\n".join(filter(None, (self._system_text(), "" if plain else offer.menu))),
            lambda notes: self.tool_registry or () if plain else offer.tools(notes),
            config._policy(default="auto" if nested else "ask"),
            limits,
            llm._with_defaults(job.model_options),
            job.output,
            job.guidance,
            config.prices,
            job.rules,
            job.recalled,
        )

    def _submit(self, task: str, options: dict[str, Any]) -> Any:
        if scope := enclosing_scope():
            return wait_for(scope, working.nested_turn(self, scope, task, options))
        working.warn_if_stray(self.llm)
        session = self._own_session = self._own_session or self.session()
        result, outcome = block_on(session._continue_history(task, options))
        if result.status == "limit":
            warnings.warn(f"{self.name} stopped at a limit; its answer is partial.", stacklevel=3)
        elif result.status != "done":
            raise _ERRORS[result.status](result) from outcome.error
        return outcome.value
