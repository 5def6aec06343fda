"""OAuth sign-in through the SDK, with the tokens stored under the user's data folder.

Only `sign_in` opens a browser. A run uses and refreshes stored tokens, and never waits for one.
Importing this module imports the SDK, which is slow.
"""

import shlex
from collections.abc import Sequence

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    OAuthApp,
    PreRegistrationRequiredError,
    UserAuth,
    authorize_in_browser,
)
from mcp.client.oauth import OAuthError as OAuthError

from ..contracts.errors import ConfigError
from ..contracts.text import keep_secret, redact
from ..paths import home

_FOLDER = "mcp-tokens"


async def stored_auth(url: str, headers: dict[str, str]) -> UserAuth | None:
    """Return what adds the stored tokens to requests, if the user has signed in to this server."""
    if has_own_token(headers) or not (home() / _FOLDER).exists():
        return None
    auth = _auth(url)
    if not (tokens := await auth.get_tokens()):
        return None
    keep_secret(tokens.access_token)
    return auth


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
        raise ConfigError(redact(f"Cannot sign in to {url}: {error}")) from None


async def sign_out(url: str) -> None:
    try:
        await _auth(url).delete_tokens()
    except OAuthError as error:
        raise ConfigError(redact(f"Cannot sign out of {url}: {error}")) from None


def advice(url: str, scopes: Sequence[str] = ()) -> str:
    flags = "".join(f" --scope {shlex.quote(scope)}" for scope in scopes)
    return f"Sign in with: minimal-agents login {shlex.quote(url)}{flags}"


def explain(error: OAuthError) -> str:
    if not isinstance(error, AuthorizationRequiredError) or not error.context:
        return str(error)
    wanted = (
        error.challenge.scopes if error.challenge and error.challenge.insufficient_scope else ()
    )
    return f"{error}. {advice(error.context.server_url, wanted)}"


def _auth(url: str) -> UserAuth:
    store = FileOAuthStore(home() / _FOLDER, encryption_key=None)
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
