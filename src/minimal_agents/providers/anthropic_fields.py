"""Chat Completions options and answer schemas, as Anthropic Messages spells them."""

from contextlib import suppress
from typing import Any

from .tool_menu import legal_name

_OUTPUT_CAP = 16_384  # the format requires one
_ENFORCED = ("type", "enum", "const", "required", "description", "$ref")


def translated(options: dict[str, Any], schema: dict[str, Any] | None) -> dict[str, Any]:
    """An option that is not Chat's, or has no counterpart, is left for the server to judge."""
    fields = {k: v for k, v in options.items() if k not in ("cache_control", "stream_options")}
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
    caps = [fields.pop(name, None) for name in ("max_completion_tokens", "max_output_tokens")]
    fields.setdefault("max_tokens", caps[0] or caps[1] or _OUTPUT_CAP + budget)
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := fields.pop("user", None):
        fields["metadata"] = {"user_id": user}
    if choice := _tool_choice(fields.get("tool_choice"), fields.pop("parallel_tool_calls", True)):
        fields["tool_choice"] = choice
    output = {}
    if (effort := fields.pop("reasoning_effort", None)) == "none":
        fields.setdefault("thinking", {"type": "disabled"})
    elif effort:
        output["effort"] = "low" if effort == "minimal" else effort
    match fields.pop("response_format", None):
        case {"json_schema": {"schema": dict(given)}}:
            schema = given
    with suppress(ValueError):  # then the prompt alone states the schema
        if schema:
            output["format"] = {"type": "json_schema", "schema": _closed(schema)}
    if output:
        fields["output_config"] = output | fields.get("output_config", {})
    return fields


def _tool_choice(choice: Any, parallel: bool) -> Any:
    match choice:
        case "none":
            return {"type": "none"}
        case str():
            choice = {"type": "any" if choice == "required" else choice}
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            choice = {"type": "tool", "name": legal_name(name)}
    return (
        choice
        if parallel
        else {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}
    )


def _closed(schema: Any) -> dict[str, Any]:
    """The part of a schema that the server can enforce. It takes no object with free keys."""
    if not isinstance(schema, dict) or schema.get("additionalProperties"):
        raise ValueError
    closed = {key: schema[key] for key in _ENFORCED if key in schema}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            closed[key] = {name: _closed(child) for name, child in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            closed[key.replace("one", "any")] = [_closed(child) for child in value]
        elif key == "items":
            closed[key] = _closed(value)
    if "properties" in closed:
        closed["additionalProperties"] = False
    elif not closed.keys() - {"description"} or "object" in closed.get("type", ()):
        raise ValueError
    return closed
