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
    """One entry of a session's log. `type` names its class, and `step` its step."""

    seq: int = 0  # from 1, with no gaps
    time: float = 0.0
    step: str = ""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class BackgroundCall(Struct, frozen=True, omit_defaults=True):
    """A call that runs in a session of its own, for the conversation in `session`."""

    session: str
    seq: int  # of its `tool_started` event in that session
    tool: str
    arguments: dict[str, Any]
    path: list[str] = []  # the sub-agents and handoffs that lead to the tool
    untrusted: tuple[str, ...] = ()  # the outside content that the conversation had read


class Notice(Struct, frozen=True, omit_defaults=True):
    """Marks a message as coming from background work, and not from the user."""

    unknown_effects: list[str] = []  # the `effect` of each call that may or may not have happened
    untrusted: tuple[str, ...] = ()  # the outside content that the work had read
    has_artifact: bool = False


class RunStarted(Event, frozen=True, tag="run_started"):
    """A run begins with this input."""

    type: ClassVar[Literal["run_started"]]
    agent: str
    input: str
    options: dict[str, Any] = {}  # the keyword arguments of `run` or `send`
    guidance: str = ""  # the text of the skill that it was given, fixed for the run
    output_schema: dict[str, Any] | None = None
    history: list[Message] | None = None  # replaces the conversation so far
    settings: dict[str, Any] = {}  # what the command needs to build this agent again
    images: tuple[Image, ...] = ()
    key: str = ""  # the sender's idempotency key
    rules: str = ""  # from memory, for the system prompt
    recalled: str = ""  # from memory, to go with the request
    keeps_unfinished: bool = False  # the previous run gave no answer, and stays in the history
    metadata: dict[str, Any] = {}  # the session's, which only its first run logs
    checks_input: bool = False  # a message joins the conversation only once it has passed
    is_script: bool = False  # the input is a script, which runs with no model
    notice: Notice | None = None
    call: BackgroundCall | None = None  # the run makes only this call


class RunResumed(Event, frozen=True, tag="run_resumed"):
    """A run goes on after a wait, a failure, a cancel or a crash."""

    type: ClassVar[Literal["run_resumed"]]
    settings: dict[str, Any] = {}
    key: str = ""  # the sender's idempotency key
    request: str = ""  # a digest of what was sent with that key


class RunEnded(Event, frozen=True, tag="run_ended"):
    """A run has its answer in `text`, or has stopped for the reason in `status`."""

    type: ClassVar[Literal["run_ended"]]
    status: Status
    text: str = ""
    turn: list[Message] | None = None  # what joins the history, if not the input and the text
    keep: int | None = None  # how many earlier turns of the history stay, if not all
    partial: str = ""  # what the model had streamed when the run was cancelled
    # What a typed answer needs besides `text`: the model's JSON as "source", and its "fields".
    output: dict[str, Any] | None = None
    traceback: str = ""  # of the exception that failed the run


class ScopeOpened(Event, frozen=True, tag="scope_opened"):
    """A sub-agent, a child scope or a check begins. Its steps are inside this one."""

    type: ClassVar[Literal["scope_opened"]]
    name: str
    inherits: bool = False  # its transcript opens with the agent's history
    history: list[Message] | None = None  # set where another agent takes over


class MenuDefined(Event, frozen=True, tag="menu_defined"):
    """A list of tools, logged once. Requests name it by its number, counted from 1."""

    type: ClassVar[Literal["menu_defined"]]
    tools: tuple[ToolSpec, ...]


class ModelAsked(Event, frozen=True, tag="model_asked"):
    """A request, as its difference from the transcript."""

    type: ClassVar[Literal["model_asked"]]
    model: str
    added: list[Message] = []
    system: str | None = None  # None: unchanged
    keep: int | None = None  # set when the request replaces the messages: how many of them stay
    menu: int = 0
    options: dict[str, Any] = {}
    schema: dict[str, Any] | None = None


class ModelAnswered(Event, frozen=True, tag="model_answered"):
    """The model's whole reply."""

    type: ClassVar[Literal["model_answered"]]
    response: LLMResponse
    held: bool = False  # its text is not for the user until it has passed `check_output`


class ModelFailed(Event, frozen=True, tag="model_failed"):
    """A model call failed, after any retries."""

    type: ClassVar[Literal["model_failed"]]
    message: str
    fault: ModelFault


class ModelChanged(Event, frozen=True, tag="model_changed"):
    """Another version of the model has answered than last time."""

    type: ClassVar[Literal["model_changed"]]
    was: str
    now: str


class Compacted(Event, frozen=True, tag="compacted"):
    """From now on the model sees less of a transcript. The numbers are positions in it."""

    type: ClassVar[Literal["compacted"]]
    summarised: int  # messages before this one give way to the summary
    shortened: int  # long results before this one give way to a reference
    summary: str = ""
    kept: list[int] = []  # those that stay although summarised
    spared: list[int] = []  # those that are not shortened
    own: bool = False  # it applies to the transcript of requests that replace the messages


class Decided(Event, frozen=True, tag="decided"):
    """What the loop made of a reply: finish, call tools, repair or fail."""

    type: ClassVar[Literal["decided"]]
    decision: str


class ToolProposed(Event, frozen=True, tag="tool_proposed"):
    """The model, or code, wants to call a tool. Nothing has run yet."""

    type: ClassVar[Literal["tool_proposed"]]
    tool: str
    arguments: dict[str, Any] = {}
    slot: int | None = None  # its place among the calls of the model's last reply
    by: Literal["model", "code"] = "model"


class ToolJudged(Event, frozen=True, tag="tool_judged"):
    """The permission policy's verdict on a call, and the rule that gave it."""

    type: ClassVar[Literal["tool_judged"]]
    action: Action
    rule: str


class ToolStarted(Event, frozen=True, tag="tool_started"):
    """A call has passed the gates. This is stored before the tool runs."""

    type: ClassVar[Literal["tool_started"]]
    idempotency_key: str
    effect: str = ""  # for a call that is unsafe to repeat, a digest of what it does
    reads_only: bool = False
    background: str = ""  # the session that makes the call, if this one only hands it over
    approved_in: int = 0  # the seq of the question about a script's calls that covers this one

    @property
    def attempt(self) -> str:
        """Names this start. A call that is run again keeps its idempotency key."""
        return f"{self.idempotency_key}/{self.seq}"


class ToolFinished(Event, frozen=True, tag="tool_finished"):
    """A call's result, which may be a failure or a refusal."""

    type: ClassVar[Literal["tool_finished"]]
    response: ToolResponse
    artifact: str = ""  # where the whole result is, if this one was cut
    unknown: bool = False  # it may or may not have taken effect
    polling: bool = False
    settles: str = ""  # the `effect` of an earlier call whose outcome this result makes known


class ListedCall(Struct, frozen=True, omit_defaults=True):
    """One of the calls of a script that a question covers."""

    tool: str
    arguments: dict[str, Any] = {}
    preview: str = ""
    rule: str = ""  # why it needs a person, if it does


class HumanAsked(Event, frozen=True, tag="human_asked"):
    """A question for a person. An answer names it by its `seq`."""

    type: ClassVar[Literal["human_asked"]]
    kind: QuestionKind
    question: str
    tool: str = ""
    arguments: dict[str, Any] = {}
    preview: str = ""  # the diff or the command
    until: float | None = None  # the time at which the question is given up
    calls: list[ListedCall] = []  # for a script: what a "yes" allows, in this order


class HumanAnswered(Event, frozen=True, tag="human_answered"):
    """A person's answer. It is true if they approved."""

    type: ClassVar[Literal["human_answered"]]
    approved: bool
    text: str = ""
    result: ToolResponse | None = None  # a person says that the call happened, with this result
    arguments: dict[str, Any] = {}  # those that the approver changed
    by: str = ""  # who answered, in the caller's own words

    def __bool__(self) -> bool:
        return self.approved


class Steered(Event, frozen=True, tag="steered"):
    """A message that came during the run, and joins the request of the model call at `step`."""

    type: ClassVar[Literal["steered"]]
    text: str
    key: str
    images: tuple[Image, ...] = ()
    notice: Notice | None = None


class Checked(Event, frozen=True, tag="checked"):
    """The verdict of a `check_input` or `check_output` function."""

    type: ClassVar[Literal["checked"]]
    name: str
    verdict: CheckVerdict
    message: str = ""


class WaitStarted(Event, frozen=True, tag="wait_started"):
    """The run waits for a signal, for a time, or for whichever comes first."""

    type: ClassVar[Literal["wait_started"]]
    signal: str = ""
    until: float | None = None


class WaitEnded(Event, frozen=True, tag="wait_ended"):
    """The signal came with this value. Without a `key`, the time came first."""

    type: ClassVar[Literal["wait_ended"]]
    key: str = ""
    value: Any = None


class Patched(Event, frozen=True, tag="patched"):
    """This run takes the new branch of the code that is guarded by `run.patched(name)`."""

    type: ClassVar[Literal["patched"]]
    name: str


class Spent(Event, frozen=True, tag="spent"):
    """A tool ran another session, whose model call counts towards this run too."""

    type: ClassVar[Literal["spent"]]
    usage: Usage


class Recorded(Event, frozen=True, tag="recorded"):
    """A value that could differ next time, such as one from `run.record`."""

    type: ClassVar[Literal["recorded"]]
    name: str
    value: Any = None


class Noted(Event, frozen=True, tag="noted"):
    """A tool's note, or one of the runtime's own variables."""

    type: ClassVar[Literal["noted"]]
    key: str
    value: Any = None


class LimitReached(Event, frozen=True, tag="limit_reached"):
    """Takes the place of the step that a budget refused."""

    type: ClassVar[Literal["limit_reached"]]
    reason: str
    owner: str  # the scope of the agent whose limit it is


class Forked(Event, frozen=True, tag="forked"):
    """Everything before this event was copied from another session."""

    type: ClassVar[Literal["forked"]]
    parent: str
    partial: str = ""  # what the model had streamed in that session when it was forked


class Rewound(Event, frozen=True, tag="rewound"):
    """The events after number `to`, up to this one, stay in the log and leave the state."""

    type: ClassVar[Literal["rewound"]]
    to: int
    lasting: list[str] = []  # the `effect` of each rewound call that could not be undone
    undone: list[str] = []  # and of each one that was undone completely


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
    | Spent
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
