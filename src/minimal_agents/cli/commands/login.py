"""The `login` and `logout` commands, for MCP servers that use OAuth."""

from argparse import Namespace

from ...contracts.text import redact
from ...mcp import HTTPMCPClient
from ..output import print_result


def login(arguments: Namespace) -> None:
    HTTPMCPClient(arguments.url).sign_in(arguments.scope)
    url = redact(arguments.url)
    print_result(arguments, {"url": url, "signed_in": True}, f"Signed in to {url}")


def logout(arguments: Namespace) -> None:
    HTTPMCPClient(arguments.url).sign_out()
    url = redact(arguments.url)
    print_result(arguments, {"url": url, "signed_in": False}, f"Signed out of {url}")
