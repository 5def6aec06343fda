"""A hand-written stdio server with the faults that real ones have. Its arguments choose them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

faults = sys.argv[1:]
names = json.loads(os.environ.get("TOOLS", '["answer", "die", "hang", "pids"]'))
hints = json.loads(os.environ.get("HINTS", "{}"))
pids = [os.getpid()]
if "noisy" in faults:
    print("Starting...", flush=True)
    sys.stderr.write("x" * 300_000)
if "stubborn" in faults:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "parent" in faults:
    pids.append(subprocess.Popen(["sleep", "100"]).pid)
if "meet" in faults:  # goes on only once another server has started too
    Path(f"{os.getpid()}.here").touch()
    while len(list(Path().glob("*.here"))) < 2:
        time.sleep(0.02)
if "mute" in faults:
    sys.stdin.read()


def page(cursor):
    listed, more = names, {}
    if "paged" in faults:
        listed, more = (names[:1], {"nextCursor": ""}) if cursor is None else (names[1:], {})
    if "circular" in faults or "endless" in faults:
        more = {"nextCursor": "a" + ((cursor or "") if "endless" in faults else "")}
    schema = {"type": "object"}
    tools = [{"name": n, "inputSchema": schema, "annotations": hints.get(n, {})} for n in listed]
    return {"tools": tools + json.loads(os.environ.get("RAW_TOOLS", "[]")), **more}


def call(name, arguments):
    if name == "die":
        with open("effects", "a") as effects:
            effects.write("x")
        print("out of cheese", file=sys.stderr, flush=True)
        os._exit(7)
    if name == "answer":
        return arguments
    if name == "variables":
        return {"content": [{"type": "text", "text": json.dumps(dict(os.environ))}]}
    text = json.dumps(pids) if name == "pids" else f"{os.environ.get('WHO')}:{name}"
    return {"content": [{"type": "text", "text": text}]}


for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params") or {}
    if "id" not in request or params.get("name") == "hang":
        continue
    reply = {"error": {"code": -32601, "message": "Method not found"}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "awkward", "version": "1"}}
        about["capabilities"] |= {"prompts": {}} if "boastful" in faults else {}
        reply = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif method == "tools/list":
        reply = {"result": page(params.get("cursor"))}
    elif method == "tools/call":
        reply = {"result": call(params["name"], params.get("arguments"))}
    elif "deaf" in faults and method != "server/discover":
        Path(method.replace("/", "-")).touch()
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
if "stubborn" in faults:
    time.sleep(100)
