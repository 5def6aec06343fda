"""Real PostgreSQL, PgBouncer and Temporal servers on loopback, which a test may restart."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg

from tests.support.programs import require

NOBODY = 65534


def until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


class _Service:
    crash = signal.SIGKILL

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="service-"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.prepare()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        log = self.folder / "log"
        with log.open("a") as out:
            self.process = subprocess.Popen(self.line, stdout=out, stderr=out, **self.options)
        until(lambda: self.process.poll() is not None or self.is_up())
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        self.process.send_signal(self.crash)
        self.process.wait()


class Postgres(_Service):
    crash = signal.SIGQUIT  # it stops at once, and recovers from its log at the next start

    def prepare(self):
        initdb = Path(require(shutil.which("initdb"), "PostgreSQL is missing")).resolve()
        self.options, wrapper = {"cwd": self.folder}, []
        if os.geteuid() == 0:  # which it refuses to run as
            if all(folder.stat().st_mode & 1 for folder in initdb.parents):
                os.chown(self.folder, NOBODY, NOBODY)
                self.options["user"] = NOBODY
            else:
                wrapper = ["unshare", f"--map-user={NOBODY}"]
        made = [
            initdb,
            "-D",
            "data",
            "-U",
            "test",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
        ]
        subprocess.run([*wrapper, *made], check=True, stdout=subprocess.DEVNULL, **self.options)
        self.line = [*wrapper, initdb.with_name("postgres"), "-D", "data", "-F", "-k", ""]
        self.line += ["-h", "127.0.0.1", "-p", str(self.port), "-N", "200"]
        self.url = f"postgresql://test:hunter2@127.0.0.1:{self.port}"

    def is_up(self):
        try:
            psycopg.connect(f"{self.url}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"


class PgBouncer(_Service):
    """Transaction pooling in front of a server. Clients take turns on two connections."""

    def __init__(self, postgres):
        self.postgres = postgres

    def prepare(self):
        program = require(shutil.which("pgbouncer"), "PgBouncer is missing")
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )
        self.line, self.options = [program, "pgbouncer.ini"], {"cwd": self.folder}
        if os.geteuid() == 0:  # which it refuses to run as
            os.chown(self.folder, NOBODY, NOBODY)
            self.options["user"] = NOBODY
        self.url = f"postgresql://test@127.0.0.1:{self.port}"

    is_up = Postgres.is_up


class Temporal(_Service):
    def prepare(self):
        self.program = require(shutil.which("temporal"), "Temporal's command is missing")
        self.address = f"127.0.0.1:{self.port}"
        self.options = {"env": os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}}
        self.line = [self.program, "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        self.line += ["--port", str(self.port), "--db-filename", self.folder / "temporal.db"]

    def is_up(self):
        check = [self.program, "operator", "namespace", "describe", "-n", "default"]
        check += ["--address", self.address]
        return not subprocess.run(check, capture_output=True, **self.options).returncode
