"""Listening on a port, for those who have the token. A cluster's node has other users, and loopback is open to them all."""

import hashlib
import os
import re
import secrets
import socket
from collections.abc import Collection
from urllib.parse import urlencode

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cdtrack.domain.errors import CdtrackError

VARIABLE = "CDTRACK_TOKEN"
LOOPBACK = "127.0.0.1"


def token() -> str:
    """The environment's, since other users can read a command's arguments; or else a new one."""
    given = os.environ.get(VARIABLE, "").strip()
    if given and not re.fullmatch(r"[\w-]{16,}", given, re.ASCII):
        raise CdtrackError(
            f"{VARIABLE} must be at least 16 letters, digits, _ or -. `openssl rand -hex 16` makes one."
        )
    return given or secrets.token_urlsafe(24)


def announcement(root: str, token: str) -> tuple[str, str]:
    """The address to print, and a hint. A token that was given is a lasting secret, and a service's output goes to a log."""
    if os.environ.get(VARIABLE, "").strip():
        return root, f"Add ?token= and the value of {VARIABLE}. "
    return f"{root}?token={token}", ""


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise CdtrackError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another with --port."
        ) from None


def server(app: ASGIApp) -> uvicorn.Server:
    # A log of requests would hold the token.
    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=30,
        )
    )


class Guard:
    """The token comes once in the address, and from then on in a cookie. A program or a proxy sends it as a bearer token."""

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str] = ()) -> None:
        self._app, self._token = app, token
        self._hosts = {LOOPBACK, "localhost", *map(_without_port, hosts)}
        # A browser sends a host's cookies to all its ports, so each server's has its own name.
        self._cookie = f"cdtrack-{hashlib.sha256(token.encode()).hexdigest()[:12]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._instead(Request(scope)) or self._app)(scope, receive, send)

    def _instead(self, request: Request) -> Response | None:
        host, headers = request.headers.get("host", ""), request.headers
        # Otherwise another site could point its own name at this machine.
        if _without_port(host) not in self._hosts:
            return PlainTextResponse(
                "This server does not answer to that name. Give it to `cdtrack serve --allow-host`.", 400
            )
        if (
            request.method not in ("GET", "HEAD")
            and headers.get("origin", f"//{host}").partition("//")[2] != host
        ):
            return PlainTextResponse("This request comes from another site.", 403)
        if self._is_token(request.query_params.get("token")):
            rest = [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
            # Relative, since a proxy may have put a prefix before the path.
            page = "./" + request.url.path.rpartition("/")[2] + f"?{urlencode(rest)}" * bool(rest)
            response = RedirectResponse(page, 303)
            response.set_cookie(
                self._cookie, self._token, httponly=True, secure=request.url.scheme == "https"
            )
            return response
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(request.cookies.get(self._cookie)) or self._is_token(bearer):
            return None
        return PlainTextResponse(
            "This page needs a token. Open the address that the command printed when it started, and then come back.",
            401,
            {"WWW-Authenticate": "Bearer"},
        )

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), self._token.encode())


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host).lower()
