"""Search over the paragraphs of the files in notes/."""

import re
from pathlib import Path

from minimal_agents import tool
from minimal_agents.search import TextIndex
from minimal_agents.tools.builtin.encoding import decode

NOTES = Path(__file__).parent.parent / "notes"


@tool(risk="read")
def search_knowledge(query: str) -> str:
    """Search the user's notes.

    Args:
        query: The words to look for.
    """
    passages = []
    for path in sorted(NOTES.rglob("*")):
        if path.suffix in (".md", ".txt") and (decoded := decode(path.read_bytes())):
            paragraphs = re.split(r"\n\s*\n", decoded[0].strip())
            passages += [f"{path.relative_to(NOTES)}: {text.strip()}" for text in paragraphs]
    found = TextIndex(passages).search(query, limit=3)
    return "\n\n".join(passages[number] for number in found) or "No note matches."


TOOLS = [search_knowledge]
