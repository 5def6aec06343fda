"""A durable agent in one file, with only the standard library. docs/from-scratch.md explains it.

    python from_scratch.py LOG start TASK       begin a task, in a new log file
    python from_scratch.py LOG approve | deny   answer the question that is waiting
    python from_scratch.py LOG resolve RESULT   say that an interrupted call did have its effect
    python from_scratch.py LOG resume | show    go on after a crash, or print the log

Set LLM_BASE_URL, LLM_MODEL_ID and LLM_API_KEY for any OpenAI-compatible endpoint.
"""

import inspect
import json
import os
import signal
import sqlite3
import sys
import time
import urllib.request
from typing import Any, NoReturn

# 1. Tools are ordinary functions. To keep this file short, every argument is a string.


def look_up(order: str) -> str:
    """Say what an order cost, and whether it has arrived."""
    return f"Order {order} cost 12 euros, and was lost in the mail."


def refund(order: str) -> str:
    """Pay an order back."""
    with open("bank.txt", "a", encoding="utf-8") as bank:
        print(f"refund {order}", file=bank)
    print(f"The bank has paid order {order}.", flush=True)
    time.sleep(float(os.environ.get("BANK_DELAY", 0)))  # this gives you time to kill the process
    return "Refunded."


TOOLS = {"look_up": look_up, "refund": refund}
READ_ONLY = {"look_up"}  # these need no approval, and are safe to repeat


def describe(name: str) -> dict[str, Any]:
    """Describe a tool in the form that the model expects."""
    strings = {key: {"type": "string"} for key in inspect.signature(TOOLS[name]).parameters}
    schema = {"type": "object", "properties": strings, "required": list(strings)}
    function = {"name": name, "description": TOOLS[name].__doc__, "parameters": schema}
    return {"type": "function", "function": function}


# 2. The log is all that outlives the process. Events are added to it, and never changed.


class Log:
    def __init__(self, path: str) -> None:
        self.db = sqlite3.connect(path, timeout=0, isolation_level=None)
        self.db.executescript("""
            PRAGMA synchronous = FULL;        -- a write returns only when it is on the disk
            PRAGMA locking_mode = EXCLUSIVE;  -- no other process gets in until this one ends
            BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS events (step, type, data); COMMIT;
        """)
        self.step = 0  # every process counts its steps from the beginning

    def add(self, kind: str, data: Any = None, step: int | None = None) -> None:
        row = (step or self.step, kind, json.dumps(data))
        self.db.execute("INSERT INTO events VALUES (?, ?, ?)", row)

    def events(self) -> list[tuple[int, str, Any]]:
        rows = self.db.execute("SELECT * FROM events ORDER BY rowid")
        return [(step, kind, json.loads(data)) for step, kind, data in rows]

    def next_step(self, name: str) -> tuple[str, Any]:
        """Go to the next step, and return its latest event, which says how far it has come."""
        self.step += 1
        past = [(kind, data) for step, kind, data in self.events() if step == self.step]
        if not past:
            self.add("proposed", name)
            return "proposed", name
        if past[0] != ("proposed", name):
            sys.exit(f"Step {self.step} is {past[0][1]} in the log, but {name} in the code.")
        return past[-1]


# 3. A step looks in the log first. If it has finished before, it returns the same result at once.


def ask_model(log: Log, messages: list[dict[str, Any]]) -> Any:
    latest, reply = log.next_step("model")
    if latest == "finished":
        return reply
    tools = [describe(name) for name in TOOLS]
    body = {"model": os.environ["LLM_MODEL_ID"], "messages": messages, "tools": tools}
    key = os.environ.get("LLM_API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    url = os.environ["LLM_BASE_URL"].rstrip("/") + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        reply = json.load(response)["choices"][0]["message"]
    log.add("finished", reply)
    return reply


def call_tool(log: Log, name: str, arguments: str) -> str:
    call = f"{name}({arguments})"
    latest, data = log.next_step(call)
    if latest == "finished":
        return str(data)
    if latest == "denied":
        return "A person denied this call."
    if latest == "asked":
        raise Waiting(data)  # to resume is not to approve

    try:
        values = inspect.signature(TOOLS[name]).bind(**json.loads(arguments)).arguments
    except (KeyError, TypeError, ValueError) as error:
        log.add("finished", mistake := f"There is no such tool, or a wrong argument: {error}")
        return mistake

    if latest == "proposed" and name not in READ_ONLY:
        ask_person(log, f"May I run {call}? Say approve or deny.")
    if latest == "started" and name not in READ_ONLY:
        # An earlier process ended inside this call. The log cannot say if the effect happened.
        ask_person(log, f"The outcome of {call} is unknown. Say resolve, approve or deny.")

    log.add("started")  # this is on the disk BEFORE the effect, and it uses up the approval
    result = TOOLS[name](**values)
    log.add("finished", result)
    return result


# 4. A question ends the process. Another process stores the answer, perhaps days later.


class Waiting(Exception):
    """The run cannot go on until a person answers."""


def ask_person(log: Log, question: str) -> NoReturn:
    log.add("asked", question)
    raise Waiting(question)


def answer(log: Log, kind: str, result: str | None = None) -> None:
    step, latest, _ = log.events()[-1]
    if latest != "asked":
        sys.exit("No question is waiting. Say resume to go on.")
    log.add(kind, result, step)


# 5. The loop has no code for crashes. Each process runs it from the top, and so rebuilds messages.


def solve(log: Log, task: str) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
    for _ in range(20):
        reply = ask_model(log, messages)
        if not reply.get("tool_calls"):
            return str(reply["content"])
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = call_tool(log, call["function"]["name"], call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "The model gave no answer in 20 replies."


def main(path: str, *command: str) -> str:
    log = Log(path)
    match command, bool(log.events()):
        case ["start", task], False:
            log.add("task", task)
        case ["approve"], True:
            answer(log, "approved")
        case ["deny"], True:
            answer(log, "denied")
        case ["resolve", result], True:
            answer(log, "finished", result)
        case ["resume"], True:
            pass
        case ["show"], True:
            return "\n".join(f"{n} {kind} {data or ''}".strip() for n, kind, data in log.events())
        case _:
            sys.exit(f"Use start on a new log, and the other commands after that.\n\n{__doc__}")
    try:
        return solve(log, task=log.events()[0][2])
    except Waiting as question:
        return str(question)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not {"LLM_BASE_URL", "LLM_MODEL_ID"} <= os.environ.keys():
        sys.exit(__doc__)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the process at once, like kill -9
    try:
        print(main(*sys.argv[1:]))
    except (OSError, sqlite3.Error) as error:  # the model is out of reach, or the log is in use
        sys.exit(f"Stopped: {error}. Remove the cause, and then say resume.")
