"""The model's state after the fixed start of a prompt, kept on disk between processes.

On a CPU, reading the menu and examples takes far longer than answering. Only that fixed part is
saved, never a task or a result, so deleting a session leaves nothing of it here.
"""

import contextlib
import hashlib
import secrets
from itertools import takewhile

import msgspec

from ...contracts.messages import Message
from ...contracts.model import Model, Request
from ...threads import in_thread
from ..calling import as_sent
from .server import Server

_KEPT = 6  # each is about 100 MB


async def prime(server: Server, model: Model, request: Request, calling: str) -> None:
    """Leave the server holding this request's prefix: from disk, or by reading and saving it."""
    opening = takewhile(lambda message: message.role == "system", request.messages)
    prefix = as_sent(Request([*opening, Message("user", "")], request.tools), calling)
    file = server.path.stat()
    identity = (server.build, file.st_size, file.st_mtime_ns, prefix.messages, prefix.tools)
    name = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:32]
    if name in server.primed:
        return
    server.primed.add(name)
    if not await in_thread(_restore, server, name):
        await model.respond(
            Request(prefix.messages, prefix.tools, {"max_tokens": 1}), lambda _: None
        )
        await in_thread(_save, server, name)


def _restore(server: Server, name: str) -> bool:
    try:
        if (server.prefixes / name).exists():
            server.call("/slots/0?action=restore", {"filename": name})
            (server.prefixes / name).touch()
            return True
    except OSError:  # a damaged file only costs the time that it would have saved
        pass
    return False


def _save(server: Server, name: str) -> None:
    partial = server.prefixes / f"{secrets.token_hex(8)}.partial"
    with contextlib.suppress(OSError):  # so does a full or read-only disk
        server.prefixes.mkdir(0o700, parents=True, exist_ok=True)
        try:
            server.call("/slots/0?action=save", {"filename": partial.name})
            partial.replace(server.prefixes / name)
        finally:
            partial.unlink(missing_ok=True)
        for old in sorted(server.prefixes.iterdir(), key=lambda file: file.stat().st_mtime)[
            :-_KEPT
        ]:
            old.unlink()
