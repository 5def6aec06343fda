"""Sessions a second on PostgreSQL, with one and two workers: python benchmarks/postgres.py

It starts a server of its own on loopback, with fsync on. The sessions are queued first, and the
clock runs from the start of `agent.work()` to the end of the last run. It needs Linux, `initdb`
and the test dependencies.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import model_server
import psycopg
from steps import make_tools

from minimal_agents import HelloAgentsLLM, MinimalAgent
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.commands import Start
from minimal_agents.stores.postgres.pool import Pool

sys.path.append(str(Path(__file__).resolve().parent.parent))

from tests.support.services import Postgres

SESSIONS, STEPS = 800, 5
MODELS = {"at once": f"steps-{STEPS}", "after 1 s": f"steps-{STEPS}-slow"}
DONE = "SELECT count(*) FROM minimal_agents.sessions WHERE status = 'done' AND writer IS NULL"
RESULTS = "SELECT count(*) FROM minimal_agents.events WHERE event::json->>'type' = 'tool_finished'"


class DurablePostgres(Postgres):
    def prepare(self):
        super().prepare()
        self.line.remove("-F")  # the tests turn fsync off

    def cpu_seconds(self):
        """Of the server's processes, those that have ended included."""
        pid = self.process.pid
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if pid in (int(stat.parent.name), int(fields[1])):
                    ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")


def make_agent(url, model, store):
    llm = HelloAgentsLLM(model, base_url=url)
    return MinimalAgent("benchmark", llm, tools=make_tools(None), store=store)


async def work(url, model, store):
    """Work from one line of input to the next. Then print the CPU seconds and the statements."""
    await make_agent(url, "steps-1", None).session().send("Go.")  # for the imports
    agent, statements, run = make_agent(url, model, store), [], Pool.run

    def counted(*args, **values):
        rows = run(*args, **values)
        statements.append(args[1])
        return rows

    Pool.run = counted
    print("ready", flush=True)
    input()
    began, working = time.process_time(), asyncio.create_task(agent.work())
    await asyncio.to_thread(input)
    print(time.process_time() - began, len(statements), flush=True)
    working.cancel()


async def queue(agent):
    for _ in range(SESSIONS):  # `session.start` would also begin the work in this process
        await runner_of(agent.session()).post(Start("Go."), steer=False)


def tell(workers):
    for worker in workers:
        print(file=worker.stdin, flush=True)


def measure(postgres, url, model, count):
    """Sessions a second, and for one session: CPU ms of the workers and the server, statements."""
    store = postgres.new_database()
    asyncio.run(queue(make_agent(url, model, store)))
    with contextlib.ExitStack() as stack:
        db = stack.enter_context(psycopg.connect(store, autocommit=True))
        line, pipe = [sys.executable, __file__, url, model, store], subprocess.PIPE
        workers = [subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True) for _ in range(count)]
        for worker in workers:
            assert stack.enter_context(worker).stdout.readline() == "ready\n"
        began, server = time.perf_counter(), postgres.cpu_seconds()
        tell(workers)
        while db.execute(DONE).fetchone()[0] < SESSIONS:
            assert time.perf_counter() - began < 300, "some sessions did not end"
            time.sleep(0.1)
        seconds, server = time.perf_counter() - began, postgres.cpu_seconds() - server
        tell(workers)
        figures = [map(float, worker.stdout.readline().split()) for worker in workers]
        cpu, statements = map(sum, zip(*figures, strict=True))
        assert db.execute(RESULTS).fetchone()[0] == SESSIONS * STEPS
    each = (figure / SESSIONS for figure in (cpu * 1000, server * 1000, statements))
    return SESSIONS / seconds, *each, (cpu + server) / seconds


def main():
    heads = ["The model answers", "Workers", "Sessions a second", "Workers' CPU ms a session"]
    heads += ["PostgreSQL's CPU ms a session", "Statements a session", "Cores in use"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    with model_server.running() as url, DurablePostgres() as postgres:
        for label, model in MODELS.items():
            for count in (1, 2):
                figures = " | ".join(f"{f:.1f}" for f in measure(postgres, url, model, count))
                print(f"| {label} | {count} | {figures} |", flush=True)


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:])) if sys.argv[1:] else main()
