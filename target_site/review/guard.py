"""The checks that every request passes before it is routed, and the headers of every response."""

import secrets
from collections.abc import Collection
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 << 20
"""About a million runs of edited voxels."""

_RESPONSE_HEADERS = {
    # NiiVue loads its embedded font from a data URL.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RequestGuard:
    """ASGI middleware for a server whose every path starts with /TOKEN/.

    The token is not a cookie, because a browser sends a cookie to every port of a host, and so to other users' servers.
    """

    def __init__(self, app: ASGIApp, token: str, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._token = token.encode()
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reply with an error, or pass the request on."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self._app
        if rejection := self._find_rejection(Headers(scope=scope), scope["raw_path"]):
            status, reason = rejection
            app = JSONResponse({"detail": reason}, status)
        await app(scope, receive, send_with_headers)

    def _find_rejection(self, headers: Headers, raw_path: bytes) -> tuple[HTTPStatus, str] | None:
        host = headers.get("host", "").lower()
        if host not in self._allowed_hosts:
            return HTTPStatus.FORBIDDEN, f"The Host header must be one of: {', '.join(sorted(self._allowed_hosts))}."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return HTTPStatus.FORBIDDEN, f"The Origin header must be http://{host}."
        if not secrets.compare_digest(raw_path.removeprefix(b"/").partition(b"/")[0], self._token):
            reason = "The token is missing or out of date. Open the address that `segbridge target review` printed."
            return HTTPStatus.FORBIDDEN, reason
        if "transfer-encoding" in headers:
            return HTTPStatus.LENGTH_REQUIRED, "A request body must have a Content-Length."
        if (body_size := int(headers.get("content-length", 0))) > MAX_BODY_BYTES:
            reason = f"The request body has {body_size} bytes, expected at most {MAX_BODY_BYTES}."
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason
        return None
