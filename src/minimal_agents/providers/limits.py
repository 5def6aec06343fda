"""What a refusal tells about the context window and the output cap, which are two limits."""

import re

_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt) length (?:is|of)|context length of only|model token limit:"
    r"|input length should be \[1,|only supports up to|context limit: \d+ \+ \d+ >|tokens >"
    r"|available context size|tokens allowed|allowed input length of|maximum model length of"
    r"|model.s context length|configured limit of|n_ctx:) \(?(\d{3,9})\b"
)
_INPUT = re.compile(
    r"(\d+) (?:tokens )?(?:in the messages|in your prompt|of text input|from the input)"
    r"|context limit: (\d+) \+|(?<!least )\b(\d+) input tokens"
)
_ABOUT_CAP = re.compile(r"max_?(completion_|output_?|new_)?tokens")
_CAP = re.compile(
    r"(?:\[1, ?|at most |or equal to `?|<= ?|\d > |maximum value (?:is|of) |\(inclusive\) to )(\d+)"
)
_SMALLEST_CAP = 256  # with less room than this, shortening the conversation is the remedy


def _plain(said: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}\b)(?<!\[1,)", "", said.lower())


def window_named(said: str) -> int | None:
    found = _WINDOW.search(_plain(said))
    return int(found[1]) if found else None


def output_cap_named(said: str) -> int | None:
    """The most that this model ever writes, if the server refused a higher cap."""
    found = _ABOUT_CAP.search(said.lower()) and _CAP.search(_plain(said))
    return int(found[1]) - ("(exclusive)" in said) if found else None


def room_left(said: str, cap: int) -> int | None:
    """An output cap that may fit beside the input, if reserving `cap` caused this overflow."""
    window, found = window_named(said), _INPUT.search(_plain(said))
    if window and found:
        room = window - int(found[found.lastindex or 0])
    elif window and re.search(r"at least \d+ input", said):  # vLLM stops counting at the limit
        room = min(cap, window) // 2
    else:
        return None
    return room if room >= _SMALLEST_CAP else None
