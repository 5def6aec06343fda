"""Events as lines for people."""

from ..contracts import events as ev
from ..contracts.messages import Usage
from ..contracts.model import Delta, Retrying
from ..contracts.text import as_text
from .output import one_line, say


def call_line(tool: str, arguments: dict[str, object]) -> str:
    return f"{tool}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def question_of(asked: ev.HumanAsked) -> str:
    detail = asked.preview or (asked.tool and call_line(asked.tool, asked.arguments))
    return f"{asked.question}\n{detail}".rstrip()


def spent(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return f"{usage.total_tokens:,} tokens{cached}" + (
        f", cost {usage.cost:.4f}" if usage.cost else ""
    )


def describe(event: ev.Event) -> str:
    match event:
        case ev.RunStarted():
            return f"user: {event.input}"
        case ev.RunResumed():
            return "resumed"
        case ev.RunEnded():
            return f"{event.status}: {event.text}"
        case ev.ScopeOpened():
            return f"scope: {event.name}"
        case ev.MenuDefined():
            return f"tools: {', '.join(tool.name for tool in event.tools)}"
        case ev.ModelAsked():
            return f"ask {event.model}"
        case ev.ModelAnswered(response=reply):
            said = reply.content or f"wants {', '.join(call.name for call in reply.tool_calls)}"
            return f"model ({reply.usage.input_tokens} in, {reply.usage.output_tokens} out): {said}"
        case ev.ModelFailed():
            return f"model failed: {event.message}"
        case ev.ModelChanged():
            return f"the model changed from {event.was} to {event.now}"
        case ev.Compacted():
            return f"compacted: {event.summarised} messages summarised, old results put away"
        case ev.Decided():
            return f"decided: {event.decision}"
        case ev.ToolProposed():
            return call_line(event.tool, event.arguments)
        case ev.ToolJudged():
            return f"{event.action}: {event.rule}"
        case ev.ToolStarted():
            return "started"
        case ev.ToolFinished(response=result):
            return f"{(result.error_info or {}).get('code', 'ok')}: {result.text}"
        case ev.HumanAsked():
            return f"asked a person: {event.question}"
        case ev.HumanAnswered():
            return f"{'approved' if event.approved else 'denied'} {event.text}"
        case ev.Recorded():
            return f"recorded {event.name}: {as_text(event.value)}"
        case ev.Noted():
            return f"noted {event.key}: {as_text(event.value)}"
        case ev.LimitReached():
            return f"reached {event.reason}"
        case ev.Forked():
            return f"forked from {event.parent}"
        case ev.Rewound():
            return f"rewound to event {event.to}"
    return event.type


def indent_of(step: str) -> str:
    return "  " * (step.count(".") // 2)


def heading_of(scope: ev.ScopeOpened) -> str:
    if scope.name in ("thinking", "arguments"):  # `routed` opens these for nearly every message
        return ""
    return f"{indent_of(ev.parent_of(scope.step))}# {one_line(scope.name, 200)}"


def show_progress(event: ev.Event | Delta) -> None:
    indent = indent_of(event.step)
    match event:
        case ev.ScopeOpened() if heading := heading_of(event):
            say(heading)
        case ev.ToolProposed():
            say(f"{indent}> {one_line(describe(event), 200)}")
        case ev.ToolFinished() | ev.LimitReached() | ev.ModelChanged() | ev.Compacted():
            say(f"{indent}  {one_line(describe(event))}")
        case Retrying():
            say(f"{indent}Trying again in {event.delay:.1f} s: {one_line(event.reason, 200)}")
