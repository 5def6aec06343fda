import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.cli.chat.markdown import complete_blocks, tail
from tests.support.command import command, served_by
from tests.support.model_server import DONE, ModelServer, Raw, chunk
from tests.support.obedient import Obedient
from tests.support.scripts import call
from tests.support.terminal import Terminal


@pytest.fixture
def chat(tmp_path):
    model = Obedient()
    with ModelServer(model) as server:

        def start(*flags, **options):
            return Terminal(*served_by(server), "--no-sandbox", *flags, cwd=tmp_path, **options)

        start.server, start.go = server, model.go
        yield start
        model.go.set()


def test_markdown_thinking_calls_and_costs_are_shown(chat):
    with chat() as terminal:
        terminal.type("say **粗体** List<int>\\n\\n- one\\n- two\r")
        terminal.shows("15 tokens")
        assert "Let me think.\n粗体 List<int>\n" in terminal.text
        assert " • one\n • two" in terminal.text
        assert "\x1b[2mLet me think." in terminal.raw
        terminal.type("add 2+3\r")
        terminal.shows("30 tokens")
        assert re.search(r"(?m)^✓ calculator\(expression='2\+3'\).*  2\+3 = 5.0$", terminal.text)
        assert terminal.text.count("Got: 2+3 = 5.0") == 1
        terminal.type("escape\r")
        terminal.shows("a\\x1b]0;title\\x07b")
        assert terminal.screen.title == ""


def test_ctrl_c_stops_the_turn_and_the_session_continues_later(chat):
    with chat() as terminal:
        terminal.type("slow\r")
        terminal.shows("First half,")
        terminal.process.sendintr()
        terminal.shows("Stopped.")
        chat.go.set()
        terminal.type("/resume\r")
        terminal.shows("second half.")
        terminal.type("two\\\rlines\x1b\rhere\r")
        terminal.shows("Hello, after 2 messages.")
        assert chat.server.requests[-1]["messages"][-1]["content"] == "two\nlines\nhere"
        terminal.type("\x04")
        terminal.shows("Go on later")
    with chat("--continue") as terminal:
        terminal.type("\x1b[A")
        terminal.shows("> two")
        terminal.process.send("\r")
        terminal.shows("Hello, after 4 messages.")


def test_an_approval_takes_no_yes_or_always_and_can_be_rewound(chat, tmp_path):
    with chat(rows=80) as terminal:
        terminal.type("write oak\r")
        terminal.shows("session: write_file(path=out.txt)")
        assert "\n+oak\n" in terminal.text
        terminal.answer("n 换一个")
        terminal.shows("Their reason: 换一个")
        terminal.type("write elm\r")
        terminal.answer("y")
        terminal.shows("Got: Created out.txt")
        terminal.type("/rewind\r")
        terminal.answer("y")
        terminal.shows("Rewound.")
        assert not (tmp_path / "out.txt").exists()

        terminal.type("run echo a && echo b*\r")
        terminal.shows("session: run_command(echo a), run_command(echo b\\*)")
        terminal.answer("a")
        terminal.type("/reload\r")
        terminal.type("run echo a\r")
        terminal.type("run echo other\r")
        terminal.shows("session: run_command(echo *)")
        terminal.answer("no need for that")
        terminal.shows("Their reason: no need for that")
        terminal.type("run echo other\r")
        terminal.answer("p")
        terminal.type("run true\r")
        terminal.type("\x1b", "answer>")
        terminal.shows("nothing was approved")
    tasks = "run echo new", "run true"
    flags = *served_by(chat.server), "--no-sandbox"
    assert [command("run", task, *flags, cwd=tmp_path).returncode for task in tasks] == [0, 3]


def test_slash_commands(chat, tmp_path):
    with chat(rows=80) as terminal:
        for typed, shown in [
            ("/help", "/compact"),
            ("/tools", "Do arithmetic."),
            ("/skills", "There are no skills."),
            ("/modle", "Did you mean /model?"),
            ("/model other", "The model is other."),
            ("/etc/hosts", "Hello"),
            ("/compact", "will be summarised"),
        ]:
            terminal.type(f"{typed}\r")
            terminal.shows(shown)
        (tmp_path / ".agents/skills/poet").mkdir(parents=True)
        (tmp_path / ".agents/skills/poet/SKILL.md").write_text(
            "---\ndescription: d\n---\nRhyme $ARGUMENTS"
        )
        terminal.type("/reload\r")
        terminal.type("/poet rain\r")
        terminal.until(lambda: "Rhyme rain" in str(chat.server.requests[-1]))
        assert chat.server.requests[-1]["model"] == "other"


def test_no_color_gives_plain_text(chat):
    with chat(NO_COLOR="1") as terminal:
        terminal.type("say **bold**\r")
        terminal.shows("15 tokens")
        assert "\n**bold**\n" in terminal.text
        assert set(re.findall(r"\x1b\[([\d;]*)m", terminal.raw)) <= {"0", ""}


def test_without_a_terminal_a_question_suspends(chat, tmp_path):
    done = command("chat", *served_by(chat.server), input="say one\nwrite x\ny\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "one\n")
    assert "\x1b" not in done.stderr and not (tmp_path / "out.txt").exists()


@pytest.mark.parametrize(("task", "sent"), [("Sum up", "Sum up\n\n甲\n乙"), ("-", "甲\n乙")])
def test_piped_input_joins_the_task(chat, tmp_path, task, sent):
    (tmp_path / "in").write_bytes("甲\r\n乙\r\n".encode("utf-16"))
    with (tmp_path / "in").open("rb") as piped:
        command("run", task, *served_by(chat.server), stdin=piped, cwd=tmp_path)
    assert chat.server.requests[0]["messages"][-1]["content"] == sent


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(["text\n", "\n", "```\n", "- item\n"])).map("".join))
def test_a_code_block_is_never_split(text):
    assert text[: complete_blocks(text)].count("```") % 2 == 0


def test_a_plan_names_its_steps(tmp_path):
    script = ['{"steps": ["Add them"]}', call("calculator", expression="1+1"), "2", "It is 2."]
    with (
        ModelServer(script) as server,
        Terminal("--strategy", "plan", *served_by(server), cwd=tmp_path) as terminal,
    ):
        terminal.type("go\r")
        terminal.shows(" tokens")
        assert "# Add them\n  ✓ calculator" in terminal.text


def test_react_shows_whole_thoughts_and_its_answer_once(tmp_path):
    thought = "I know this one, so there is nothing to look up or work out."
    with (
        ModelServer([call("Thought", reasoning=thought), call("Finish", answer="Oslo")]) as server,
        Terminal("--strategy", "react", *served_by(server), cwd=tmp_path) as terminal,
    ):
        terminal.type("go\r")
        terminal.shows(" tokens")
        assert f"> go\n{thought}\nOslo\n" in terminal.text


def test_a_sub_agent_keeps_its_line_across_an_approval(tmp_path):
    (tmp_path / "bot").mkdir()
    (tmp_path / "bot/config.yaml").write_text(
        "builtin_tools: [write_file]\nsub_agents: [{name: helper}]"
    )
    script = [call("helper", task="t"), call("write_file", path="a", content="b"), "Made", "Done"]
    with (
        ModelServer(script) as server,
        Terminal("--agent", "bot", *served_by(server), cwd=tmp_path) as terminal,
    ):
        terminal.type("go\r")
        terminal.answer("y")
        terminal.shows(" tokens")
        assert "\n✓ helper(task='t')" in terminal.text


def test_a_long_code_block_does_not_hold_up_the_stream(tmp_path):
    text = "```python\n" + "".join(f"x{n} = {n}\n" for n in range(3000)) + "```"
    pieces = [chunk({"content": text[at : at + 2]}) for at in range(0, len(text), 2)]
    with (
        ModelServer([Raw(b"".join([*pieces, chunk({}, "stop"), DONE]))]) as server,
        Terminal(*served_by(server), cwd=tmp_path, rows=12) as terminal,
    ):
        terminal.type("go\r")
        terminal.shows(" tokens")  # quadratic work would outlast the terminal's deadline
        assert "x2999 = 2999" in terminal.text


def test_the_tail_of_a_code_block_is_still_code():
    assert tail("a\n```py\n1\n2\n3", 2) == "```py\n2\n3"
    assert tail("```\n1\n```\na\nb", 2) == "a\nb"


def test_yes_but_is_no_consent_in_run(chat, tmp_path):
    with Terminal("run", "write oak", *served_by(chat.server), cwd=tmp_path) as terminal:
        terminal.type("y but call it elm\rn\r", "decides later.")
        terminal.shows(" tokens")
    assert not (tmp_path / "out.txt").exists()


def test_failures_diffs_tasks_and_questions_are_shown(tmp_path):
    tasks = [{"text": "看代码", "status": "done"}, {"text": "Fix", "status": "in_progress"}]
    script = [
        call("todo", items=tasks),
        call("run_command", command="seq 30; exit 2"),
        call("run_command", command="seq 20000; exit 1"),
        call("run_command", command="seq 300 > many"),
        call("write_file", path="a", content="oak\n"),
        call("delegate", task="Look"),
        call("read_file", path="a"),
        "Found oak.",
        call("ask_user", question="Which tree?", options=["oak", "elm"]),
        "Done",
    ]
    with (
        ModelServer(script) as server,
        Terminal(
            *served_by(server), "--no-sandbox", "--menu=full", cwd=tmp_path, rows=60
        ) as terminal,
    ):
        terminal.type("/mode auto\r")
        terminal.type("go\r")
        terminal.answer("no, both")
        terminal.shows(" tokens")
        shown = re.sub(r"  \d+ s", "", terminal.text)
        terminal.type("/rewind\r")
        terminal.answer("n")
        assert "[Diffs that are not shown: 1." in terminal.text and "\n-300\n" not in terminal.text
    assert (
        "\n☑ 看代码\n▸ Fix\n✗ $ seq 30; exit 2  Exit code 2\n  ... 20 earlier lines\n  21\n"
        in shown
    )
    assert "\n✗ $ seq 20000; exit 1  Exit code 1\n  ... many earlier lines\n" in shown
    assert "Created a.\n  @@ -0,0 +1 @@\n  +oak\n# delegate\n  ✓ read_file(path='a')" in shown
    assert "Which tree?\n1. oak\n2. elm\n" in shown
    assert "The user answered: no, both" in server.requests[-1]["messages"][-1]["content"]


def test_output_is_live_and_jobs_are_shown_until_they_end(tmp_path):
    def waits_for(name):
        return f"until [ -e {name} ]; do sleep 0.05; done"

    script = [
        call("run_command", command=f"echo $((6 * 7)); {waits_for('a')}"),
        call("run_command", command="exit 5", background=True),
        call("run_command", command=f"echo up; {waits_for('b')}; exit 4", background=True),
        call("run_command", command="echo up; sleep 600", background=True),
        "Started.",
    ]
    flags = "--no-sandbox", "--menu=full", "--mode=auto"
    with (
        ModelServer(script) as server,
        Terminal(*served_by(server), *flags, cwd=tmp_path, columns=120) as terminal,
    ):
        terminal.type("go\r")
        terminal.shows("\n  42\n")
        (tmp_path / "a").touch()
        terminal.shows("exit 4) is running.\nJob 3 (echo up; sleep 600) is running.\n>")
        assert "\n✗ $ exit 5 &" in terminal.text
        (tmp_path / "b").touch()
        terminal.shows("exit 4) ended with exit code 4.\nJob 3")
        terminal.type("\x04")
        terminal.shows("Job 3 (echo up; sleep 600) was stopped")
