"""Classifies failed attempts, decides on retries, and writes the user's error message."""

import random
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from ...contracts.errors import ModelError, ModelFault
from ...contracts.text import redact
from ..wire_json import decode
from .endpoint import Endpoint

_LONGEST_DETAIL = 300
_READ_AT_MOST = 4000
_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt) length (?:is|of)|context length of only|model token limit:"
    r"|input length should be \[1,|only supports up to|context limit: \d+ \+ \d+ >|tokens >"
    r"|available context size|tokens allowed|allowed input length of|maximum model length of"
    r"|model.s context length|configured limit of|n_ctx:|\(tpm\): limit) \(?(\d{3,9})\b"
)
_INPUT = re.compile(
    r"(\d+) (?:tokens )?(?:in the messages|in your prompt|of text input|from the input)"
    r"|context limit: (\d+) \+|(?<!least )\b(\d+) input tokens"
)
_ABOUT_CAP = re.compile(r"max_?(completion_|output_?|new_)?tokens")
_CAP = re.compile(
    r"(?:\[1, ?|at most |or equal to `?|<= ?|\d > |maximum value (?:is|of) |\(inclusive\) to )(\d+)"
)
_AFFORDABLE = re.compile(r"can only afford (\d+)")
_MODEL_MISTAKE = re.compile(r"code=(tool_use|output_parse|json_validate)_failed")
_NO_TOOLS = re.compile(
    r"requires --(enable-auto-tool-choice|tool-call-parser)|that support tool use"
    r"|does not support (tools|function call)|tools param requires --jinja"
)
_SMALLEST_CAP = 256  # if fewer tokens are left, the conversation must be shortened


class Failure(Exception):
    """One failed attempt. `detail` is the server's own message where there is one."""

    def __init__(
        self,
        fault: ModelFault,
        detail: str,
        *,
        status: int = 0,
        retries: int | None = None,
        wait: float | None = None,
    ) -> None:
        super().__init__(detail)
        self.fault, self.detail, self.status, self.wait = fault, detail, status, wait
        self.by_model = False  # the server rejected what the model wrote, not the request
        transient = fault in ("server", "cut", "rate_limit")
        # None means as many retries as the policy allows.
        self.retries = retries if transient or retries is not None else 0

    @property
    def refuses_tools(self) -> bool:
        """Whether the server takes no tools at all for this model."""
        return bool(_NO_TOOLS.search(self.detail.lower()))


# The first match wins, so the narrow wordings come before those that they resemble.
_FAULT_PATTERNS: list[tuple[ModelFault, str]] = [
    ("bad_request", f"{_MODEL_MISTAKE.pattern}|{_NO_TOOLS.pattern}"),
    ("overflow", r"request too large for .{0,200}\(tpm\)"),  # waiting cannot make it fit
    ("rate_limit", r"#token-limit|(?<!free )allocated quota exceeded"),
    ("quota", r"limit: 0\b|perday|per[ -]day"),
    ("rate_limit", r"perminute|rate_limit_reached|rate limit reached"),
    (
        "quota",
        r"insufficient[_ ](quota|balance|credits)|exceeded_current_quota|arrearage"
        r"|credit balance is too low|code=1113\b|余额不足|freetieronly|free allocated quota"
        r"|billing_hard_limit|usage[ _]limit|key limit exceeded",
    ),
    (
        "moderation",
        r"content exists risk|considered high risk|content_filter|content_policy"
        r"|data_?inspection_?failed|inappropriate content|was flagged|code=1301\b",
    ),
    (
        "overflow",
        r"context_length_exceeded|maximum context length|prompt (is )?too long|request_too_large"
        r"|exceed\w*[ _](the )?(available |model.s )?context|range of input length|code=1261\b"
        r"|exceeded model token limit|exceeds max length|input token count.{0,30}exceeds"
        r"|only supports up to \d|context length of only|context size has been exceeded"
        r"|greater than the context length|context[ _]window[ _]exceed|no user query found"
        r"|maximum allowed input length|longer than the (maximum model|(model.s )?context) length"
        r"|input is too long|maximum prompt length|reduce the length of the messages"
        r"|exceed max message tokens",
    ),
    ("auth", r"invalid[_ -](x-)?api[_ -]?key|incorrect api key|api key not valid|authentication_"),
    (
        "unknown_model",
        r"model_not_found|(unknown|invalid|no such|not a valid) model\b|模型不存在"
        r"|not found the model|deploymentnotfound|message=model: \S+ type=not_found_error"
        r"|not_found_error message=model:"
        r"|model_decommissioned|invalidendpointormodel|no endpoints found for"
        r"|\bmodels?\b[ :/]+(\S+ )?(is |was |does )?not (found|exist)",
    ),
]
_STATUSES: dict[int, ModelFault] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "unreachable",
    405: "unreachable",
    407: "unreachable",
    408: "server",
    409: "server",
    413: "overflow",
    429: "rate_limit",
}


def classify(
    status: int, body: Any, headers: Mapping[str, str] = {}, otherwise: ModelFault = "server"
) -> Failure:
    """Classify an error by status and body. With status 200, a code in the body is used."""
    fields = list(_fields(body))
    text = " ".join(f"{name}={value[:_READ_AT_MOST]}" for name, value in fields).lower()
    if status == 200:
        codes = (value for name, value in fields if name in ("code", "status", "status_code"))
        status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), 0)
    page = isinstance(body, str) and body.lstrip().startswith("<")
    matches = (fault for fault, words in _FAULT_PATTERNS if not page and re.search(words, text))
    fault = next(matches, _STATUSES.get(status))
    if fault is None:
        refused = 400 <= status < 500 or (not status and "invalid_request" in text)
        fault = "bad_request" if refused else otherwise
    messages = [v for name, v in fields if name in ("message", "msg", "detail", "error", "raw", "")]
    detail = "a web page" if page else ": ".join(dict.fromkeys(messages)) or text
    if isinstance(body, dict) and not isinstance(body.get("error"), dict):
        # A validation error names the refused field apart from its message.
        detail += "".join(f" [{value}]" for name, value in fields if name == "loc")
    if fault == "overflow":  # llama.cpp gives the limit a field of its own
        detail += "".join(f" (n_ctx: {value})" for name, value in fields if name == "n_ctx")
    retries = 0 if headers.get("x-should-retry") == "false" else None
    failure = Failure(fault, detail, status=status, retries=retries, wait=_wait(headers, text))
    failure.by_model = bool(_MODEL_MISTAKE.search(text))
    return failure


def _fields(value: Any, name: str = "", depth: int = 8) -> Iterator[tuple[str, str]]:
    """Yield every leaf of an error body. Gateways wrap the real error as JSON in a string."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = decode(value) or value
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items if depth else ():
            if key != "input":  # it repeats the user's text, which must not be classified
                yield from _fields(item, key, depth - 1)
    elif value is not None and value != "":
        yield name, str(value)


def _wait(headers: Mapping[str, str], text: str) -> float | None:
    after = headers.get("retry-after", "")
    for value, unit in ((headers.get("retry-after-ms", ""), 0.001), (after, 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
    if after:
        from email.utils import mktime_tz, parsedate_tz

        if date := parsedate_tz(after):
            return max(0.0, mktime_tz(date) - time.time())
    found = re.search(r"retrydelay=(\d+(?:\.\d+)?)s", text)
    return float(found[1]) if found else None


_ERROR_MESSAGES: dict[ModelFault, str] = {
    "auth": "{server} refused {key} ({detail}); {key_remedy}.",
    "unreachable": "No model server answers at {server} ({detail}); check that it is running and "
    "that the base URL is right, which usually ends in /v1.",
    "unknown_model": "{server} has no model {model!r} ({detail}); check the name against the "
    "server's list of models.",
    "overflow": "The conversation is too long for {model!r} ({detail}); shorten it or use a model "
    "with a larger context window.",
    "quota": "The account at {server} has no credit or quota left ({detail}); top it up or use "
    "another model.",
    "rate_limit": "{server} is limiting the rate of requests ({detail}); try again later.",
    "moderation": "The content filter at {server} refused the conversation ({detail}); the text "
    "stays in the session, so rewind that turn and reword it.",
    "bad_request": "{server} refused the request ({detail}); change the option or tool that it "
    "names.",
    "server": "{server} failed ({detail}); try again later, or read its log if you run it.",
    "cut": "The reply from {server} was not completed ({detail}); check the server and any proxy "
    "on the way, then try again.",
    "unusable": "{server} did not answer as a model server does ({detail}); check the base URL, "
    "which usually ends in /v1.",
}
_FORBIDDEN = (
    "{server} denied access ({detail}); check that it serves your region, and that the account "
    "may use {model!r}. For another key, {key_remedy}."
)


def explain(failure: Failure, endpoint: Endpoint, model: str) -> ModelError:
    """Return an error that states the cause and the remedy, without the API key."""
    forbidden = (failure.fault, failure.status) == ("auth", 403) and endpoint.key
    sentence = (_FORBIDDEN if forbidden else _ERROR_MESSAGES[failure.fault]).format(
        server=endpoint.shown,
        model=model,
        detail=summarise(failure, endpoint),
        key="the API key" if endpoint.key else "a request without an API key",
        key_remedy=endpoint.key_remedy,
    )
    window = window_named(failure.detail) if failure.fault == "overflow" else None
    return ModelError(redact(sentence), failure.fault, window)


def summarise(failure: Failure, endpoint: Endpoint) -> str:
    """Return the status and the server's message as one short line, without the API key."""
    detail = redact(failure.detail)
    if endpoint.key and failure.fault == "auth":  # `redact` skips very short keys
        detail = re.sub(rf"(?<!\w){re.escape(endpoint.key)}(?!\w)", "[redacted]", detail)
    detail = " ".join(detail.split()).rstrip(".")
    if len(detail) > _LONGEST_DETAIL:
        detail = detail[:_LONGEST_DETAIL] + "…"
    status = f"HTTP {failure.status}" if failure.status else ""
    return ": ".join(filter(None, (status, "".join(filter(str.isprintable, detail)))))


def _normalised(message: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}\b)(?<!\[1,)", "", message.lower())


def window_named(message: str) -> int | None:
    """Return the context window that an error message states, if any."""
    found = _WINDOW.search(_normalised(message))
    return int(found[1]) if found else None


def output_cap_named(message: str) -> int | None:
    """Return the model's largest output cap, if an error message states it."""
    found = _ABOUT_CAP.search(message.lower()) and _CAP.search(_normalised(message))
    return int(found[1]) - ("(exclusive)" in message) if found else None


def output_cap_affordable(message: str) -> int | None:
    """Return the output cap that the account's credit covers, if a refusal states a useful one."""
    found = _AFFORDABLE.search(_normalised(message))
    return int(found[1]) if found and int(found[1]) >= _SMALLEST_CAP else None


def output_cap_that_fits(message: str, cap: int) -> int | None:
    """Return an output cap that may fit beside the input, if `cap` caused this overflow."""
    window, found = window_named(message), _INPUT.search(_normalised(message))
    if window and found:
        available = window - int(found[found.lastindex or 0])
    elif window and re.search(r"at least \d+ input", message):  # vLLM stops counting at the limit
        available = min(cap, window) // 2
    else:
        return None
    return available if available >= _SMALLEST_CAP else None


class RetryPolicy(Struct, frozen=True, kw_only=True):
    """Timeouts and retry limits, in seconds. A laptop can take minutes to read a long prompt."""

    connect: float = 10
    first_token: float = 900
    silence: float = 300  # without a byte, once the reply has begun
    stall: float = 600  # with keep-alives but no content, once the reply has begun
    retries: int = 4
    backoff: float = 0.5  # the first pause, which doubles
    total_pause: float = 120

    def pause_after(self, failure: Failure, tried: int, paused: float) -> float | None:
        """Return the pause before the next retry, or None if no retry is allowed."""
        pause = failure.wait
        if pause is None:
            pause = self.backoff * 2**tried * random.uniform(0.75, 1)
            if failure.fault == "rate_limit":  # four such pauses outlast a per-minute limit
                pause *= 4 * 1.5**tried
        allowed = self.retries if failure.retries is None else min(failure.retries, self.retries)
        return pause if tried < allowed and paused + pause <= self.total_pause else None
