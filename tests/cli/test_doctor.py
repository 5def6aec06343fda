import json
import re

import pytest

from tests.support.command import as_json, command, in_process, served_by
from tests.support.model_server import ModelServer, error
from tests.support.scripts import call

HIDES_TOOLS = {
    "/props": {"chat_template_caps": {"supports_tools": False}},
    "/v1/models": {"data": [{"meta": {"n_params": 3_075_098_624}}]},
}


def only_obeys_a_schema(body):
    """Like a small model whose template drops the tools."""
    if "response_format" not in body:
        return "I cannot know that, but Rome is nice."
    last = body["messages"][-1]["content"]
    last = last.rpartition("\n\n")[2] if last.startswith("Tools:") else last
    if "Result" in last or not (number := re.search(r"\d+", last)):
        return json.dumps({"answer": f"{last} Rome"})
    if "script" in last:
        return json.dumps({"answer": "About 400."})
    name, key = ("find_tenant", "flat") if "flat" in last else ("track_parcel", "number")
    return json.dumps({"tool": name, "arguments": {key: int(number[0])}})


def test_doctor_measures_each_way_and_names_the_best(tmp_path):
    with ModelServer(only_obeys_a_schema) as server:
        found = as_json("doctor", "--context-window", 32000, *served_by(server), cwd=tmp_path)
    details = {finding["name"]: finding["detail"] for finding in found}
    assert details["native calls"].startswith("1 of 4")
    assert details["constrained calls"].startswith("4 of 4")
    assert details["advice"] == "use --calling constrained"
    assert details["context"].startswith("32,000 tokens")
    assert "sandbox" in details


def needs_to_think(body):
    thinks = '"thought"' in json.dumps(body.get("response_format"))
    return only_obeys_a_schema(body if thinks else {})


def on_llamacpp(server, calling, folder):
    model = "--model", "llamacpp:m", "--base-url", server.url
    return *model, "--calling", calling, "--workspace", folder


@pytest.mark.parametrize(
    ("model", "calling", "greetings", "advice"),
    [
        (only_obeys_a_schema, "auto", 1, "use --calling reasoned"),
        (only_obeys_a_schema, "text", 2, "use --calling reasoned"),
        (needs_to_think, "auto", 1, "use --calling reasoned"),
        (needs_to_think, "text", 1, "use --calling reasoned"),
        (lambda _: "No idea.", "text", 1, "this model used no tool well in any way; try another"),
    ],
)
def test_doctor_lets_auto_break_a_tie_and_makes_a_request_for_that_only_if_it_must(
    tmp_path, model, calling, greetings, advice
):
    with ModelServer(model, HIDES_TOOLS) as server:
        done = in_process("doctor", *on_llamacpp(server, calling, tmp_path))
    assert done.stdout.endswith(f"advice: {advice}\n")
    assert sum("Say OK." in str(body) for body in server.requests) == greetings


@pytest.mark.parametrize("calling", ["auto", "native", "text", "constrained", "reasoned"])
def test_doctor_estimates_the_prompt_that_a_run_sends_with_its_examples(tmp_path, calling):
    (tmp_path / "config.yaml").write_text("builtin_tools: [read_file, calculator]\nmemory: false")
    with ModelServer(lambda _: '{"answer": "Hello."}', HIDES_TOOLS) as server:
        flags = "--agent", tmp_path, *on_llamacpp(server, calling, tmp_path)
        report = in_process("doctor", *flags).stdout
        in_process("run", "Hi", "--session", "s", *flags)
    sent = json.loads(in_process("show", "s", "--request", 1, "--tokens", "--json").stdout)
    said = int(re.search(r"take about ([\d,]+)", report)[1].replace(",", ""))
    assert said == pytest.approx(sent["estimated"], abs=20)  # the task and the messages' frames


def test_doctor_ends_with_the_flags_to_use_and_scripts_only_if_they_work(tmp_path):
    def writes_scripts(body):
        last = body["messages"][-1]["content"]
        if "response_format" in body and "\n\nUse a script" in last and "Result" not in last:
            code = "print(sum(weigh_parcel(n) for n in range(1, 31)))"
            return json.dumps({"tool": "run_code", "arguments": {"code": code}})
        return only_obeys_a_schema(body)

    for model, flag in ((writes_scripts, "--code"), (only_obeys_a_schema, "--no-code")):
        with ModelServer(model) as server:
            done = command("doctor", "--code", *served_by(server), cwd=tmp_path)
        assert done.stdout.endswith(f"advice: use --calling constrained {flag}\n")


def test_doctor_names_a_dead_server_and_a_wrong_key(tmp_path):
    (tmp_path / "config.yaml").write_text("mcp_servers: [{name: clock, command: no-such-program}]")
    with ModelServer([error(401, "Bad key")]) as server:
        done = command("doctor", "--agent", tmp_path, *served_by(server), cwd=tmp_path)
    errors = [line for line in done.stdout.splitlines() if line.startswith("error")]
    assert (done.returncode, "clock" in errors[0], "LLM_API_KEY" in errors[1]) == (1, True, True)


def test_doctor_tries_each_fallback_and_names_a_missing_price_and_a_tiny_window(tmp_path):
    def serve(body):
        refused = body["model"] == "spare" or "tools" in body
        return error(400, "Not here") if refused else only_obeys_a_schema(body)

    config = f"fallbacks: [spare]\nmax_cost: 1\nsystem_prompt: {'word ' * 900}"
    (tmp_path / "config.yaml").write_text(config)
    with ModelServer(serve) as server:
        flags = "--agent", tmp_path, "--context-window", 600, *served_by(server)
        found = {finding["name"]: finding for finding in as_json("doctor", *flags, cwd=tmp_path)}
    errors = [name for name, finding in found.items() if finding["status"] == "error"]
    assert errors == ["fallback spare", "prices", "context"]
    assert "Not here" in found["native calls"]["detail"]


def test_a_request_is_broken_down_by_source_and_a_run_shows_its_cost(tmp_path):
    config = "builtin_tools: [read_file]\nprices: {scripted: {input: 1000, output: 2000}}"
    (tmp_path / "config.yaml").write_text(config)
    (tmp_path / "big.txt").write_text("字" * 3000, encoding="utf-8")
    with ModelServer([call("read_file", path="big.txt"), "ok"]) as server:
        flags = ("--session", "s", "--agent", ".", *served_by(server))
        assert "cost 0.0400" in command("run", "go", *flags, cwd=tmp_path).stderr
    tokens = as_json("show", "s", "--request", 2, "--tokens")
    assert next(iter(tokens["sources"])) == "results of read_file"
    assert (sum(tokens["sources"].values()), tokens["reported"]) == (tokens["estimated"], 10)
    assert tokens["estimated"] > 3000
