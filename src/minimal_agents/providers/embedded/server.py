"""A llama.cpp server on loopback, started once for each model file."""

import atexit
import json
import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

from ...contracts.errors import ConfigError, ModelError
from ...contracts.text import keep_secret

WINDOW = 8192

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """Every method blocks."""

    def __init__(self, source: str, path: Path, prefixes: Path) -> None:
        _check_gguf(path)
        self.source, self.path, self.prefixes = source, path, prefixes
        self.primed: set[str] = set()  # the prompt prefixes that it has read or restored
        self.key = secrets.token_urlsafe(24)
        keep_secret(self.key)
        self.url = self._start()
        properties = self.call("/props")
        self.window: int = properties["default_generation_settings"]["n_ctx"]
        self.shows_tools = bool(properties["chat_template_caps"].get("supports_tools"))
        self.build: str = properties.get("build_info", "")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        with _direct.open(urllib.request.Request(self.url + route, data, headers)) as reply:
            return json.load(reply)

    def stop(self) -> None:
        with self._process:  # which closes the pipes and waits
            self._process.kill()

    def _start(self) -> str:
        settings = {
            "path": str(self.path),
            "threads": _threads(),
            "hostnames": ["127.0.0.1"],
            "api_keys": [self.key],
            "slot_save_path": f"{self.prefixes}{os.sep}",
            "n_ctx": WINDOW,
            "cache_ram_mib": 1024,  # for the prompts of other conversations; the default is 8 GB
            "enable_reasoning": 0,  # minutes of thinking for each step, on a CPU
            "ui": False,
            "verbosity": 1,  # errors only
            "warmup": False,
        }
        with tempfile.TemporaryFile() as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("serve.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Threads that spin while they wait collapse beside any other busy process.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
                # Ctrl-C cancels a run. The model stays loaded for the next one.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            atexit.register(self.stop)
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(settings).encode() + b"\n")
            process.stdin.flush()
            if address := process.stdout.readline().decode().strip():
                return address
            code = process.wait()
            log.seek(0)
            complaint = log.read().decode(errors="replace").strip().partition("\n")[0]
        cause = complaint.rpartition("error loading model: ")[2] or f"exit code {code}"
        raise ModelError(
            f"llama.cpp cannot load {self.path} ({cause:.200}): "
            "fetch the file again if it is damaged, or choose another model.",
            "unusable",
        )


def _check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}): check its rights.") from error
    if magic != b"GGUF":
        raise ConfigError(f"{path} is not a GGUF file: give one that is, or a hub repository.")


def _threads() -> int:
    """llama.cpp's own choice (-1) is one thread a physical core, which halves a small VM."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return usable if usable <= 4 else -1
