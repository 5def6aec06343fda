import json
import threading
from xml.etree import ElementTree

import pytest

from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call


def model(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return f"Got {json.loads(last['content'])['text']}"
    verb, _, rest = last["content"].partition(" ")
    return {
        "add": call("calculator", expression=rest),
        "read": call("read_file", path=rest),
        "write": call("write_file", path="out.txt", content=rest),
        "haiku": call("load_skill", name="poet"),
    }.get(verb, "Hello \x07<there>")


@pytest.fixture
def evaluate(tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    (work / "seed.txt").write_text("acorn")
    with ModelServer(model) as server:

        def run(text, *flags):
            (tmp_path / "cases.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
            return command("eval", tmp_path / "cases.yaml", *served_by(server), *flags, cwd=work)

        run.server, run.work = server, work
        yield run


def faults(done):
    return [" ".join(case["trials"][0]["faults"]) for case in json.loads(done.stdout)["cases"]]


def test_cases_pass_in_copies_of_the_workspace(evaluate):
    done = evaluate(
        """
- {input: add 2+3, tools: calculator, arguments: {calculator: {expression: 2+3}}, regex: '5\\.0'}
- {input: read seed.txt, contains: ACORN, not_tools: write_file}
- input: write oak
  approve: write_file
  files: {out.txt: {equals: oak}}
  command: grep oak out.txt
- {input: [hi, read new.txt], given: {new.txt: elm}, contains: elm, files: {out.txt: {exists: no}}}
""",
        "--no-sandbox",
    )
    assert (done.returncode, "4 of 4 passed (100%)" in done.stdout) == (0, True), done.stdout
    assert [path.name for path in evaluate.work.iterdir()] == ["seed.txt"]
    assert as_json("sessions") == []


def test_every_kind_of_check_can_fail(evaluate):
    wanted = {
        "{input: hi, tools: calculator}": "calculator did not run",
        "{input: add 1+1, not_tools: calculator}": "forbidden",
        "{input: add 1+2, arguments: {calculator: {expression: 2+1}}}": "never got",
        "{input: hi, contains: bye}": "lacks 'bye'",
        "{input: hi, not_contains: hello}": "has 'hello'",
        "{input: hi, regex: ^there}": "does not match",
        "{input: hi, equals: Hello}": "is not 'Hello'",
        "{input: hi, files: {gone.txt: {}}}": "gone.txt does not exist",
        "{input: hi, command: exit 3}": "Exit code 3",
        "{input: write x}": "needs approval",
        "{input: add 1+3, max_turns: 1}": "The run reached",
        "{input: hi, max_total_tokens: 3}": "max_total_tokens is 3",
    }
    done = evaluate("".join(f"- {case}\n" for case in wanted), "--json", "--no-sandbox")
    assert done.returncode == 1
    for found, expected in zip(faults(done), wanted.values(), strict=True):
        assert expected in found


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("- input: a\n- input: b\n  contians: x\n", ("line 3", "Did you mean contains?")),
        ("- input: a\n- tools: calculator\n", ("line 2", "no input")),
        ("- input: a\n  regex: '('\n", ("line 2", "not valid")),
        ("- input: a\n  max_turns: lots\n", ("line 2", "whole number")),
        ("- input: a\n  not_tools: write_flie\n", ("line 2", "write_file")),
        ("- input: a\n  given: {../x: y}\n", ("line 2", "relative path")),
        ("- input: a\n - input: [b\n", ("line 2",)),
        ("- input: a\n  approve: '*'\n  refuse: write_flie\n", ("line 3", "write_file")),
        ("- input: a\n  contains: [x, '']\n", ("line 2", "empty text")),
        ("- input: a\n  files: {x: {exists: no, contains: y}}\n", ("line 2", "must not exist")),
        ("- input: a\n- b\n", ("line 2", "- input:")),
        ("input: a\n", ("line 1", "must be a list")),
        ("", ("no cases",)),
    ],
)
def test_a_malformed_file_names_line_and_cause_before_anything_runs(evaluate, text, said):
    done = evaluate(text)
    assert (done.returncode, evaluate.server.requests) == (2, [])
    assert all(part in done.stderr for part in ("cases.yaml", *said)), done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(evaluate, encoding):
    done = evaluate("cases:\r\n  - input: 你好，请问现在几点\r\n".encode(encoding))
    assert done.stdout.splitlines()[0] == "ok   你好，请问现在几点"


def test_reports_and_the_baseline(evaluate, tmp_path):
    saved, junit = tmp_path / "saved.json", tmp_path / "junit.xml"
    evaluate("- {name: greets, input: hi}\n- {input: yo}", "--save", saved, "--repeat", 3)
    report = json.loads(saved.read_text())
    assert (report["passed"], report["tokens"]) == (6, 90)
    cases = "- {name: greets, input: hi, contains: bye}\n- {input: yo}"
    done = evaluate(cases, "--baseline", saved, "--junit", junit)
    assert "Regressed, from 100% to 0%: greets" in done.stdout
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert evaluate(cases, "--baseline", junit).returncode == 2


def test_cases_run_side_by_side(tmp_path):
    meeting = threading.Barrier(3, timeout=20)
    (tmp_path / "c.yaml").write_text("- input: hi")
    with ModelServer(lambda _: f"number {meeting.wait()}") as server:
        done = command("eval", "c.yaml", "--repeat", 3, *served_by(server), cwd=tmp_path)
    assert done.returncode == 0


def test_a_skills_examples_become_cases(evaluate):
    skill = evaluate.work / ".agents/skills/poet/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text(
        "---\ndescription: Poems\nexamples: [haiku please, a sonnet]\n"
        "counter_examples: [hi, haiku history]\n---\nWrite."
    )
    found = faults(evaluate("[]", "--json"))
    assert found == ["", "The skill was none, not poet.", "", "The skill poet was used."]


def test_an_exported_session_passes_as_a_case(evaluate):
    flags = *served_by(evaluate.server), "--mode", "auto"
    session = as_json("run", 'write "${HOME}" 好', *flags, cwd=evaluate.work)["session"]
    (evaluate.work / "out.txt").unlink()
    case = command("show", session, "--case").stdout
    assert "write_file" in case
    assert evaluate(case).returncode == 0


def test_a_react_session_is_exported_as_what_it_did(tmp_path):
    (tmp_path / "config.yaml").write_text("strategy: react\nbuiltin_tools: [calculator]")
    script = [call("calculator", expression="1+1"), call("Finish", answer="2")]
    with ModelServer([call("Thought", reasoning="Add."), *script, *script]) as server:
        flags = "--agent", tmp_path, *served_by(server)
        session = as_json("run", "1+1?", *flags, cwd=tmp_path)["session"]
        case = command("show", session, "--case").stdout
        (tmp_path / "cases.yaml").write_text(f"{case}  not_tools: Thought\n")
        done = command("eval", "cases.yaml", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
