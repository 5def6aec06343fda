"""OAuth sign-in through the SDK, with the tokens stored under the user's data folder.

Only `sign_in` opens a browser. A run uses and refreshes stored tokens, and never waits for one.
Importing this module imports the SDK, which is slow.
"""

import logging
import shlex
import sqlite3
from collections.abc import Sequence

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    OAuthApp,
    PreRegistrationRequiredError,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)
from mcp.client.oauth import OAuthError as OAuthError

from ..contracts.errors import ConfigError
from ..contracts.text import keep_secret, redact
from ..paths import home

_FOLDER = "mcp-tokens"


class _Store(FileOAuthStore):
    """Registers each token that is read or written as a secret, whatever transport uses it."""

    async def get(self, key: StoreKey) -> str | None:
        return _with_secrets_kept(key, await super().get(key))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        return await super().compare_and_set(key, expected, _with_secrets_kept(key, value), ttl)


def _with_secrets_kept(key: StoreKey, value: str | None) -> str | None:
    if value and key.kind == "tokens" and (held := StoredTokens.model_validate_json(value).tokens):
        keep_secret(held.access_token)
        keep_secret(held.refresh_token)
    return value


async def stored_auth(url: str, headers: dict[str, str]) -> UserAuth | None:
    """Return what adds the stored tokens to requests, if the user has signed in to this server."""
    if has_own_token(headers) or not (home() / _FOLDER).exists():
        return None
    auth = _auth(url)
    try:
        return auth if await auth.get_tokens() else None
    except OAuthError as error:
        if not _is_store_failure(error):
            raise
        logging.getLogger("minimal_agents").warning(_cause(error))
        return None  # the server may need no token


def has_own_token(headers: dict[str, str]) -> bool:
    return "authorization" in map(str.lower, headers)


async def sign_in(url: str, headers: dict[str, str], scopes: Sequence[str]) -> None:
    if has_own_token(headers):
        raise ConfigError("This server's `headers` hold an Authorization, which is used instead.")
    try:
        challenge = await _challenge(url, headers)
        if scopes:  # this adds to the scopes that have been granted
            more = {"error": "insufficient_scope", "scope": " ".join([*challenge.scopes, *scopes])}
            challenge = Challenge(server_url=url, params=challenge.params | more)
        await authorize_in_browser(_auth(url), challenge)
    except PreRegistrationRequiredError as error:
        problem = f"{error.issuer} does not let clients register themselves."
        raise ConfigError(f"{problem} Get a token there, and put it in `headers`.") from None
    except (OAuthError, httpx2.HTTPError) as error:
        raise ConfigError(redact(f"Cannot sign in to {url}: {_cause(error)}")) from None


async def sign_out(url: str) -> None:
    try:
        await _auth(url).delete_tokens()
    except OAuthError as error:
        raise ConfigError(redact(f"Cannot sign out of {url}: {_cause(error)}")) from None


def advice(url: str, scopes: Sequence[str] = ()) -> str:
    flags = "".join(f" --scope {shlex.quote(scope)}" for scope in scopes)
    return f"Sign in with: minimal-agents login {shlex.quote(url)}{flags}"


def explain(error: OAuthError) -> str:
    if not isinstance(error, AuthorizationRequiredError) or not error.context:
        return _cause(error)
    wanted = (
        error.challenge.scopes if error.challenge and error.challenge.insufficient_scope else ()
    )
    return f"{error}. {advice(error.context.server_url, wanted)}"


def _is_store_failure(error: Exception) -> bool:
    return isinstance(error.__cause__, sqlite3.Error | PermissionError)


def _cause(error: Exception) -> str:
    if _is_store_failure(error):
        return f"{error}. Repair or delete {home() / _FOLDER}, and sign in again."
    return str(error)


def _auth(url: str) -> UserAuth:
    store = _Store(home() / _FOLDER, encryption_key=None)
    return OAuthApp("minimal-agents", store=store).auth(url, user_id="local")


async def _challenge(url: str, headers: dict[str, str]) -> Challenge:
    """Ask without a token, since the refusal may say where to sign in and for which scopes."""
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    accept = {"Accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=accept | headers, timeout=30) as client:
        for method, body in (("POST", ping), ("GET", None)):  # the SSE transport starts with a GET
            async with client.stream(method, url, json=body) as response:
                if challenge := Challenge.from_response(response, url):
                    return challenge
    return Challenge(server_url=url)
