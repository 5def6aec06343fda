import asyncio
import fcntl
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from minimal_agents.tools.builtin import command_tool
from minimal_agents.tools.builtin.shell.process import KEPT_BYTES, decode_output
from minimal_agents.tools.direct import DirectContext, run_directly
from tests.support.ordinary_user import as_ordinary_user
from tests.support.programs import require
from tests.support.scripts import call, results, scripted

# A child of the shell that holds a lock for as long as it lives.
HOLDER = "(flock 9; echo started; touch ready; sleep 60) 9>lock & "


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def boxed(root):
    require(not command_tool(root).confirm, "bubblewrap is missing or cannot start")
    return lambda **options: command_tool(root, **options)


def run(tool, command, **more):
    return run_directly(tool, {"command": command, **more}).text


def put(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def holder_ends(root):
    with (root / "lock").open() as lock:
        for _ in range(500):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                time.sleep(0.01)
    return False


def test_a_failing_command_is_a_normal_result(boxed, root):
    command = "cat; echo 你好 | tee made; echo bad >&2; exit 3"
    response = run_directly(boxed(), {"command": command})
    assert response.ok
    assert response.text == "Exit code 3\n你好\nbad"
    assert os.listdir(root) == ["made"]


def test_neighbours_home_state_and_keys_are_out_of_reach(boxed, root, tmp_path, monkeypatch):
    for name in ("neighbour/a", "home/a", "home/.local/share/a", "home/.cargo/credentials"):
        put(tmp_path / name, "s3cret")
    put(tmp_path / "home/.cargo/bin/greet", "#!/bin/sh\necho greeted", 0o755)
    put(tmp_path / "home/.local/bin/other", "")
    put(root / "state/a", "s3cret")
    put(root / ".env", "s3cret")
    on_path = [tmp_path / p for p in ("", "home", "home/.cargo/bin", "home/.local/bin")]
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, on_path), os.environ["PATH"]]))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(root / "state"))
    monkeypatch.setenv("ANY_NAME", "s3cret")
    text = run(boxed(), "greet; grep -r . ..; env; echo x > ../neighbour/a; echo x > state/a")
    assert "greeted" in text
    assert ".env:# This file is hidden" in text
    assert "s3cret" not in text
    assert (tmp_path / "neighbour/a").read_text() == (root / "state/a").read_text() == "s3cret"


def test_hidden_stays_hidden_under_a_toolchain(boxed, tmp_path, monkeypatch):
    secret = put(tmp_path / "kit/lib/token", "s3cret")
    put(tmp_path / "kit/lib/open", "public")
    put(tmp_path / "kit/bin/tool", "")
    (tmp_path / "alias").symlink_to("kit")
    monkeypatch.setenv("PATH", f"{tmp_path}/alias/bin:{os.environ['PATH']}")
    text = run(boxed(hidden=[secret]), "cat ../alias/lib/* ../kit/lib/*")
    assert text.count("public") == 2
    assert "s3cret" not in text


def test_renaming_a_parent_unmasks_nothing(boxed, root):
    put(root / "a/b/notes", "s3cret")
    tool = boxed(hidden=["a/b/notes"])
    run(tool, "mv a/b/notes n; ln a/b/notes l; mv a/b a/c; mv a z")
    assert "s3cret" not in run(tool, "grep -r . .")
    assert (root / "a/b/notes").read_text() == "s3cret"


def test_read_only_paths_cannot_be_written_replaced_or_created(boxed, root):
    kept = put(root / "agent/tools/a.py", "kept")
    tool = boxed(read_only=[root / "agent/tools", root / "agent/skills"])
    write = "mkdir -p agent/tools agent/skills; echo x | tee agent/tools/a.py agent/skills/b"
    assert "Read-only" in run(tool, f"mv agent old; rm -rf agent; {write}")
    assert kept.read_text() == "kept"
    assert os.listdir(root / "agent") == ["tools"]


def test_globs_hide_and_lock_files_for_a_command(boxed, root):
    kept = put(root / "app/[id]/page.tsx", "kept")
    put(root / "a.yml", "1234567")
    tool = boxed(read_only=["app/[id]/*.tsx"], hidden=["*.{yml,yaml}"])
    with pytest.warns(UserWarning, match="creating files"):
        output = run(tool, "cat a.yml; echo x > 'app/[id]/page.tsx'")
    assert "Read-only" in output and "1234567" not in output
    assert kept.read_text() == "kept"


async def test_a_missing_read_only_path_stays_reserved_when_commands_overlap(boxed, root):
    tool, tasks = boxed(read_only=["tools"]), {}
    for name in "ab":
        command = f"touch {name}; until [ -e {name}.go ]; do sleep .01; done; mkdir -p tools/x"
        tasks[name] = asyncio.create_task(tool.execute_call({"command": command}, DirectContext()))
        await asyncio.to_thread(wait_for, root / name)
    for name, task in tasks.items():
        put(root / f"{name}.go", "")
        assert "Read-only" in (await task).text


def test_git_reads_but_cannot_write_or_show_credentials(boxed, root):
    put(root / "a.txt", "one\n")
    setup = "git init -q; git add .; git -c user.name=t -c user.email=t@t.invalid commit -qm one"
    remote = "git remote add origin https://u:s3cret@example.invalid/r"
    subprocess.run(f"{setup}; {remote}", shell=True, cwd=root, check=True)
    (root / ".git/modules/part/objects").mkdir(parents=True)
    put(root / ".git/modules/part/config", "[remote]\nurl = s3cret")
    tool = boxed()
    text = run(tool, "echo two > a.txt; grep -r url .git; git status --short && git diff")
    assert text.startswith("Exit code 0") and " M a.txt" in text and "+two" in text
    assert "s3cret" not in text
    assert "Read-only" in run(tool, "mv .git old; touch .git/planted")
    assert not (root / ".git/planted").exists()


def test_the_projects_interpreter_and_the_running_one_work(boxed, root, tmp_path):
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv/cpython").symlink_to(sys.base_prefix)
    python = tmp_path / "uv/cpython/bin" / Path(sys.executable).resolve().name
    subprocess.run([python, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    put(root / "test_a.py", "def test_a(tmp_path): assert tmp_path.exists()")
    tool = boxed()
    assert run(tool, "python -c 'import sys, ssl; print(sys.prefix)'").endswith("project/.venv")
    assert "1 passed" in run(tool, f"{sys.executable} -m pytest -q")


def test_a_relinked_interpreter_exposes_nothing(boxed, tmp_path):
    put(tmp_path / "other/bin/python", "s3cret")
    tool = boxed()
    run(tool, f"mkdir -p .venv/bin; ln -s {tmp_path}/other/bin/python .venv/bin/python")
    assert "No such file" in run(tool, "cat .venv/bin/python")


@pytest.mark.parametrize("network", [False, True])
def test_the_network_is_reached_only_when_allowed(boxed, network):
    tool = boxed(network=network)
    with socket.create_server(("127.0.0.1", 0)) as server:
        text = run(tool, f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert (text == "Exit code 0") == network == tool.outbound


@pytest.mark.parametrize("sandbox", [True, False])
class TestNothingIsLeftRunning:
    def test_after_a_timeout(self, boxed, root, sandbox):
        response = run_directly(boxed(sandbox=sandbox), {"command": HOLDER + "wait", "timeout": 1})
        assert response.error_info["code"] == "timeout"
        assert "started" in response.text
        assert holder_ends(root)

    def test_after_the_shell_exits(self, boxed, root, sandbox):
        text = run(boxed(sandbox=sandbox), HOLDER + "until [ -e ready ]; do sleep .01; done")
        assert text == "Exit code 0\nstarted"
        assert holder_ends(root)

    async def test_after_cancelling(self, boxed, root, sandbox):
        call = boxed(sandbox=sandbox).execute_call({"command": HOLDER + "wait"}, DirectContext())
        task = asyncio.create_task(call)
        await asyncio.to_thread(wait_for, root / "ready")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert holder_ends(root)


def test_the_sandbox_dies_with_our_process(boxed, root):
    script = (
        "from minimal_agents.tools.builtin import command_tool\n"
        "from minimal_agents.tools.direct import run_directly\n"
        f"run_directly(command_tool({str(root)!r}), {{'command': {HOLDER + 'wait'!r}}})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        wait_for(root / "ready")
        process.kill()
    assert holder_ends(root)


def test_long_output_keeps_both_ends(boxed):
    text = run(boxed(), "echo first; seq 1000000; echo last")
    assert text.startswith("Exit code 0\nfirst") and text.endswith("last")
    assert "bytes left out" in text and len(text) < 2 * KEPT_BYTES + 100


@pytest.mark.parametrize(("installed", "reason"), [(False, "not installed"), (True, "blocked")])
def test_without_a_sandbox_every_command_asks(root, tmp_path, monkeypatch, installed, reason):
    put(root / "bin/bwrap", "#!/bin/sh\nexit 0", 0o755)  # a command could have written this one
    if installed:
        put(tmp_path / "bin/bwrap", "#!/bin/sh\necho blocked >&2; exit 1", 0o755)
    require(sys.platform == "linux", "needs Linux")
    monkeypatch.setenv("PATH", f"{root}/bin:{tmp_path}/bin")
    tool = command_tool(root)
    preview = tool.preview_call({"command": "ls\r"}, DirectContext())
    assert tool.confirm and tool.outbound
    assert preview.startswith("$ ls\\r\n") and reason in preview
    assert not command_tool(root, sandbox=False).confirm


@pytest.mark.parametrize("command", [" ", "a\0", "a" * 100_001], ids=["blank", "nul", "long"])
def test_an_impossible_command_is_refused(root, command):
    response = run_directly(command_tool(root), {"command": command})
    assert response.error_info["code"] == "invalid_input"


def test_output_may_mix_utf8_and_the_code_page():
    raw = "提交\n".encode() + "找不到文件\r\n".encode("cp936") + b"\xff"
    assert decode_output(raw, "cp936") == "提交\n找不到文件\n\ufffd\n[Encoding: cp936]"


@pytest.mark.parametrize(("folder", "mode"), [("sub", 311), ("sub", 644), (".", 311)])
def test_a_folder_that_cannot_be_searched_gives_no_secret_away(boxed, root, folder, mode):
    put(root / "sub/.env", "hunter2")
    program = f"""if True:
        from minimal_agents.tools.builtin import command_tool
        from minimal_agents.tools.direct import run_directly
        for command in ("chmod {mode} {folder}", "chmod 755 {folder}; cat sub/.env"):
            print(run_directly(command_tool("."), dict(command=command)).text)"""
    output = as_ordinary_user(program, root)
    (root / folder).chmod(0o755)
    assert output.startswith("Exit code 0\n")
    assert "hunter2" not in output


def test_a_command_approved_with_a_sandbox_does_not_run_without_one(boxed, root, monkeypatch):
    arguments, notes = {"command": "echo > ran"}, {}
    boxed().preview_call(arguments, DirectContext(notes))
    monkeypatch.setenv("PATH", "")
    assert "Nothing ran" in run_directly(command_tool(root), arguments, notes).text
    assert not (root / "ran").exists()
    assert "No sandbox" in command_tool(root).preview_call(arguments, DirectContext(notes))
    assert run_directly(command_tool(root), arguments, notes).text == "Exit code 0"


def test_a_rule_sees_the_command_whichever_argument_the_model_sends_first(root):
    put(root / "a", "")
    replies = [call("run_command", timeout=5, command="rm a"), "Done."]
    tools = [command_tool(root, sandbox=False)]
    agent, backend = scripted(replies, tools, mode="auto", deny=["run_command(rm *)"])
    agent.run("Go")
    assert "the rule deny" in results(backend)[0]["text"]
    assert (root / "a").exists()


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("ending", ["sleep 60", "kill -9 $$"])
async def test_a_command_that_was_cut_short_is_not_repeated_unasked(boxed, root, ending, sandbox):
    pay = call("run_command", command=f"echo paid >> ledger; {ending}", timeout=1)
    agent, _ = scripted([pay, pay], [boxed(sandbox=sandbox)], mode="auto")
    (asked,) = (await agent.session().send("Go")).pending
    assert (asked.kind, (root / "ledger").read_text()) == ("unknown_outcome", "paid\n")


def test_a_placeholder_goes_after_a_kill_but_not_while_it_is_in_use(boxed, root):
    program = """if True:
        from minimal_agents.tools.builtin import command_tool
        from minimal_agents.tools.direct import run_directly
        tool = command_tool(".", read_only=["agent/tools"])
        run_directly(tool, {"command": "touch ready; sleep 60"})"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=root) as first:
        wait_for(root / "ready")
        run(boxed(read_only=["agent/tools"]), "true")
        in_use = (root / "agent/tools").is_dir()
        first.kill()
    boxed()
    assert (in_use, os.listdir(root)) == (True, ["ready"])


BAR = r"printf '\rfetching %d' $(seq 30000); echo"
LEFT_OUT = "\n[{} lines overwritten after a carriage return are left out]"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (
            f"{BAR}; echo WARNING; {BAR}",
            "fetching 30000\nWARNING\nfetching 30000" + LEFT_OUT.format(59998),
        ),
        (r"printf '1/2\r2/2\r\033[K   \r'", "2/2" + LEFT_OUT.format(1)),
        (r"printf '\033[1;31mred\033[0m \033]8;;x\alink\033]8;;\a'", "red link"),
        (r"printf 'wait |\b/\b\342\240\213\bdone'", "wait done"),
        (r"printf 'a\r'; sleep 0.05; printf '\nb\r\r\n'", "a\nb"),
    ],
)
def test_output_reads_as_a_terminal_would_show_it(root, command, shown):
    assert run(command_tool(root, sandbox=False), command) == f"Exit code 0\n{shown}"


def test_a_command_with_a_network_gets_the_certificates_that_it_can_read(root, boxed, monkeypatch):
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/office.pem")
    monkeypatch.setenv("PIP_CERT", "/opt/office.pem")
    command = "echo $NODE_EXTRA_CA_CERTS,$PIP_CERT"
    assert run(command_tool(root, sandbox=False), command).endswith("office.pem,/opt/office.pem")
    assert run(boxed(network=True), command).endswith("/etc/ssl/certs/office.pem,")
    assert run(boxed(), command) == "Exit code 0\n,"
