"""What the person types in a chat, at any moment, in a real pseudo-terminal."""

import json
import threading

import pytest

from minimal_agents.cli.chat.attachments import Attachments, as_mention
from minimal_agents.permission.policy import Policy
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.support.command import command, served_by
from tests.support.model_server import ModelServer, Raw, events
from tests.support.obedient import Obedient
from tests.support.scripts import call, calls
from tests.support.terminal import Terminal

PNG = b"\x89PNG\r\n\x1a\n"
WRITE = call("write_file", path="out.txt", content="oak\n")


class Held:
    """A reply that the server holds back until the test releases it."""

    def __init__(self, reply):
        self.reply, self.asked, self.released = reply, threading.Event(), threading.Event()

    def __call__(self, body):
        self.asked.set()
        self.released.wait(60)
        return Raw(events(self.reply))


def last_message(server):
    return server.requests[-1]["messages"][-1]["content"]


def test_typing_steers_a_turn_and_never_answers_a_question(tmp_path):
    first, second, third, fourth = (Held(WRITE) for _ in range(4))
    script = [first, "Steered.", second, "Withdrawn.", third, "Written.", fourth, "Next."]
    with (
        ModelServer(script) as server,
        Terminal(*served_by(server), cwd=tmp_path, rows=70, columns=40) as terminal,
    ):
        terminal.type("go\r")
        terminal.until(first.asked.is_set)
        terminal.press("改用 elm\r/mode\r")
        terminal.shows("↳ 改用 elm\n↳ /mode")
        first.released.set()
        terminal.shows("The mode is ask")
        assert "> 改用 elm\nSteered." in terminal.text and last_message(server) == "改用 elm"

        terminal.type("go\r")
        terminal.until(second.asked.is_set)
        terminal.press("y")
        second.released.set()
        terminal.shows("Tab puts it")
        terminal.press("\r")
        terminal.shows("Answer again.")
        terminal.answer("yes, but call it elm")
        terminal.shows("Withdrawn.")
        assert last_message(server) == "yes, but call it elm"
        assert not (tmp_path / "out.txt").exists()

        terminal.type("go\r")
        terminal.until(third.asked.is_set)
        terminal.press("half a thought")
        third.released.set()
        terminal.shows("Tab puts it")
        terminal.press("\t")
        terminal.answer("y")
        terminal.shows("Written.")
        assert (tmp_path / "out.txt").read_text() == "oak\n"
        terminal.type("\r", "> half a thought")

        terminal.until(fourth.asked.is_set)
        terminal.press("\x1b[200~one\r二\x1b[201~\r")
        terminal.shows("↳ one 二")
        terminal.press("\x1b")
        terminal.shows("Stopped.\n> one\n  二\nNext.")
        assert last_message(server).endswith("one\n二")
        fourth.released.set()


def test_a_terminal_with_no_editor_also_keeps_text_from_before_a_question(tmp_path):
    held = Held(WRITE)
    with (
        ModelServer([held, "Heard."]) as server,
        Terminal(*served_by(server), cwd=tmp_path, TERM="dumb") as terminal,
    ):
        terminal.type("go\r")
        terminal.until(held.asked.is_set)
        terminal.press("no, use elm")
        held.released.set()
        terminal.shows("Heard.")
    assert last_message(server) == "no, use elm"


def test_own_commands_files_and_pictures_join_the_next_message(tmp_path, tmp_path_factory):
    (tmp_path / "笔记.txt").write_text("buy string\n")
    (picture := tmp_path_factory.mktemp("desktop") / "a shot.png").write_bytes(PNG)
    with (
        ModelServer(["Seen.", "Again."]) as server,
        Terminal(*served_by(server), cwd=tmp_path) as terminal,
    ):
        terminal.type("!echo $((6 * 7)); exit 3\r")
        terminal.shows("42\nExit code 3.")
        terminal.type("!echo $((7 * 7)); sleep 100\r")
        terminal.shows("\n49\n")
        terminal.press("\x1b")
        terminal.type("看@笔")
        terminal.shows(" 笔记.txt")
        terminal.press("\t")
        terminal.press(f"\x1b[200~'{picture}'\x1b[201~\r")
        terminal.shows("Seen.")
        text, image = last_message(server)
        assert "buy string" in text["text"] and "\n42\nExit code 3." in text["text"]
        assert text["text"].endswith("\n49\nStopped.")
        assert image["image_url"]["url"].startswith("data:image/png;base64,")
        terminal.type("more\r")
        terminal.shows("Again.")
        assert last_message(server) == "more"


def test_piped_text_runs_no_command_attaches_no_file_and_changes_no_mode(tmp_path):
    (tmp_path / "a.txt").write_text("private")
    with ModelServer(Obedient()) as server:
        lines = "!touch made\nread @a.txt\n/mode auto\nwrite x\n"
        done = command("chat", *served_by(server), input=lines, cwd=tmp_path)
    assert done.returncode == 3 and [path.name for path in tmp_path.glob("[mo]*")] == []
    assert "private" not in json.dumps(server.requests)


@pytest.fixture
def files(tmp_path):
    root = tmp_path / "project"
    (root / "src").mkdir(parents=True)
    for name in ("src/a.py", "src/a b.py", ".env", "secret.png", "denied.txt", "../outside.txt"):
        (root / name).write_bytes(PNG if name.endswith(".png") else f"in {name}".encode())
    (root / "link.png").symlink_to("secret.png")
    (tmp_path / "alias").symlink_to(root)
    (added := tmp_path / "added").mkdir()
    (added / "b.py").write_text("in added")
    (added / "secret.png").write_bytes(PNG)
    return Attachments(root, ["secret.*"], [added])


@pytest.mark.parametrize(
    ("message", "attached"),
    [
        ("see @src/a.py.", "in src/a.py"),
        ("看@src/a.py的内容", "in src/a.py"),
        ('(@"src/a b.py")', "in src/a b.py"),
        ("@../added/b.py", "in added"),
        ("what is in @src?", "src/a b.py\nsrc/a.py"),
    ],
)
def test_a_mention_attaches_what_it_names(files, message, attached):
    assert attached in files.read(message, Policy()).text


def test_what_only_looks_like_a_mention_attaches_nothing(files):
    assert files.read("@property me@src @src/a.pyc @srcs", Policy()) == ("", [], [])
    assert as_mention("/no/such.png") == ""


HIDDEN = ".env", "secret.png", "link.png", "../alias/secret.png", "../added/secret.png"


@pytest.mark.parametrize("path", [*HIDDEN, "denied.txt", "../outside.txt"])
def test_what_the_tools_may_not_read_is_not_attached(files, path):
    text, images, (note,) = files.read(f"@{path}", Policy.read("ask", [], [], "read_file(denied*)"))
    assert (text, images) == ("", []) and note.startswith("Not attached: ")


def test_completion_offers_no_hidden_file(files):
    assert files.matching("") == ["denied.txt", "src/", "src/a b.py", "src/a.py"]


def test_a_call_that_a_message_skips_is_not_shown_as_a_failure(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    flags = "--no-sandbox", "--mode=auto", "--store=s.db", "--session=s"
    waits = call("run_command", command="touch begun; until [ -e go ]; do sleep 0.05; done")
    with (
        ModelServer([calls(waits, WRITE), "Steered."]) as server,
        Terminal(*served_by(server), *flags, cwd=tmp_path) as terminal,
    ):
        terminal.type("go\r")
        terminal.until((tmp_path / "begun").exists)
        terminal.press("stop\r")
        terminal.shows("↳ stop")
        terminal.until(lambda: store.inbox("s"))
        (tmp_path / "go").touch()
        terminal.shows("Steered.")
        assert "- write_file(path='out.txt')  skipped, because of your message" in terminal.text
        assert "✗" not in terminal.text
