"""A tiny random Llama, and a hub on loopback that serves it."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from tests.support.programs import require

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


@pytest.fixture(scope="session")
def tiny_llama():
    require(find_spec("xllamacpp"), "the local extra is not installed")
    import numpy as np
    from gguf.vocab import bytes_to_unicode

    vocabulary = ["<end>", *bytes_to_unicode().values(), "ab"]
    shapes = {"embed_tokens": (len(vocabulary), 64), "norm": (64,)}
    shapes |= {f"layers.0.self_attn.{part}_proj": (64, 64) for part in "qkvo"}
    shapes |= {f"layers.0.mlp.{part}_proj": (64, 64) for part in ("gate", "up", "down")}
    shapes |= {f"layers.0.{part}_layernorm": (64,) for part in ("input", "post_attention")}
    header, numbers = {}, b""
    for name, shape in shapes.items():
        data = np.random.default_rng(0).normal(size=shape).astype("<f2").tobytes()
        span = [len(numbers), len(numbers) + len(data)]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": span}
        numbers += data
    head = json.dumps(header).encode()
    descriptions = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(vocabulary),
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        "tokenizer.json": {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "added_tokens": [{"id": 0, "content": "<end>", "special": True}],
            "model": {"vocab": {t: i for i, t in enumerate(vocabulary)}, "merges": ["a b"]},
        },
        "tokenizer_config.json": {"chat_template": TEMPLATE},
    }
    files = {name: json.dumps(value).encode() for name, value in descriptions.items()}
    return files | {"model.safetensors": len(head).to_bytes(8, "little") + head + numbers}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files = self.server.repositories.get("/".join(parts[:2]))
        if files is None:
            body = b""
        elif parts[2] == "tree":
            entries = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in files]
            body = json.dumps(entries).encode()
        else:
            body = files["/".join(parts[4:])]
        self.send_response(403 if files is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories, server.requests = {"test/tiny": dict(tiny_llama)}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    """Starts a program with empty caches. The hub's client reads its settings on import."""
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "MINIMAL_AGENTS_CACHE": str(tmp_path / "cache"),
    }
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings

    def start(program, *arguments):
        command = [sys.executable, "-c", program, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    return start
