"""A fast fake Chat Completions server, in a process of its own so that its CPU is not counted.

The model "steps-N" calls a tool until the request holds N tool results, and then answers.
"steps-N-slow" does the same, and takes a second for each reply.
"""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys

TOOLS = 10
_RESULT = re.compile(rb'"role": ?"tool"')
_MODEL = re.compile(rb'"steps-(\d+)(-slow)?"')
_STREAM = re.compile(rb'"stream": ?true')


def reply(body):
    done = len(_RESULT.findall(body))
    if done >= int(_MODEL.search(body)[1]):
        message, finish = {"role": "assistant", "content": "All done."}, "stop"
    else:
        function = {"name": f"tool_{done % TOOLS}", "arguments": json.dumps({"n": done})}
        call = {"index": 0, "id": f"call_{done}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    head = {"id": f"reply_{done}", "created": 1, "model": "fake"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    if not _STREAM.search(body):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return "application/json", json.dumps(whole)
    chunks = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": usage},
    ]
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return "text/event-stream", "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


@contextlib.contextmanager
def running():
    """Start the server, and give its base URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def main():
    from aiohttp import web

    async def complete(request):
        body = await request.read()
        if _MODEL.search(body)[2]:
            await asyncio.sleep(1)
        kind, text = reply(body)
        return web.Response(text=text, content_type=kind)

    app = web.Application(client_max_size=1 << 28)
    app.router.add_post("/v1/chat/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(app, sock=listener, print=None, backlog=1024)


if __name__ == "__main__":
    main()
