import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from minimal_agents import HelloAgentsLLM, MinimalAgent, tool
from minimal_agents.telemetry import instrument
from tests.support.command import command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, scripted


@tool(confirm=True)
def pay(to: str) -> str:
    raise ValueError("declined")


async def test_spans_nest_and_hold_no_content():
    helper, _ = scripted(["Fine."])
    replies = [call("helper", task="secret"), call("pay", to="secret"), "secret"]
    agent, _ = scripted(replies, [pay, helper.as_tool(name="helper")])
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(agent, provider)
    await agent.session("s").send("secret")
    await agent.session("s").approve()

    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    names = {span.context.span_id: span.name for span in spans}
    tree = [(s.name.split()[0], s.parent and names[s.parent.span_id]) for s in spans]
    assert tree.count(("invoke_agent", None)) == 2
    assert tree.count(("chat", "invoke_agent test")) == 3
    assert tree.count(("chat", "execute_tool helper")) == 1
    (failed,) = (span for span in spans if not span.status.is_ok)
    assert failed.attributes["gen_ai.tool.name"] == "pay"
    assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {"s"}
    assert not any("secret" in span.to_json() for span in spans)


def test_spans_follow_the_conventions_and_a_tools_own_are_inside_its_call():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @tool(risk="read")
    def look(place: str) -> str:
        with provider.get_tracer("mine").start_as_current_span(place):
            return "seen"

    looks = [{"name": "look", "arguments": {"place": p}, "id": f"id_{p}"} for p in "ab"]
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "cached_tokens": 4, "reasoning_tokens": 3}
    with ModelServer([{"tool_calls": looks, "usage": usage}, {"content": "ok", "usage": {}}]) as at:
        agent = MinimalAgent("a", HelloAgentsLLM("gemini:m", base_url=at.url), tools=[look])
        instrument(agent, provider)
        agent.run("Look")

    spans = exporter.get_finished_spans()
    about = {span.context.span_id: span.attributes for span in spans}
    parents = {s.name: about[s.parent.span_id] for s in spans if s.name in "ab"}
    assert [parents[name]["gen_ai.tool.call.id"] for name in "ab"] == ["id_a", "id_b"]
    first, second, run = (s.attributes for s in spans if s.name in ("chat m", "invoke_agent a"))
    assert first["gen_ai.provider.name"] == run["gen_ai.provider.name"] == "gcp.gemini"
    assert first["gen_ai.usage.cache_read.input_tokens"] == 4
    assert first["gen_ai.usage.reasoning.output_tokens"] == 3
    assert not any("usage" in name for name in second)


def test_the_command_exports_only_when_told_where(tmp_path):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ModelServer(["a", "b"]) as model, HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        plain = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        assert (
            "opentelemetry"
            not in command("run", "Hi", *served_by(model), env=plain, cwd=tmp_path).stderr
        )
        told = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        command("run", "Hi", *served_by(model), env=os.environ | told, cwd=tmp_path)
    assert b"chat scripted" in received[0] and b"gen_ai.usage.input_tokens" in received[0]
