"""The machine's network settings, as a child process may inherit them."""

import os

_PROXIES = "http_proxy https_proxy all_proxy no_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY"
_CERTIFICATES = (
    "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS "
    "GIT_SSL_CAINFO PIP_CERT"
)


def proxy_variables() -> dict[str, str]:
    """Return the variables that name a proxy, without those that hold a password."""
    return {n: v for n in _PROXIES.split() if "@" not in (v := os.environ.get(n, "@"))}


def certificate_variables() -> dict[str, str]:
    """Return the variables that name a file or folder of trusted certificates."""
    return {name: path for name in _CERTIFICATES.split() if (path := os.environ.get(name))}
