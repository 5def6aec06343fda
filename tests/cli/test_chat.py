import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.cli.chat.markdown import settled
from tests.support.command import command, served_by
from tests.support.model_server import ModelServer
from tests.support.obedient import Obedient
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
        assert re.search(r"(?m)^✓ calculator\(expression='2\+3'\) .* s  2\+3 = 5.0$", terminal.text)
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
        terminal.shows("allow write_file(path=out.txt)")
        assert "\n+oak\n" in terminal.text
        terminal.type("n 换一个\r", "(a)lways:")
        terminal.shows("Their reason: 换一个")
        terminal.type("write elm\r")
        terminal.type("y\r", "(a)lways:")
        terminal.shows("Got: Created out.txt")
        terminal.type("/rewind\r")
        terminal.type("y\r", "(n)o:")
        terminal.shows("Rewound.")
        assert not (tmp_path / "out.txt").exists()

        terminal.type("run echo a && echo b*\r")
        terminal.shows("allow run_command(command=echo a),\nrun_command(command=echo b\\*)")
        terminal.type("a\r", "(a)lways:")
        terminal.type("/reload\r")
        terminal.type("run echo a\r")
        terminal.type("run echo bad\r")
        terminal.shows("allow run_command(command=echo bad)")
        terminal.process.sendintr()
        terminal.shows("nothing was approved")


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
    assert text[: settled(text)].count("```") % 2 == 0
