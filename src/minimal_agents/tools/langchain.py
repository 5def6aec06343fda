"""LangChain tools, recognised by their shape, so that LangChain is not a dependency."""

from typing import Any

from ..contracts.tools import ToolContext
from .base import Tool, call_code
from .direct import run_directly
from .schema import Schema


def is_langchain_tool(source: object) -> bool:
    shape = ("name", "description", "args", "invoke", "ainvoke")
    return not isinstance(source, type) and all(hasattr(source, name) for name in shape)


class LangChainTool(Tool):
    def __init__(self, source: Any) -> None:
        super().__init__(source.name, source.description)
        self._source = source
        # Unlike `args_schema`, this leaves out the arguments that the model must not fill.
        shape = getattr(source, "tool_call_schema", None) if source.args_schema else None
        if shape is None:
            shape = {"properties": source.args, "required": list(source.args)}
        elif not isinstance(shape, dict):
            shape = shape.model_json_schema() if hasattr(shape, "model_fields") else shape.schema()
        kept = {key: value for key, value in shape.items() if key not in ("title", "description")}
        self._schema: Schema = {"type": "object", "properties": {}, **kept}

    def get_schema(self) -> Schema:
        return self._schema

    def run(self, parameters: dict[str, Any]) -> Any:
        return run_directly(self, parameters)

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        if getattr(self._source, "func", None) and not getattr(self._source, "coroutine", None):
            # `ainvoke` would use the loop's executor, where a call that hangs holds up the exit.
            return await call_code(self, self._source.invoke, values)
        return await call_code(self, self._source.ainvoke, values)
