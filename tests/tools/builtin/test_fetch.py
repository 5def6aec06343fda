import asyncio
import gzip
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.tools import ToolError
from minimal_agents.tools.builtin import fetch_tool
from minimal_agents.tools.builtin.web.allow_list import AllowList
from minimal_agents.tools.direct import DirectContext


@pytest.fixture
async def site(monkeypatch):
    """A loopback server, and sockets that can reach nothing else even if the guard is broken."""
    site = SimpleNamespace(reply={"text": "hello"}, hits=0, lookups=[], stray=[], stall=None)

    async def answer(request):
        site.hits += 1
        if site.stall:
            await site.stall.wait()
        if to := request.query.get("to"):
            return web.Response(status=302, headers={"Location": to})
        return web.Response(**site.reply)

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    own, connect = runner.addresses[0], socket.socket.connect

    def refuse(*target, **_):
        site.stray.append(target)
        raise OSError("outside the test")

    async def fetch(path="", allow=("kites.test", "127.0.0.1"), at=("127.0.0.1",), **limits):
        async def resolve(host):
            site.lookups.append(host)
            return ["192.0.2.1"] if host.startswith("inner.") else at

        url = f"http://{allow[0]}:{own[1]}/{path}"
        made = fetch_tool(allow, resolve=resolve, **limits)
        return await made.execute_call({"url": url}, DirectContext())

    monkeypatch.setattr(
        socket.socket, "connect", lambda s, a: (connect if a == own else refuse)(s, a)
    )
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    if hasattr(loop := asyncio.get_running_loop(), "_proactor"):  # Windows connects another way
        start = loop.sock_connect
        monkeypatch.setattr(
            loop, "sock_connect", lambda s, a: (start if a == own else refuse)(s, a)
        )
    site.fetch = fetch
    yield site
    await runner.cleanup()
    assert site.stray == []


async def test_a_gbk_page_becomes_readable_text_after_one_lookup(site):
    page = (
        "<meta charset=gb2312><title>风筝</title><script>x()</script><p>A &amp;\n <b>B</b> "
        "<a href='https://kites.test/a'>镕</a><table><tr><td>1<td>2</table><pre>if x:\n  y</pre>"
    )
    headers = {"Content-Type": "text/html", "Content-Encoding": "gzip"}
    site.reply = {"body": gzip.compress(page.encode("gbk")), "headers": headers}
    assert (await site.fetch()).text == (
        "风筝\n\nA & **B** [镕](https://kites.test/a)\n\n|  |  |\n| --- | --- |\n| 1 | 2 |\n\n"
        "```\nif x:\n  y\n```\n[Encoding: gb18030]"
    )
    assert site.lookups == ["kites.test"]


@pytest.mark.parametrize(
    ("page", "wanted"),
    [
        ("<table><tr><th>Q1<th>Q2<tr><td><td>7</table>", "| Q1 | Q2 |\n| --- | --- |\n|  | 7 |"),
        ("<ol start=3><li>mix<li>bake</ol>", "3. mix\n4. bake"),
        ("<nav>menu</nav><p>a_b * <a href=#top>c</a><img src='data:,x'>", "a_b * c"),
        ("<div>" * 190 + "deep", "deep"),
        ("<div>" * 5000, "The page has 5,002 levels of nesting, over the limit of 200."),
        ("<table><tr>" + "<td colspan=1000>" * 101, "elements, over the limit of 100,000."),
        ("<ol>" + "<li>x" * 5001, "list items and header rows, over the limit of 5,000."),
        ("<blockquote>" * 100 + "<pre>" + "a\n" * 30_000, "over the limit of 10,000,000."),
    ],
    ids=[
        "empty cell",
        "list numbers",
        "markup",
        "deep",
        "too deep",
        "too wide",
        "too long",
        "indented",
    ],
)
async def test_html_keeps_its_structure_within_limits(site, page, wanted):
    site.reply = {"text": page, "content_type": "text/html"}
    response = await site.fetch()
    assert response.text == wanted if response.ok else response.text.endswith(wanted)


@pytest.mark.parametrize(
    ("header", "meta", "encoding", "notice"),
    [
        ("; charset=iso-8859-2", "", "iso-8859-2", "\n[Encoding: iso-8859-2]"),
        ("; charset=ISO-8859-1", "iso-8859-2", "iso-8859-2", "\n[Encoding: iso-8859-2]"),
        ("; charset=nonsense", "iso-8859-2", "iso-8859-2", "\n[Encoding: iso-8859-2]"),
        ("; charset=iso-8859-2", "", "utf-8", ""),
    ],
)
async def test_a_declared_charset_outranks_a_guess_but_not_utf8(
    site, header, meta, encoding, notice
):
    body = f"<meta charset='{meta}'><p>Łódź".encode(encoding)
    site.reply = {"body": body, "headers": {"Content-Type": f"text/html{header}"}}
    assert (await site.fetch()).text == f"Łódź{notice}"


async def test_only_a_local_name_may_be_private_without_its_address(site):
    assert "not a public address" in (await site.fetch(allow=["kites.test"])).text
    assert site.hits == 0
    assert (await site.fetch("?to=/next", allow=["localhost"])).text == "hello"


@pytest.mark.parametrize(
    "address",
    ["10.0.0.1", "169.254.7.7", "100.64.0.1", "0.0.0.0", "224.0.0.9", "::1", "::ffff:10.0.0.1",
     "64:ff9b::a00:1", "2002:a00:1::", "fd00::1", "fe80::1"],
)  # fmt: skip
async def test_one_private_address_refuses_the_name(site, address):
    response = await site.fetch(at=["127.0.0.1", address])
    assert (response.error_info["code"], site.hits) == ("permission_denied", 0)


@pytest.mark.parametrize("to", ["//other.test", "//inner.kites.test", "ftp://kites.test"])
async def test_each_redirect_is_checked(site, to):
    assert (await site.fetch(f"?to={to}")).error_info["code"] == "permission_denied"
    assert site.hits == 1
    assert "other.test" not in site.lookups


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"text": "a" * 2000}, "over the limit"),
        ({"body": gzip.compress(b"a" * 99_000), "headers": {"Content-Encoding": "gzip"}}, "limit"),
        ({"body": gzip.compress(b"abc")[:-9], "headers": {"Content-Encoding": "gzip"}}, "damaged"),
        ({"body": bytes(range(256))}, "not text"),
        ({"status": 404}, "HTTP 404"),
        ({"status": 302, "headers": {"Location": "/"}}, "more than 5"),
    ],
)
async def test_a_bad_page_names_the_cause(site, reply, cause):
    site.reply = reply
    assert cause in (await site.fetch(max_bytes=1000)).error_info["message"]


async def test_a_silent_server_times_out(site):
    site.stall = asyncio.Event()
    assert (await site.fetch(seconds=0.05)).error_info["code"] == "timeout"


@pytest.mark.parametrize(
    "url",
    ["https://badkites.test", "https://kites.test.other.test", "https://kites.test@other.test",
     "http://localhost:81", "http://127.1", "file:///notes.txt"],
)  # fmt: skip
def test_the_preview_shows_the_url_or_refuses_early(url):
    made, context = fetch_tool(["Kites.test", "localhost:80"]), DirectContext()
    assert made.preview_call({"url": "www.kites.test/a"}, context) == "GET https://www.kites.test/a"
    with pytest.raises(ToolError):
        made.preview_call({"url": url}, context)


def test_a_local_name_opens_a_private_address_but_no_link_local_one():
    allow = AllowList(["wiki"])
    allow.check_address(url := allow.check_url("http://wiki"), "10.0.0.1")
    with pytest.raises(ToolError):
        allow.check_address(url, "169.254.7.7")


@pytest.mark.parametrize("entry", ["", "*", "kites.test/docs", "127.1"])
def test_an_unclear_entry_is_refused(entry):
    with pytest.raises(ConfigError, match="Write a domain"):
        fetch_tool([entry])
