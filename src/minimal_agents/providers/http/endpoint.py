"""A model server's address and key."""

import contextlib
import ipaddress
from fnmatch import fnmatchcase
from functools import cached_property
from urllib.parse import urlsplit

from ...contracts.errors import ModelError
from ...contracts.text import keep_secret
from ..profiles import site, vendor_at


class Endpoint:
    """A server's base URL and API key. The key is registered for redaction."""

    def __init__(self, base_url: str, key: str | None = None) -> None:
        self.base_url = base_url.strip()
        self.key = (key or "").strip()
        keep_secret(self.key)

    def url(self, path: str) -> str:
        """Join a path to the base URL, which may already end in that path or have a query."""
        base, mark, query = self.base_url.partition("?")
        base = base.rstrip("/").removesuffix(path)
        return base.removesuffix("/v1" if path.startswith("/v1/") else "") + path + mark + query

    @cached_property
    def shown(self) -> str:
        """The base URL without a password or a query, for error messages and the log."""
        scheme, slashes, rest = self.base_url.partition("?")[0].rpartition("://")
        return scheme + slashes + rest.rpartition("@")[2].rstrip("/")

    @property
    def bearer(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @cached_property
    def key_remedy(self) -> str:
        vendor = vendor_at(self.base_url)
        return f"set {vendor.key_variables[0] if vendor else 'LLM_API_KEY'} or pass api_key"

    @cached_property
    def proxy(self) -> str | None:
        # aiohttp's own lookup uses a thread for every request, and also proxies loopback.
        if is_loopback(self.base_url):
            return None
        from urllib.request import getproxies, proxy_bypass

        proxies = getproxies()
        proxy = proxies.get(urlsplit(self.base_url).scheme) or proxies.get("all")
        exempt = _is_exempt(self.base_url, proxies.get("no", ""))
        if not proxy or exempt or proxy_bypass(site(self.base_url)):
            return None
        if proxy.lower().startswith("socks"):
            raise ModelError(
                "The environment names a SOCKS proxy, which is not supported; set HTTPS_PROXY to "
                f"an http:// proxy, or add {site(self.base_url)} to NO_PROXY.",
                "unreachable",
            )
        return proxy if "://" in proxy else f"http://{proxy}"

    def check(self, model: str, has_headers: bool = False) -> None:
        """Raise `ModelError` if the URL or key cannot work. No server is contacted."""
        if not self.base_url:
            raise ModelError(
                f"No server is set for the model {model!r}; set LLM_BASE_URL, or name a provider "
                "as in deepseek:deepseek-flash.",
                "unreachable",
            )
        if not _is_web_address(self.base_url):
            raise ModelError(
                f"The base URL {self.shown!r} is not an http(s) address; write one such as "
                "http://localhost:11434/v1.",
                "unreachable",
            )
        if not (self.key or has_headers) and vendor_at(self.base_url):  # a header may hold the key
            raise ModelError(f"{self.shown} needs an API key; {self.key_remedy}.", "auth")
        if not (self.key.isascii() and self.key.isprintable()):
            raise ModelError(
                "The API key holds a line break or a character outside ASCII; copy it again, then "
                f"{self.key_remedy}.",
                "auth",
            )


def _is_exempt(url: str, no_proxy: str) -> bool:
    """Match the forms of NO_PROXY that `urllib` ignores: address ranges and wildcards."""
    host = urlsplit(url).hostname or ""
    for entry in no_proxy.lower().replace(",", " ").split():
        if fnmatchcase(host, entry) or fnmatchcase(site(url), entry):
            return True
        with contextlib.suppress(ValueError):  # one of the two is a name
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    return False


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_loopback(url: str) -> bool:
    """Check whether a URL points at this machine."""
    try:
        host = urlsplit(url).hostname or ""
        if host == "localhost" or host.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # servers announce 0.0.0.0
