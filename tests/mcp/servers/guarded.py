"""An MCP server with its own authorisation server, both from the official SDK."""

import os
import secrets
import sys
import time

import uvicorn
from mcp.server.auth import provider as auth
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken

PORT = int(os.environ["PORT"])
clients, codes, access, refresh = {}, {}, {}, {}


class Provider:
    """It signs in whoever asks."""

    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client):
        clients[client.client_id] = client

    async def authorize(self, client, params):
        code, given = secrets.token_hex(16), params.model_dump(exclude={"state"})
        given |= {"scopes": params.scopes or [], "expires_at": time.time() + 60}
        codes[code] = auth.AuthorizationCode(code=code, client_id=client.client_id, **given)
        return auth.construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return codes.pop(code, None)

    async def exchange_authorization_code(self, client, grant, scopes=None):
        first, second = secrets.token_hex(16), secrets.token_hex(16)
        about = {"client_id": client.client_id, "scopes": grant.scopes}
        access[first] = auth.AccessToken(token=first, **about)
        refresh[second] = auth.RefreshToken(token=second, **about)
        return OAuthToken(access_token=first, refresh_token=second, scope=" ".join(grant.scopes))

    exchange_refresh_token = exchange_authorization_code

    async def load_refresh_token(self, client, token):
        return refresh.pop(token, None)

    async def load_access_token(self, token):
        return access.get(token)

    async def revoke_token(self, token):
        access.clear()
        refresh.clear()


settings = AuthSettings(
    issuer_url=f"http://127.0.0.1:{PORT}",
    resource_server_url=f"http://127.0.0.1:{PORT}/mcp",
    validate_token_resource=False,
    required_scopes=["read"],
    client_registration_options=ClientRegistrationOptions(enabled=True, default_scopes=["read"]),
    revocation_options=RevocationOptions(enabled=True),
)
server = MCPServer("guarded", auth_server_provider=Provider(), auth=settings)


@server.tool()
def token() -> dict[str, object]:
    return {"token": get_access_token().token, "scopes": get_access_token().scopes}


@server.tool()
def issued() -> list[str]:
    return [*access, *refresh]


@server.tool()
def expire(refresh_too: bool = False) -> str:
    access.clear()
    if refresh_too:
        refresh.clear()
    return "expired"


app = server.sse_app(sse_path="/mcp") if "sse" in sys.argv else server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="error")
