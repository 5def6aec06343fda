"""Tools as a server will take them. Arguments are still validated against the originals."""

import re
import zlib
from typing import Any

_LEGAL_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")
_UNIONS = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "not", *_UNIONS)
_DROPPED = ("$ref", "$defs", "definitions", "$schema", "$id", "discriminator")
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_LARGEST_BOUND = 200  # a grammar spells out each repetition
_MAX_REFS, _MAX_DEPTH = 200, 32


def legal_name(name: str) -> str:
    """The same for a name each time, so that past calls agree with today's menu."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_-]+", "_", name).strip("_")
    stem = stem if stem[:1].isalpha() else f"tool_{stem}".rstrip("_")
    return f"{stem[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def simplified(schema: dict[str, Any], level: str) -> dict[str, Any]:
    """At any level the root is one object with properties. "simple" also inlines references and
    spells types one way, and "grammar" also drops patterns and large bounds."""
    if level != "whole" or any(key in schema for key in ("$ref", *_UNIONS)):
        schema = _plain(schema, level == "grammar")
    root = {key: value for key, value in schema.items() if key not in _UNIONS}
    root |= {"type": "object", "properties": dict(root.get("properties") or {})}
    for union in _UNIONS:
        branches = [simplified(branch, "whole") for branch in schema.get(union, ())]
        for name, value in (item for branch in branches for item in branch["properties"].items()):
            if (known := root["properties"].setdefault(name, value)) != value and union != "allOf":
                root["properties"][name] = {"anyOf": [*known.get("anyOf", [known]), value]}
        needs = [set(branch.get("required", ())) for branch in branches]
        if needs and (needed := (set.union if union == "allOf" else set.intersection)(*needs)):
            root["required"] = sorted(needed.union(root.get("required", ())))
    return root


def _plain(root: dict[str, Any], grammar: bool) -> dict[str, Any]:
    refs_left = _MAX_REFS

    def walk(node: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal refs_left
        if isinstance(node, list):
            return [walk(item, within, depth) for item in node]
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return {}
        if isinstance(ref := node.get("$ref"), str) and ref not in within and refs_left:
            refs_left -= 1
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return walk(_target(root, ref) | beside, (*within, ref), depth + 1)
        plain = {key: value for key, value in node.items() if key not in _DROPPED}
        for key, value in list(plain.items()):
            if key in _NAMED and isinstance(value, dict):
                plain[key] = {name: walk(part, within, depth + 1) for name, part in value.items()}
            elif key in _NESTED and not (key == "additionalProperties" and isinstance(value, bool)):
                plain[key] = walk(value, within, depth + 1)
            elif grammar and (key == "pattern" or (key in _BOUNDS and value > _LARGEST_BOUND)):
                del plain[key]
        if isinstance(kinds := plain.get("type"), list):
            kinds = [kind for kind in kinds if kind != "null"] or ["null"]
            plain["type"] = kinds[0]
            if kinds[1:]:
                plain.setdefault("anyOf", [{"type": kind} for kind in kinds])
        if "anyOf" in plain and (kind := plain.pop("type", None)):
            plain["anyOf"] = [{"type": kind, **branch} for branch in plain["anyOf"]]
        if plain.get("type") == "object" and "properties" not in plain:
            plain = {"properties": {}, "additionalProperties": True, **plain}
        return plain

    return dict(walk(root, ("#",), 0))


def _target(root: Any, ref: str) -> dict[str, Any]:
    for part in ref.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(at): item for at, item in enumerate(root)}
        root = root.get(key) if isinstance(root, dict) else None
    return root if isinstance(root, dict) and ref.startswith("#/") else {}
