"""The log's vocabulary. These shapes are stored, so they only ever gain fields with defaults.

`step` is a path. "2" is a session's second run, "2.3" that run's third step, and "2.3.1" the
first step inside it. A check's step has a name in place of a number, as in "2.input:on_topic".
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import Struct

from .errors import ModelFault
from .messages import Image, LLMResponse, Message, Usage
from .tools import ToolResponse, ToolSpec

Status = Literal["done", "waiting", "limit", "failed", "cancelled", "refused"]
Action = Literal["allow", "ask", "deny"]
CheckVerdict = Literal["pass", "retry", "refuse"]
QuestionKind = Literal["approval", "unknown_outcome", "question"]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One entry of a session's log. Every event has these fields."""

    seq: int = 0  # its number in the log, from 1, with no gaps
    time: float = 0.0  # when it was added, in Unix time
    step: str = ""  # the key of its step, such as "2.3". For an event of a whole run, the run's key

    @property
    def type(self) -> str:
        """The event's name, such as "run_started". A type checker narrows the class by it."""
        return str(self.__struct_config__.tag)


class BackgroundCall(Struct, frozen=True, omit_defaults=True):
    """A background call, as it is logged in the session that makes it."""

    session: str  # the id of the conversation that it comes from
    seq: int  # the number of its `tool_started` event in that conversation
    tool: str  # the tool's name
    arguments: dict[str, Any]  # the call's arguments
    path: list[str] = []  # the sub-agents and handoffs that lead to the tool
    # The calls that had brought outside content into the conversation.
    untrusted: tuple[str, ...] = ()


class Notice(Struct, frozen=True, omit_defaults=True):
    """Marks a message as coming from background work, and not from the user."""

    unknown_effects: list[str] = []  # the `effect` of each call that may or may not have happened
    untrusted: tuple[str, ...] = ()  # the calls that had brought outside content into the work
    has_artifact: bool = False  # whether the result was cut, and its whole text is an artifact


class RunStarted(Event, frozen=True, tag="run_started"):
    """A run begins. It is written when a message is accepted, before any step."""

    type: ClassVar[Literal["run_started"]]
    agent: str  # the agent's name
    input: str  # the message
    options: dict[str, Any] = {}  # the keyword arguments of `run` or `send`
    guidance: str = ""  # the text of the skill that the run was given
    # The JSON Schema of the output type, if there is one.
    output_schema: dict[str, Any] | None = None
    history: list[Message] | None = None  # if set, these messages replace the conversation so far
    # What the `minimal-agents` command needs to build this agent again.
    settings: dict[str, Any] = {}
    images: tuple[Image, ...] = ()  # the pictures that came with the message
    key: str = ""  # the sender's idempotency key
    rules: str = ""  # the user's rules from memory, which join the system prompt
    recalled: str = ""  # other records from memory, which are sent with the message
    # Whether the previous run stays in the history without an answer.
    keeps_unfinished: bool = False
    metadata: dict[str, Any] = {}  # the session's metadata, which only its first run logs
    checks_input: bool = False  # whether a message must pass `check_input` to join the conversation
    is_script: bool = False  # whether the input is a script, which runs with no model
    notice: Notice | None = None  # set if the message comes from background work
    call: BackgroundCall | None = None  # set if the run only makes this background call


class RunResumed(Event, frozen=True, tag="run_resumed"):
    """A run goes on after a wait, a failure, a cancel or a crash."""

    type: ClassVar[Literal["run_resumed"]]
    # What the `minimal-agents` command needs to build this agent again.
    settings: dict[str, Any] = {}
    key: str = ""  # the sender's idempotency key
    request_digest: str = ""  # a digest of what was sent with that key


class RunEnded(Event, frozen=True, tag="run_ended"):
    """A run has its answer, or has stopped. A run that is resumed ends again later."""

    type: ClassVar[Literal["run_ended"]]
    status: Status  # how the run ended; see `Result`
    text: str = ""  # the answer, or else why the run stopped or what it waits for
    # The messages that join the history, if not the input and `text`.
    turn: list[Message] | None = None
    keep: int | None = None  # how many earlier turns of the history stay, if not all
    partial: str = ""  # what the model had streamed when the run was cancelled
    # For a typed answer, the model's JSON as "source" and the value's "fields", where `text` alone
    # cannot rebuild the value.
    output: dict[str, Any] | None = None
    traceback: str = ""  # the traceback of the exception that failed the run


class ScopeOpened(Event, frozen=True, tag="scope_opened"):
    """A sub-agent, a handoff, a child scope or a check begins. Its steps are inside this one."""

    type: ClassVar[Literal["scope_opened"]]
    name: str  # the name of the agent, the child scope or the check
    inherits: bool = False  # whether its transcript begins with the agent's history
    # The history of the agent that works in it, if that agent has its own.
    history: list[Message] | None = None


class MenuDefined(Event, frozen=True, tag="menu_defined"):
    """A list of tools is offered to the model for the first time in this session."""

    type: ClassVar[Literal["menu_defined"]]
    # The definitions. Requests name the list by its number, counted from 1.
    tools: tuple[ToolSpec, ...]


class ModelAsked(Event, frozen=True, tag="model_asked"):
    """A request is about to be sent. The event holds only what is new since the last request."""

    type: ClassVar[Literal["model_asked"]]
    model: str  # the name of the model that is asked
    added: list[Message] = []  # the messages that this request adds to the transcript
    system: str | None = None  # the system prompt, or None if it is unchanged
    # If the request replaces the messages, how many of the earlier ones stay.
    keep: int | None = None
    menu: int = 0  # the number of the list of tools that is offered, or 0 for none
    options: dict[str, Any] = {}  # the model's options, such as `temperature`
    # The JSON Schema to which the server is asked to hold the reply.
    schema: dict[str, Any] | None = None


class ModelAnswered(Event, frozen=True, tag="model_answered"):
    """The model's whole reply has arrived."""

    type: ClassVar[Literal["model_answered"]]
    response: LLMResponse  # the reply, with its tool calls and its usage
    needs_check: bool = False  # whether its text must pass `check_output` before the user sees it


class ModelFailed(Event, frozen=True, tag="model_failed"):
    """A model call failed, after any retries."""

    type: ClassVar[Literal["model_failed"]]
    message: str  # what happened, and what to do about it
    fault: ModelFault  # the kind of cause


class ModelChanged(Event, frozen=True, tag="model_changed"):
    """The reply came from another version of the model than the session's last reply did."""

    type: ClassVar[Literal["model_changed"]]
    was: str  # the version that answered before
    now: str  # the version that has just answered


class Compacted(Event, frozen=True, tag="compacted"):
    """A transcript is compacted before a model call. The numbers are positions of its messages."""

    type: ClassVar[Literal["compacted"]]
    summarised: int  # the summary replaces the messages before this position
    shortened: int  # a reference replaces each long tool result before this position
    summary: str = ""  # the text of the summary
    kept: list[int] = []  # the messages that stay, although they are before `summarised`
    spared: list[int] = []  # the results that stay whole, although they are before `shortened`
    own: bool = False  # whether the transcript is that of requests which replace the messages


class Decided(Event, frozen=True, tag="decided"):
    """The loop has read a reply, and has chosen what to do next."""

    type: ClassVar[Literal["decided"]]
    decision: str  # one of "finish", "call tools", "repair" and "fail"


class ToolProposed(Event, frozen=True, tag="tool_proposed"):
    """The model, or code, wants to call a tool. Nothing has run yet."""

    type: ClassVar[Literal["tool_proposed"]]
    tool: str  # the tool's name
    arguments: dict[str, Any] = {}  # the arguments, which are not yet validated
    slot: int | None = None  # the call's position among those of the model's last reply, from 0
    by: Literal["model", "code"] = "model"  # whether the model or your code made the call


class ToolJudged(Event, frozen=True, tag="tool_judged"):
    """The policy has given its verdict on a call. A resume logs it again if it has changed."""

    type: ClassVar[Literal["tool_judged"]]
    action: Action  # the verdict
    rule: str  # the rule or the reason that gave the verdict


class ToolStarted(Event, frozen=True, tag="tool_started"):
    """A call is allowed to run. The event is stored before the tool runs."""

    type: ClassVar[Literal["tool_started"]]
    idempotency_key: str  # the tool's `context.idempotency_key`
    effect: str = ""  # for an unsafe call, a digest of the tool and its arguments
    reads_only: bool = False  # whether the call only reads
    background: str = ""  # for a background call, the id of the session that makes it
    approved_in: int = 0  # for a call in a script, the seq of the question that covered it

    @property
    def attempt(self) -> str:
        """An id of this start. A call that is run again has a new one, and the same key."""
        return f"{self.idempotency_key}/{self.seq}"


class ToolFinished(Event, frozen=True, tag="tool_finished"):
    """A call has its result. That may be an error, or the news that the call was denied."""

    type: ClassVar[Literal["tool_finished"]]
    response: ToolResponse  # the result, as the model gets it
    artifact: str = ""  # the name of the artifact with the whole result, if this one was cut
    unknown: bool = False  # whether the outcome is unknown, so that the effect may have happened
    polling: bool = False  # whether the tool is declared with `polling=True`
    # The `effect` of an earlier call whose outcome this result makes known.
    resolved_effect: str = ""
    reconciled: bool = False  # whether `reconcile` gave the result, so the call did not run again


class ListedCall(Struct, frozen=True, omit_defaults=True):
    """One of the calls of a script that a question covers."""

    tool: str  # the tool's name
    arguments: dict[str, Any] = {}  # the call's arguments
    preview: str = ""  # the diff or the command
    rule: str = ""  # why the call needs an approval, if it does


class HumanAsked(Event, frozen=True, tag="human_asked"):
    """The run needs a person, and waits. An answer names the question by its `seq`."""

    type: ClassVar[Literal["human_asked"]]
    # "approval" and "unknown_outcome" are about a tool call. Any other is a "question".
    kind: QuestionKind
    question: str  # the text to show
    tool: str = ""  # the name of the tool that the question is about, if any
    arguments: dict[str, Any] = {}  # the arguments of that call
    preview: str = ""  # what the call would do, such as a diff or a command
    until: float | None = None  # the Unix time at which the question times out
    calls: list[ListedCall] = []  # for a script, the calls that an approval allows, in their order


class HumanAnswered(Event, frozen=True, tag="human_answered"):
    """A person has answered a question. In an `if`, the event is true if they approved."""

    type: ClassVar[Literal["human_answered"]]
    approved: bool  # whether the person said yes
    text: str = ""  # the person's words: an answer, or the reason for a denial
    # After `resolve`, the result that the person says the call had.
    result: ToolResponse | None = None
    arguments: dict[str, Any] = {}  # the arguments that the person changed
    by: str = ""  # who answered, as given in `by=`

    def __bool__(self) -> bool:
        return self.approved


class Steered(Event, frozen=True, tag="steered"):
    """A message that came during the run joins the request of the model call at `step`."""

    type: ClassVar[Literal["steered"]]
    text: str  # the message
    key: str  # the sender's idempotency key, or a random one
    images: tuple[Image, ...] = ()  # the pictures that came with the message
    notice: Notice | None = None  # set if the message comes from background work


class Checked(Event, frozen=True, tag="checked"):
    """A `check_input` or `check_output` function has given its verdict."""

    type: ClassVar[Literal["checked"]]
    name: str  # the function's name
    verdict: CheckVerdict  # whether the value passed, must be tried again, or is refused
    message: str = ""  # the text of the `Retry` or `Refuse`


class WaitStarted(Event, frozen=True, tag="wait_started"):
    """The run begins to wait for a signal, for a time, or for whichever comes first."""

    type: ClassVar[Literal["wait_started"]]
    signal: str = ""  # the signal's name. It is empty for a sleep
    until: float | None = None  # the Unix time at which the wait ends, if it has one


class WaitEnded(Event, frozen=True, tag="wait_ended"):
    """A wait is over, because its signal or its time has come. A question also times out so."""

    type: ClassVar[Literal["wait_ended"]]
    key: str = ""  # names the signal and its idempotency key. It is empty if the time came first
    value: Any = None  # the signal's value


class Patched(Event, frozen=True, tag="patched"):
    """This run takes the new branch of the code that is guarded by `run.patched(name)`."""

    type: ClassVar[Literal["patched"]]
    name: str  # the name that was given to `run.patched`


class UsageAdded(Event, frozen=True, tag="usage_added"):
    """A tool ran another session, and a model call there counts towards this run too."""

    type: ClassVar[Literal["usage_added"]]
    usage: Usage  # the tokens and the cost of that call


class Recorded(Event, frozen=True, tag="recorded"):
    """A value that could differ next time is logged, usually by `run.record`."""

    type: ClassVar[Literal["recorded"]]
    name: str  # the name that was given to `run.record`
    value: Any = None  # the value, as JSON data


class Noted(Event, frozen=True, tag="noted"):
    """A tool has stored a note, or the runtime has set one of its own session variables."""

    type: ClassVar[Literal["noted"]]
    key: str  # the name. A note whose name is reserved for a variable gets the prefix "tool:"
    value: Any = None  # the new value, as JSON data


class LimitReached(Event, frozen=True, tag="limit_reached"):
    """A budget is spent. The event takes the place of the step that was not allowed."""

    type: ClassVar[Literal["limit_reached"]]
    reason: str  # which limit was reached
    owner: str  # the step key of the agent whose limit it is


class Forked(Event, frozen=True, tag="forked"):
    """Everything before this event was copied from another session."""

    type: ClassVar[Literal["forked"]]
    parent: str  # the id of that session
    partial: str = ""  # what the model had streamed in that session when it was forked


class Rewound(Event, frozen=True, tag="rewound"):
    """The session is rewound. The events after `to` stay in the log, and no longer count."""

    type: ClassVar[Literal["rewound"]]
    to: int  # the seq of the last event that still counts
    not_undone: list[str] = []  # the `effect` of each rewound call that could not be undone
    undone: list[str] = []  # the `effect` of each rewound call that was undone completely


AnyEvent = (
    RunStarted
    | RunResumed
    | RunEnded
    | ScopeOpened
    | MenuDefined
    | ModelAsked
    | ModelAnswered
    | ModelFailed
    | ModelChanged
    | Compacted
    | Decided
    | ToolProposed
    | ToolJudged
    | ToolStarted
    | ToolFinished
    | HumanAsked
    | HumanAnswered
    | Steered
    | Checked
    | WaitStarted
    | WaitEnded
    | Patched
    | UsageAdded
    | Recorded
    | Noted
    | LimitReached
    | Forked
    | Rewound
)


def without_rewound(events: Iterable[Event]) -> list[Event]:
    """Return a whole log without the events that were rewound."""
    kept: list[Event] = []
    for event in events:
        if isinstance(event, Rewound):
            kept = [earlier for earlier in kept if earlier.seq <= event.to]
        kept.append(event)
    return kept


def parent_of(step: str) -> str:
    return step.rpartition(".")[0]


def is_named(step: str) -> bool:
    """Whether a step belongs to a check or to a script's rehearsal, which take no number."""
    return ":" in step


def lineage(step: str) -> list[str]:
    """Return a step's key, then the key of each scope around it, out to its run."""
    steps = []
    while step:
        steps.append(step)
        step = step.rpartition(".")[0]
    return steps
