"""The JSON Schema of one action: a call of one tool, or the answer."""

from collections.abc import Sequence
from typing import Any

from ...contracts.tools import ToolSpec

# Only structure is kept. Servers fail to turn many patterns and bounds into a grammar, and the
# arguments are validated against the whole schema anyway before a tool runs.
_LITERAL = ("type", "enum", "const", "required")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def action_schema(tools: Sequence[ToolSpec], answer: dict[str, Any] | None) -> dict[str, Any]:
    """With no `answer`, only a call is allowed."""
    definitions: dict[str, Any] = {}

    def embed(schema: dict[str, Any], prefix: str) -> Any:
        """References start at the root, so definitions move there, under a prefix of their own."""
        for name, part in (schema.get("$defs") or schema.get("definitions") or {}).items():
            definitions[prefix + name] = _structure(part, prefix, schema)
        return _structure(schema, prefix, schema)

    actions = [
        _object(tool={"const": tool.name}, arguments=embed(tool.parameters, f"tool{number}-"))
        for number, tool in enumerate(tools)
    ]
    if answer is not None:
        actions.append(_object(answer=embed(answer, "answer-")))
    return {"anyOf": actions} | ({"$defs": definitions} if definitions else {})


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _structure(schema: Any, prefix: str, root: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_structure(part, prefix, root) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        known = name in (root.get("$defs") or root.get("definitions") or {})
        return {"$ref": f"#/$defs/{prefix}{name}"} if known else {}
    kept = {key: schema[key] for key in _LITERAL if key in schema}
    kept |= {key: _structure(schema[key], prefix, root) for key in _NESTED if key in schema}
    if "properties" in schema:
        fields = schema["properties"].items()
        kept["properties"] = {name: _structure(part, prefix, root) for name, part in fields}
    return kept
