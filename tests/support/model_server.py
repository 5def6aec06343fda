"""A real Chat Completions server on loopback that plays a script.

    with ModelServer([{"tool_calls": [{"name": "add", "arguments": {"a": 1}}]}, "Done"]) as server:
        connect("any-name", base_url=server.url)

A reply is a string, a dict ("content", "tool_calls", "reasoning", "usage", "finish_reason"), a
`Raw`, or a function of the request body that returns one. A function in place of the list answers
every request.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


@dataclass
class Raw:
    """An exact answer. The body is bytes, a dict to send as JSON, or an iterable of chunks."""

    body: bytes | dict | Iterable[bytes] = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "end"  # or "drop" the connection, or "hang" until the server stops


def event(data):
    return b"data: %b\n\n" % json.dumps(data, ensure_ascii=False).encode()


def chunk(delta=None, finish_reason=None, **fields):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish_reason}
    head = {"id": "r1", "object": "chat.completion.chunk", "created": 0, "model": "scripted-1"}
    return event({**head, "choices": [choice], **fields})


def events(reply, turn=1):
    """The stream that a well-behaved server sends for a scripted reply."""
    reply = {"content": reply} if isinstance(reply, str) else reply
    stream = [chunk({"role": "assistant", "content": ""})]
    stream += [chunk({"reasoning_content": piece}) for piece in _halves(reply.get("reasoning"))]
    stream += [chunk({"content": piece}) for piece in _halves(reply.get("content"))]
    calls = reply.get("tool_calls") or []
    for index, call in enumerate(calls):
        arguments = call.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        opening = {"id": call.get("id", f"call_{turn}_{index}"), "type": "function"}
        entries = [{**opening, "function": {"name": call["name"], "arguments": ""}}]
        entries += [{"function": {"arguments": piece}} for piece in _halves(text)]
        stream += [chunk({"tool_calls": [{"index": index, **entry}]}) for entry in entries]
    stream.append(chunk({}, reply.get("finish_reason", "tool_calls" if calls else "stop")))
    usage = reply.get("usage", {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15})
    return [*stream, chunk(choices=[], usage=usage), DONE]


def cut(reply):
    """A scripted reply whose connection drops before its last piece of text or arguments."""
    return Raw(events(reply)[:-4], then="drop")


def error(status, message, headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


def _halves(text):
    middle = len(text or "") // 2
    return [piece for piece in (text[:middle], text[middle:]) if piece] if text else []


class ModelServer:
    """Keeps each request's decoded body in `requests`, beside `headers` and `paths`.

    `pages` maps other paths, such as /props, to their answers. Visits are kept in `visited`.
    """

    def __init__(self, replies, pages=None, tls=None):
        self.pages, self.visited = pages or {}, []
        self.requests, self.headers, self.paths = [], [], []
        self.connections = []
        self._replies = replies if callable(replies) else list(replies)
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.script = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, path, headers, body):
        if body is None or path in self.pages:
            self.visited.append(path)
            page = self.pages.get(path, error(404, "No such page"))
            return page if isinstance(page, Raw) else Raw(page)
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            self.paths.append(path)
            turn = len(self.requests)
        if not callable(self._replies) and turn > len(self._replies):
            return error(400, f"The test server has no reply for request {turn}")
        reply = self._replies if callable(self._replies) else self._replies[turn - 1]
        reply = reply(body) if callable(reply) else reply
        return reply if isinstance(reply, Raw) else Raw(b"".join(events(reply, turn)))


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.script.connections.append(self.connection)
        with contextlib.suppress(ConnectionError):  # clients hang up on purpose
            super().handle()

    def do_POST(self):
        script = self.server.script
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        raw = script._answer(self.path, self.headers, body)
        is_json = isinstance(raw.body, dict)
        content = json.dumps(raw.body).encode() if is_json else raw.body
        kind = "application/json" if is_json else "text/event-stream"
        self.send_response(raw.status)
        headers = {"Content-Type": kind, "Transfer-Encoding": "chunked", **raw.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in filter(None, [content] if isinstance(content, bytes) else content):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if raw.then == "hang":
            script._stopped.wait()
        if raw.then == "end":
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.close_connection = True

    do_GET = do_POST

    def log_message(self, *_):
        pass
