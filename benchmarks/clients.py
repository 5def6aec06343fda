"""200 clients stream from `serve` at once, and each checks its own answer.

python benchmarks/clients.py
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
import time

from aiohttp import web
from openai import AsyncOpenAI

CLIENTS, PIECES = 200, 100


def answer_for(question):
    return [f"{question}:{number} " for number in range(PIECES)]


async def start_model():
    """It answers nobody until everybody has asked, so the streams really do overlap."""
    everybody = asyncio.Barrier(CLIENTS)

    async def complete(request):
        question = (await request.json())["messages"][-1]["content"]
        await everybody.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in answer_for(question):
            chunk = {"choices": [{"delta": {"content": piece}}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await asyncio.sleep(0.02)
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    await (runner := web.AppRunner(app)).setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


async def is_whole(client, question):
    messages = [{"role": "user", "content": question}]
    chunks = await client.chat.completions.create(model="agent", messages=messages, stream=True)
    pieces = [chunk.choices[0].delta.content or "" async for chunk in chunks]
    return "".join(pieces) == "".join(answer_for(question))


async def main(home):
    line = ["-m", "minimal_agents", "serve", "--port", "0", "--model", "fake"]
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, *line, "--base-url", await start_model()),
        env=os.environ | {"MINIMAL_AGENTS_HOME": home, "MINIMAL_AGENTS_TOKEN": "benchmark"},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        url = (await server.stderr.readline()).decode().split()[-1]
        client = AsyncOpenAI(base_url=f"{url}v1", api_key="benchmark", max_retries=0, timeout=120)
        began = time.perf_counter()
        whole = await asyncio.gather(*(is_whole(client, f"q{n}") for n in range(CLIENTS)))
        print(f"{sum(whole)} of {CLIENTS} answers whole, in {time.perf_counter() - began:.1f} s")
    finally:
        server.terminate()
        await server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
