"""The least that a durable agent loop must do, with nothing of ours: no events, policy or lease.

Each level adds one thing to the level before it:

0. It calls the model with aiohttp, encodes each message once, and calls the tool.
1. It streams the reply.
2. It runs the tool on another thread, so that a tool cannot hold up the other runs.
3. It commits a row to SQLite before and after each model call and each tool call.
4. It syncs the store before each tool call. Concurrent runs share a sync.
"""

import asyncio
import json
import os
import queue
import sqlite3
import threading

import aiohttp

STREAMS, THREAD, COMMITS, SYNCS = 1, 2, 3, 4


class Loop:
    def __init__(self, url, model, tools, level):
        self.url, self.level = f"{url}/chat/completions", level
        self.client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.tools = {tool.__name__: tool for tool in tools}
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
        menu = [
            {"type": "function", "function": {"name": n, "parameters": schema}} for n in self.tools
        ]
        self.head = json.dumps({"model": model, "stream": level >= STREAMS, "tools": menu})[:-1]
        self.jobs = queue.SimpleQueue()
        threading.Thread(target=self.work, daemon=True).start()
        self.db, self.is_synced = sqlite3.connect("log.db", isolation_level=None), True
        self.db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE log (row)"
        )
        self.wal = os.open("log.db-wal", os.O_RDWR)

    async def run(self):
        messages = [json.dumps({"role": "user", "content": "Go."})]
        while True:
            self.commit("asked")
            reply = await self.ask(f'{self.head}, "messages": [{",".join(messages)}]}}')
            messages.append(json.dumps(reply))
            self.commit(messages[-1])
            if not reply.get("tool_calls"):
                return reply["content"]
            for call in reply["tool_calls"]:
                self.commit("started")
                await self.sync()
                result = await self.call(**call["function"])
                message = {"role": "tool", "tool_call_id": call["id"], "content": result}
                messages.append(json.dumps(message))
                self.commit(messages[-1])

    async def ask(self, body):
        async with self.client.post(self.url, data=body.encode()) as response:
            text = await response.read()
        if self.level < STREAMS:
            return json.loads(text)["choices"][0]["message"]
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]
        return events[0]["choices"][0]["delta"]

    async def call(self, name, arguments):
        tool, arguments = self.tools[name], json.loads(arguments)
        if self.level < THREAD:
            return tool(**arguments)
        self.jobs.put((tool, arguments, done := asyncio.get_running_loop().create_future()))
        return await done

    def work(self):
        while True:
            tool, arguments, done = self.jobs.get()
            done.get_loop().call_soon_threadsafe(done.set_result, tool(**arguments))

    def commit(self, row):
        if self.level >= COMMITS:
            self.db.execute("INSERT INTO log VALUES (?)", (row,))
            self.is_synced = False

    async def sync(self):
        if self.level >= SYNCS:
            await asyncio.sleep(0)  # the other runs commit meanwhile
            if not self.is_synced:
                getattr(os, "fdatasync", os.fsync)(self.wal)
                self.is_synced = True
