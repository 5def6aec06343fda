"""Which hosts and addresses may be reached. No I/O."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from yarl import URL

from ....contracts.errors import ConfigError
from ....contracts.tools import ToolError, ToolErrorCode

_NAME = re.compile(r"([\w-]+\.)*(?!0x)[a-z][\w-]*")  # not 127.1 or 0x7f000001
_LOCAL_NAME = re.compile(r"[^.]+|.+\.(localhost|local|internal|lan|home\.arpa)")
# Ranges that carry an IPv4 address inside, or that some Python versions take for public.
_NOT_PUBLIC = [ip_network(n) for n in ("::/3", "2002::/16", "fec0::/10", "192.0.0.0/24")]


class AllowList:
    """With `None` for its entries, it allows every public host, and no other."""

    def __init__(self, entries: Sequence[str] | None) -> None:
        self._any_public = entries is None
        self.entries = [entries] if isinstance(entries, str) else list(entries or ())
        self._hosts: list[tuple[str, int | None]] = []
        self._networks: list[tuple[IPv4Network | IPv6Network, int | None]] = []
        for entry in self.entries:
            try:
                self._add(entry.strip())
            except (ValueError, AttributeError):
                raise ConfigError(
                    f"{entry!r} cannot be allow-listed. Write a domain, address or network, "
                    "such as example.com, localhost:8000 or 10.0.0.0/8."
                ) from None

    def check_url(self, text: str, base: URL | None = None) -> URL:
        try:
            url = URL(text.strip())
            url = (
                base.join(url) if base else url if "://" in text else URL(f"https://{text.strip()}")
            )
            host, port = (url.raw_host or "").rstrip("."), url.port
        except ValueError as error:
            raise ToolError(ToolErrorCode.INVALID_PARAM, f"Not a URL: {error}.") from None
        if url.scheme not in ("http", "https") or url.user or url.password:
            message = "Only http and https URLs without a user name or password are fetched."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)
        if self._any_public:
            self._check_public(url, host)
            return url
        named = any(f".{host}".endswith(f".{h}") and p in (None, port) for h, p in self._hosts)
        if not named and not self._lists_address(host, port):
            raise ToolError(
                ToolErrorCode.PERMISSION_DENIED,
                f"{'The page redirects, and ' if base else ''}{host}:{port} is not allow-listed. "
                f"Allowed: {', '.join(self.entries) or 'nothing'}.",
            )
        return url

    def check_address(self, url: URL, found: str) -> None:
        """Refuse a private address behind a public name, since the name's owner chooses it."""
        host, address = (url.raw_host or "").rstrip("."), ip_address(found)
        special = address.is_multicast or address.is_reserved or address.is_link_local
        public = address.is_global and not special and not any(address in n for n in _NOT_PUBLIC)
        local = _LOCAL_NAME.fullmatch(host) and {(host, None), (host, url.port)} & set(self._hosts)
        nearby = address.is_loopback or not (special or address.is_unspecified)
        if not (public or (local and nearby) or self._lists_address(found, url.port)):
            message = (
                f"{host} is at {found}, which is not a public address and is not allow-listed."
            )
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)

    def _check_public(self, url: URL, host: str) -> None:
        """Refuse a host that cannot be public, before anyone is asked about it."""
        try:
            self.check_address(url, host)
        except ValueError:  # it is a name
            if _LOCAL_NAME.fullmatch(host) or not _NAME.fullmatch(host):
                message = f"{host!r} is not a public domain, and is not allow-listed."
                raise ToolError(ToolErrorCode.PERMISSION_DENIED, message) from None

    def _add(self, entry: str) -> None:
        try:
            self._networks.append((ip_network(entry), None))
        except ValueError:
            url = URL(entry if "://" in entry else f"//{entry}")
            host = (url.raw_host or "").rstrip(".")
            if url.path_qs not in ("", "/") or url.user:
                raise
            if _NAME.fullmatch(host):
                self._hosts.append((host, url.explicit_port))
            else:
                self._networks.append((ip_network(host), url.explicit_port))

    def _lists_address(self, host: str, port: int | None) -> bool:
        try:
            return any(ip_address(host) in net and p in (None, port) for net, p in self._networks)
        except ValueError:
            return False
