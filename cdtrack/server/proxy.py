"""Passing requests on to a server that listens on a Unix socket, in a folder that only its owner can enter."""

import http.client
import socket
from contextlib import closing
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

# Those of one connection, those that are set anew, and the token.
_NOT_PASSED = {
    "connection",
    "transfer-encoding",
    "content-length",
    "date",
    "server",
    "cookie",
    "authorization",
}


def _connect(path: Path) -> socket.socket | None:
    opened = socket.socket(socket.AF_UNIX)
    if opened.connect_ex(str(path)) == 0:
        return opened
    opened.close()
    return None


def answers(path: Path) -> bool:
    if opened := _connect(path):
        opened.close()
    return opened is not None


def to_socket(path: Path) -> ASGIApp:
    def forward(request: Request, body: bytes) -> Response:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            if (opened := _connect(path)) is None:
                return PlainTextResponse("MLflow does not answer.", 502)
            connection.sock = opened
            target = (
                (request.scope["raw_path"] + b"?" + request.scope["query_string"]).decode().removesuffix("?")
            )
            headers = {name: value for name, value in request.headers.items() if name not in _NOT_PASSED}
            connection.request(request.method, target, body or None, headers)
            answer = connection.getresponse()
            kept = {name: value for name, value in answer.getheaders() if name.lower() not in _NOT_PASSED}
            return Response(answer.read(), answer.status, kept)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        response = await run_in_threadpool(forward, request, await request.body())
        await response(scope, receive, send)

    return app
