"""Runs as OpenTelemetry spans, by the GenAI conventions. No message or argument is included."""

import contextlib
import weakref
from typing import Any

from .contracts import events as ev
from .contracts.errors import ConfigError
from .contracts.model import Delta
from .contracts.tools import ToolContext
from .core import AgentBase
from .core.agent_base import add_observer
from .core.llm import logged_name
from .core.session import runner_of
from .log.state import RunState
from .providers.profiles import split_spec, vendor_at
from .tools.base import AROUND_CALLS

try:
    from opentelemetry import trace
except ImportError as error:
    raise ConfigError('Tracing needs: pip install "minimal-agents[otel]"') from error

__all__ = ["instrument"]

_PROVIDERS = {  # the conventions' names, where they differ from ours
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_tool_spans = weakref.WeakValueDictionary[str, trace.Span]()  # by the call's idempotency key


def _in_span(context: ToolContext) -> contextlib.AbstractContextManager[object]:
    """Make a call's span the current one, so that the tool's own spans become its children."""
    if span := _tool_spans.get(context.idempotency_key):
        return trace.use_span(span, record_exception=False, set_status_on_exception=False)
    return contextlib.nullcontext()


AROUND_CALLS.append(_in_span)


def instrument(agent: AgentBase[Any], tracer_provider: trace.TracerProvider | None = None) -> None:
    """Emit a span for each run, model call and tool call, to the given or the global provider."""
    tracer = trace.get_tracer("minimal_agents", tracer_provider=tracer_provider)
    add_observer(agent, _Spans(tracer, agent).observe)


class _Spans:
    """Turns events into spans. A run that waits ends its span, and opens another when resumed."""

    def __init__(self, tracer: trace.Tracer, agent: AgentBase[Any]) -> None:
        self._tracer, self._agent = tracer, agent
        self._open: dict[str, dict[str, trace.Span]] = {}  # by session and step

    def observe(self, session: str, event: ev.Event | Delta) -> None:
        match event:
            case ev.RunStarted() | ev.RunResumed():
                self._close(session, event)
            case ev.ModelAsked():
                provider = self._provider(event.model)
                about: dict[str, Any] = {"request.model": event.model, "provider.name": provider}
                self._begin(session, event, "chat", event.model, about)
            case ev.ModelAnswered(response=reply):
                about = {
                    "response.model": reply.model,
                    "response.finish_reasons": reply.stop and [reply.stop],
                    "usage.cache_read.input_tokens": reply.usage.cached_tokens,
                    "usage.cache_creation.input_tokens": reply.usage.cache_write_tokens,
                    "usage.reasoning.output_tokens": reply.usage.reasoning_tokens,
                    "usage.input_tokens": reply.usage.input_tokens,
                    "usage.output_tokens": reply.usage.output_tokens,
                }
                self._end(session, event, "", about)
            case ev.ModelFailed():
                self._end(session, event, event.fault)
            case ev.ToolStarted():
                run = runner_of(self._agent.session(session)).state().run
                call = run.steps[event.step].opened
                assert isinstance(call, ev.ToolProposed)
                about = {"tool.name": call.tool, "tool.call.id": _call_id(run, call)}
                self._begin(session, event, "execute_tool", call.tool, about)
                _tool_spans[event.idempotency_key] = self._open[session][event.step]
            case ev.ToolFinished(response=result):
                self._end(session, event, str((result.error_info or {}).get("code", "")))
            case ev.RunEnded():
                self._run(session, event).set_attribute("minimal_agents.status", event.status)
                if event.status == "failed":
                    self._end(session, event, "failed")
                self._close(session, event)

    def _run(self, session: str, event: ev.Event) -> trace.Span:
        """Return the run's span, opening it if needed: another process may have started the run."""
        step, name = event.step.partition(".")[0], self._agent.name
        if step not in self._open.get(session, ()):
            opening = ev.Event(step=step, time=event.time)
            about = {"agent.name": name, "provider.name": self._provider(self._agent.llm.model)}
            self._begin(session, opening, "invoke_agent", name, about)
        return self._open[session][step]

    def _begin(
        self, session: str, event: ev.Event, operation: str, subject: str, about: dict[str, Any]
    ) -> None:
        spans, parent = self._open.setdefault(session, {}), None
        if "." in event.step:
            around = (spans[step] for step in ev.lineage(event.step)[1:] if step in spans)
            parent = trace.set_span_in_context(next(around, None) or self._run(session, event))
        spans[event.step] = self._tracer.start_span(
            f"{operation} {subject}",
            parent,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            _named(about | {"operation.name": operation, "conversation.id": session}),
            start_time=int(event.time * 1e9),
        )

    def _end(
        self, session: str, event: ev.Event, fault: str, about: dict[str, Any] | None = None
    ) -> None:
        if span := self._open.get(session, {}).pop(event.step, None):
            span.set_attributes(_named(about or {}))
            if fault:
                span.set_attribute("error.type", fault)
                span.set_status(trace.StatusCode.ERROR)
            span.end(int(event.time * 1e9))

    def _close(self, session: str, event: ev.Event) -> None:
        for span in reversed(self._open.pop(session, {}).values()):
            span.end(int(event.time * 1e9))

    def _provider(self, model: str) -> str:
        """Name the provider by its host or the spec's prefix. Any other server is "openai"."""
        llm = self._agent.llm
        if logged_name(llm) != llm.model:  # a backend answers
            return "custom"
        if not llm.model.endswith(model):
            return "openai"
        if llm.model.partition(":")[0] == "local":
            return "local"
        profile = vendor_at(getattr(llm, "base_url", None) or "") or split_spec(llm.model)[0]
        return _PROVIDERS.get(profile.provider, profile.provider) if profile else "openai"


def _call_id(run: RunState, call: ev.ToolProposed) -> str:
    """Return the id that the model gave a call. A call made by code is named by its step."""
    for key in reversed(run.steps) if call.slot is not None else ():
        reply = run.steps[key].ended
        if isinstance(reply, ev.ModelAnswered) and ev.parent_of(key) == ev.parent_of(call.step):
            return next((one.id for one in reply.response.tool_calls[call.slot :]), call.step)
    return call.step


def _named(about: dict[str, Any]) -> dict[str, Any]:
    """Prefix the attributes, and leave out those that are not known."""
    return {f"gen_ai.{name}": value for name, value in about.items() if value}
