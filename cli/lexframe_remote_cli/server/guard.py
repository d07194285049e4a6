"""Who may ask: a page of this server, or a program, that has the token."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
# The page loads nothing from elsewhere, stands in no other page, and keeps its address to itself.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class Guard:
    """``host`` is where the server listens."""

    token: str
    host: str

    async def require_own_page(self, request: Request) -> None:
        """Another site could point a name of its own at this machine, or post from its pages."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._is_own(host):
            raise HTTPException(
                403, "The Host is not this server's. Use the address that `lexframe serve` printed."
            )
        if origin not in (None, f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "The Origin is another site. Ask from the server's own page.")

    async def require_token(self, request: Request) -> None:
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self.token}".encode()):
            raise HTTPException(
                401,
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, with the one "
                "in the address that `lexframe serve` printed.",
                {"WWW-Authenticate": "Bearer"},
            )

    def _is_own(self, host: str) -> bool:
        """The port is free, since a tunnel may change it."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in (*LOOPBACK_NAMES, self.host.lower()):
                return True
            if self.host in LOOPBACK_NAMES:
                return False
            return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
