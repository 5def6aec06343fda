"""`minimal-agents serve`, in a real process."""

import json
import re
import subprocess
import urllib.error
import urllib.request

from tests.support.command import COMMAND

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Served:
    def __init__(self, *flags, **options):
        self.flags, self.options, self.port = [str(flag) for flag in flags], options, "0"

    def line(self):
        return [*COMMAND, "serve", "--port", self.port, *self.flags]

    def __enter__(self):
        line = self.line()
        self.process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **self.options)
        said = ""
        while not (found := re.search(r"(http://\S+:(\d+))/#token=(\S+)", said)):
            said += (more := self.process.stderr.readline())
            assert more, said
        self.link, self.url, self.port, self.token = found[0], *found.groups()
        return self

    def __exit__(self, *_):
        self.process.kill()
        assert "Traceback" not in (said := self.process.communicate()[1]), said

    def restart(self):
        self.__exit__()
        self.__enter__()

    def open(self, path, body=None, timeout=60, **headers):
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            return _direct.open(urllib.request.Request(self.url + path, data, named), None, timeout)
        except urllib.error.HTTPError as refusal:
            return refusal

    def ask(self, path, body=None, **headers):
        with self.open(path, body, **headers) as reply:
            return reply.status, json.load(reply)

    def events(self, session, **headers):
        with self.open(f"/api/sessions/{session}/events", **headers) as reply:
            yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: "))
