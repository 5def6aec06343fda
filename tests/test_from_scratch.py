"""examples/from_scratch.py and its page, in real processes."""

import ast
import json
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from openai.types.chat import ChatCompletion

from tests.support.manual import ROOT, fenced, follow
from tests.support.model_server import ModelServer, Raw, error

PROGRAM, PAGE = ROOT / "examples/from_scratch.py", ROOT / "docs/from-scratch.md"
QUESTION = 'May I run refund({"order": "17"})? Say approve or deny.'
UNKNOWN = 'The outcome of refund({"order": "17"}) is unknown. Say resolve, approve or deny.'
PAID = "The bank has paid order 17."


def reply(text=None, *calls):
    message = {"role": "assistant", "content": text}
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message["tool_calls"] = [
            {"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    body = {"id": "r", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    ChatCompletion.model_validate(body)
    return Raw(body)


LOOK_UP, REFUND = ("look_up", '{"order": "17"}'), ("refund", '{"order": "17"}')
SCRIPT = [reply(None, LOOK_UP), reply(None, REFUND), reply("Order 17 is refunded.")]


class Shop:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.program = shutil.copy(PROGRAM, folder)

    def start(self, *command):
        line = [sys.executable, "-I", "-S", self.program, "17.db", *command]  # no site-packages
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(line, cwd=self.folder, text=True, **pipes)

    def say(self, *command, code=0):
        with self.start(*command) as process:
            printed = process.stdout.read().strip()
        assert (process.returncode, "Traceback" in printed) == (code, False), printed
        return printed

    def payments(self):
        bank = self.folder / "bank.txt"
        return len(bank.read_text().splitlines()) if bank.exists() else 0

    def results(self):
        return [m["content"] for m in self.model.requests[-1]["messages"] if m["role"] == "tool"]


@pytest.fixture
def open_shop(tmp_path, monkeypatch, request):
    def opened(script=SCRIPT):
        model = ModelServer(script).__enter__()
        request.addfinalizer(model.__exit__)
        for name, value in {"BASE_URL": model.url, "MODEL_ID": "m", "API_KEY": "k"}.items():
            monkeypatch.setenv(f"LLM_{name}", value)
        return Shop(tmp_path, model)

    return opened


def kill_inside_the_refund(shop, meanwhile=lambda: None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BANK_DELAY", "100")
        process = shop.start("approve")
    with process:
        try:
            assert process.stdout.readline().strip() == PAID
            meanwhile()
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


def test_it_is_short_and_has_only_the_standard_library():
    source = PROGRAM.read_text("utf-8")
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names
    assert len(source.splitlines()) < 200


def test_the_page_quotes_the_program_and_shows_what_it_prints(open_shop):
    shop, page = open_shop(), PAGE.read_text("utf-8")
    quotes = [block for language, block in fenced(page) if language == "python"]
    assert quotes and [quote for quote in quotes if quote not in PROGRAM.read_text("utf-8")] == []
    follow(page, shop.folder)
    assert (len(shop.model.requests), shop.payments()) == (3, 1)


def test_an_approval_outlives_the_process_and_finished_steps_are_not_repeated(open_shop):
    shop = open_shop()
    assert shop.say("start", "退款 17") == shop.say("resume") == QUESTION
    assert shop.payments() == 0
    assert shop.say("approve") == f"{PAID}\nOrder 17 is refunded."
    assert shop.say("resume") == "Order 17 is refunded."
    assert "No question is waiting" in shop.say("approve", code=1)
    assert "new log" in shop.say("start", "Another task", code=1)
    assert (len(shop.model.requests), shop.payments()) == (3, 1)
    second, third = (request["messages"] for request in shop.model.requests[1:])
    assert third[: len(second)] == second and third[0]["content"] == "退款 17"
    assert third[-1] == {"role": "tool", "tool_call_id": "c0", "content": "Refunded."}
    assert shop.model.paths[0] == "/v1/chat/completions"
    assert shop.model.headers[0]["Authorization"] == "Bearer k"
    offered = shop.model.requests[0]["tools"][1]["function"]
    assert (offered["name"], offered["parameters"]["required"]) == ("refund", ["order"])


@pytest.mark.parametrize(
    ("answer", "payments", "result"),
    [
        (["resolve", "It went through."], 1, "It went through."),
        (["deny"], 1, "A person denied this call."),
        (["approve"], 2, "Refunded."),
    ],
)
def test_after_a_kill_inside_the_effect_a_person_decides(open_shop, answer, payments, result):
    shop = open_shop()
    shop.say("start", "Refund order 17")
    kill_inside_the_refund(shop)
    assert "No question is waiting" in shop.say("approve", code=1)  # the approval is used up
    assert shop.say("resume") == shop.say("resume") == UNKNOWN
    assert shop.payments() == 1
    assert shop.say(*answer).endswith("Order 17 is refunded.")
    assert (shop.payments(), shop.results()[-1], len(shop.model.requests)) == (payments, result, 3)


def test_a_second_process_is_kept_out_of_the_log(open_shop):
    shop = open_shop()
    shop.say("start", "Refund order 17")

    def second_process():
        assert "database is locked" in shop.say("resume", code=1)

    kill_inside_the_refund(shop, second_process)


def test_after_a_kill_between_calls_it_just_goes_on(open_shop):
    asked = threading.Event()
    shop = open_shop([*SCRIPT[:2], lambda _: asked.set() or Raw(then="hang"), SCRIPT[2]])
    shop.say("start", "Refund order 17")
    with shop.start("approve") as process:
        arrived = asked.wait(60)
        process.kill()
    assert arrived and shop.say("resume") == "Order 17 is refunded."
    assert shop.payments() == 1 and shop.model.requests[2] == shop.model.requests[3]


def test_an_interrupted_read_runs_again_with_no_question(open_shop):
    shop = open_shop()
    source, line = PROGRAM.read_text("utf-8"), '    return f"Order {order} cost'
    killer = source.replace(line, f"    os.kill(os.getpid(), 9)\n{line}")
    (shop.folder / PROGRAM.name).write_text(killer, "utf-8")
    shop.say("start", "Refund order 17", code=-signal.SIGKILL)
    shutil.copy(PROGRAM, shop.folder)
    assert shop.say("resume") == QUESTION and "lost in the mail" in shop.results()[0]


def test_code_that_differs_from_the_log_is_stopped(open_shop):
    shop = open_shop()
    shop.say("start", "Refund order 17")
    line = "    for _ in range(20):\n"
    changed = f"    call_tool(log, 'refund', '{{}}')\n{line}"
    source = PROGRAM.read_text("utf-8").replace(line, changed)
    (shop.folder / PROGRAM.name).write_text(source, "utf-8")
    assert shop.say("resume", code=1) == "Step 1 is model in the log, but refund({}) in the code."


def test_a_wrong_call_goes_back_to_the_model_and_an_outage_can_be_resumed(open_shop):
    wrong = [("pay", "{}"), ("refund", "{"), ("refund", "[]"), ("refund", json.dumps({"id": 1}))]
    shop = open_shop([reply(None, *wrong), error(503, "Busy"), reply("I cannot.")])
    assert "503" in shop.say("start", "Refund order 17", code=1)
    assert (shop.say("resume"), shop.payments()) == ("I cannot.", 0)
    assert ["a wrong argument" in result for result in shop.results()] == [True] * 4
