"""A script that runs a Python server with the 1.x SDK's `mcp.server.fastmcp` mapped onto 2.x."""

import functools
import importlib
import inspect
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD, _NEW = "mcp.server.fastmcp", "mcp.server.mcpserver"


class OldImports:
    """An import hook, so that a server that never asks for the old name is left untouched."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _OLD or name.startswith(_OLD + "."):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(module.__name__.replace(_OLD, _NEW))
        public = {k: v for k, v in vars(new).items() if k[0] != "_" and not inspect.ismodule(v)}
        vars(module).update(public, FastMCP=_fast_mcp())


@functools.cache
def _fast_mcp() -> type:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.server.runner import serve_loop
    from mcp.server.stdio import stdio_server

    class FastMCP(MCPServer[Any]):
        def __init__(self, name: Any = None, instructions: Any = None, **options: Any) -> None:
            known = inspect.signature(MCPServer.__init__).parameters  # the rest configured HTTP
            kept = {key: value for key, value in options.items() if key in known}
            super().__init__(name, instructions=instructions, **kept)

        def add_tool(self, fn: Any, *args: Any, **options: Any) -> Any:
            # As in 1.x, a plain function runs on the main thread, and its error is shown.
            @functools.wraps(fn)
            async def call(**arguments: Any) -> Any:
                try:
                    value = fn(**arguments)
                    return await value if inspect.isawaitable(value) else value
                except Exception as error:
                    raise ToolError(str(error)) from error

            return super().add_tool(call, *args, **options)

        async def run_stdio_async(self) -> None:
            # As in 1.x, only the older protocol is served, which `ctx.elicit` needs.
            server = self._lowlevel_server
            options = server.create_initialization_options()
            async with stdio_server() as streams, server.lifespan(server) as state:
                await serve_loop(server, *streams, lifespan_state=state, init_options=options)

    return FastMCP


if __name__ == "__main__":
    sys.meta_path.insert(0, OldImports())
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif not os.path.isfile(sys.argv[0]):
        sys.exit(f"There is no file {os.path.abspath(sys.argv[0])}. Correct `args` or `cwd`.")
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
