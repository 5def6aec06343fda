"""Sends spans where the standard OpenTelemetry variables say, and nowhere if they are unset."""

import functools
import os
from typing import Any

from ..core import AgentBase
from .output import say

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def traced(agent: AgentBase) -> AgentBase:
    wanted = (
        any(map(os.environ.get, _ENDPOINTS)) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
    )
    if wanted and (provider := _provider()):
        from ..telemetry import instrument

        instrument(agent, provider)
    return agent


@functools.cache
def _provider() -> Any:
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        say('Warning: no spans are sent. They need: pip install "minimal-agents[otel]"')
        return None
    service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "minimal-agents")}
    provider = TracerProvider(resource=Resource.create(service))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
