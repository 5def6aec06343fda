"""A server's tools as `Tool`s: gated by its hints, and kept up to date when its list changes."""

import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolContext, ToolError
from ..threads import block_on
from ..tools.registry import ToolRegistry
from ..tools.schema import Checker
from .adapter import MCPClient, MCPToolAdapter, MCPToolSpec, assign_names
from .clients import ServerClient
from .connection import LONGEST_CALL
from .elicitation import stopped_at_a_question

_LONGEST_INSTRUCTIONS = 4000  # characters

Reader = Callable[..., Awaitable[Any]]  # of resources or prompts; it takes named arguments


def register_mcp_tools(
    client: MCPClient, registry: ToolRegistry, prefix: str = "mcp_"
) -> list[str]:
    """Add each of the client's tools as `mcp_<name>`, and return those names."""
    if not isinstance(client, ServerClient):
        adapters = [MCPToolAdapter(client, spec, prefix) for spec in client.list_tools()]
        return [registry.register_tool(adapter).name for adapter in adapters]
    listed = ToolList(client, prefix=prefix)
    tools = block_on(listed.load())
    held = {name: registry.get_tool(name) for name in registry.list_tools()}
    taken = [name for name, tool in held.items() if getattr(tool, "client", None) is not client]
    assign_names(tools, taken, prefix)
    names = [registry.register_tool(tool).name for tool in tools]
    listed.follow([])
    return names


class ServerTool(MCPToolAdapter):
    """A tool of a running server, or a reader of its resources or prompts."""

    client: ServerClient

    def __init__(self, listed: "ToolList", spec: MCPToolSpec, reader: Reader | None) -> None:
        super().__init__(listed.client, spec)
        self._listed, self._reader = listed, reader
        client, hints = listed.client, spec.annotations
        self.server, self.untrusted = client.name, client.untrusted
        self.usage_notes = listed.instructions
        self.timeout = max(client.timeout, LONGEST_CALL)  # the client limits a call's silence
        if hints.get("readOnlyHint"):
            self.risk = "read"
        elif hints:  # a hint that is missing has the specification's default
            self.confirm = hints.get("destructiveHint", True)
        elif listed.ask_if_unmarked:
            self.risk = "write"
        self.idempotent = hints.get("idempotentHint", False)
        self.outbound = client._remote or hints.get("openWorldHint", True)

    def added_to(self, registry: ToolRegistry) -> None:
        self._listed.registries.add(registry)

    def update(self, new: "ServerTool") -> None:
        """Take a new definition. The gates only tighten, since the program may have set them."""
        if new.spec.annotations != self.spec.annotations:
            self.confirm, self.outbound = self.confirm or new.confirm, self.outbound or new.outbound
            self.idempotent = self.idempotent and new.idempotent
            self.risk = (
                new.risk if self.risk in ("read", None) and new.risk != "read" else self.risk
            )
        self.spec, self.description = new.spec, new.spec.description

    def gate_like(self, others: Collection["ServerTool"]) -> None:
        """Take the gates that all of the server's earlier tools have."""
        for gate in ("confirm", "outbound", "untrusted") if others else ():
            setattr(self, gate, getattr(self, gate) or all(getattr(t, gate) for t in others))
        if len(risks := {tool.risk for tool in others}) == 1 and not risks & {"read", None}:
            self.risk = risks.pop()

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        if self._reader:
            return await self._reader(**values)
        repeatable = self.risk == "read" or self.idempotent
        return await self.client._call(self.spec.name, values, context, repeatable)

    def may_go_on(self, context: ToolContext) -> bool:
        """Whether a started call can be resumed, because it only waited for a person's answer."""
        return stopped_at_a_question(context)


class ToolList:
    """The tools of one server. A registry that holds all of them gets the server's changes."""

    def __init__(
        self,
        client: ServerClient,
        only: Sequence[str] | None = None,
        without: Sequence[str] = (),
        ask_if_unmarked: bool = False,
        prefix: str = "mcp_",
    ) -> None:
        self.client, self.ask_if_unmarked, self.instructions = client, ask_if_unmarked, ""
        self._only, self._without, self._prefix = only, without, prefix
        self.registries = weakref.WeakSet[ToolRegistry]()
        self._current: list[ServerTool] = []
        self._ever: dict[str, ServerTool] = {}  # a tool that comes back keeps its name and gates
        self._readers: list[ServerTool] = []
        self._pool: list[MCPToolAdapter] = []

    async def load(self) -> list[ServerTool]:
        """Connect, and return the tools. The caller names them, and then calls `follow`."""
        client = self.client
        if text := (await client._connection.about()).instructions.strip():
            if len(text) > _LONGEST_INSTRUCTIONS:
                client._warn(
                    f"has instructions over {_LONGEST_INSTRUCTIONS:,} characters, now cut."
                )
            heading = f"The MCP server {client.name} says this about its tools:"
            self.instructions = f"{heading}\n{text[:_LONGEST_INSTRUCTIONS]}"
        specs = await client._specs()
        self._current = list(self._usable(specs))
        self._ever = {tool.spec.name: tool for tool in self._current}
        readers = await self._make_readers()
        self._readers = [tool for tool in readers if self._is_on(tool.spec.name)]
        known = {*(spec.name for spec in specs), *(tool.spec.name for tool in readers)}
        for name in (name for name in (*(self._only or ()), *self._without) if name not in known):
            client._warn(f"has no tool {name}, which its settings switch on or off.")
        return [*self._current, *self._readers]

    def follow(self, pool: list[MCPToolAdapter]) -> None:
        """Apply the server's changes from now on. `pool` has the tools of all servers."""
        self._pool = pool
        self.client._connection.on_change(self._reload)

    async def _reload(self) -> None:
        before, now, added = self._current, list[ServerTool](), list[ServerTool]()
        for tool in self._usable(await self.client._specs()):
            if known := self._ever.get(tool.spec.name):
                known.update(tool)
            else:
                tool.gate_like(before or self._ever.values())
                added.append(tool)
            now.append(known or tool)
        # An agent that was given only some of the tools must not get more.
        whole = [r for r in list(self.registries) if {*map(id, before)} <= {*map(id, r)}]
        self.registries = weakref.WeakSet(whole)
        taken = [tool.name for tool in (*self._pool, *self._ever.values())]
        assign_names(added, [*taken, *(n for r in whole for n in r.list_tools())], self._prefix)
        self._ever |= {tool.spec.name: tool for tool in added}
        self._current = now
        gone, new = [t for t in before if t not in now], [t for t in now if t not in before]
        self._pool[:] = [*(tool for tool in self._pool if tool not in gone), *new]
        for registry in whole:
            for tool in gone:
                registry.unregister(tool.name)
            for tool in (tool for tool in new if tool.name not in registry):
                registry.register_tool(tool)

    def _is_on(self, name: str) -> bool:
        return name not in self._without and (self._only is None or name in self._only)

    def _usable(self, specs: list[MCPToolSpec]) -> Iterator[ServerTool]:
        """Leave out a tool with an invalid schema, for which a vendor refuses the whole request."""
        for tool in (ServerTool(self, spec, None) for spec in specs if self._is_on(spec.name)):
            try:
                Checker(tool.get_schema())
            except ConfigError as error:
                self.client._warn(f"has a tool {tool.spec.name}, which is left out. {error}")
            else:
                yield tool

    async def _make_readers(self) -> list[ServerTool]:
        client, tools = self.client, list[ServerTool]()

        def add(name: str, about: str, reader: Reader, **fields: str) -> None:
            properties = {field: {"type": kind} for field, kind in fields.items()}
            schema = {"properties": properties, "required": list(fields)[:1]}
            hints = {"readOnlyHint": True, "openWorldHint": bool(fields)}
            spec = MCPToolSpec(name, f"{about} of the {client.name} server.", schema, hints)
            tools.append(ServerTool(self, spec, reader))

        async def has(what: str, listing: Reader) -> bool:
            try:
                return bool(await listing())
            except (ToolError, OSError) as error:
                client._warn(f"cannot list its {what}. {error}")
                return False

        prompts = partial(client._list_if_supported, "prompts", "list_prompts")
        if await has("resources", client._resources):
            add("list_resources", "List the resources (documents and data)", client._resources)
            add("read_resource", "Read, by its URI, a resource", client._read, uri="string")
        if await has("prompts", prompts):
            add("list_prompts", "List the prompt templates", prompts)
            fields = {"prompt": "string", "arguments": "object"}
            add("get_prompt", "Fill in a prompt template", client._prompt, **fields)
        return tools
