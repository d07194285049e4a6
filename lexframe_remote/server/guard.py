"""Who may ask: a page of this server, or a program, that has the token."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from .addresses import LOOPBACK_NAMES, PublicAddress

# The page loads nothing from elsewhere, and keeps its address to itself.
POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'"
HEADERS = {
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# The page's own header, since a proxy may take Authorization for itself.
TOKEN_HEADER = "lexframe-token"
BEHIND_A_PROXY = (
    "If you come through a proxy, or by another name of this machine, start the server with "
    "--public-url (public_url=) and the address that your browser shows."
)


@dataclass(frozen=True)
class Guard:
    """``host`` is where the server listens, and ``public`` where else it is reached.

    The page may stand in a frame of those addresses' own sites, and of the sites ``framed_by``.
    """

    token: str
    host: str
    public: tuple[PublicAddress, ...] = ()
    framed_by: tuple[str, ...] = ()

    async def require_own_page(self, request: Request) -> None:
        """Another site could point a name of its own at this machine, or post from its pages."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        origins = [each.origin for each in self.public]
        if self._is_own(host):
            origins += [f"http://{host}", f"https://{host}"]
        elif _name_in(host) not in (each.name for each in self.public):
            raise HTTPException(
                403, f"The Host {host[:200]} is not this server's. {BEHIND_A_PROXY}"
            )
        if origin is not None and origin not in origins:
            raise HTTPException(403, f"The Origin {origin[:200]} is another site. {BEHIND_A_PROXY}")

    async def require_token(self, request: Request) -> None:
        bearer = request.headers.get("authorization", "").partition("Bearer ")[2]
        if not self._is_token(request.headers.get(TOKEN_HEADER, bearer)):
            raise HTTPException(
                401,
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, with the one "
                "in the page's address.",
                {"WWW-Authenticate": "Bearer"},
            )

    def headers_for(self, request: Request) -> dict[str, str]:
        """Of the page's files. Even a site that may frame the page must know its token."""
        sites = [*(each.origin for each in self.public), *self.framed_by]
        may_frame = sites and self._is_token(request.query_params.get("token", ""))
        ancestors = " ".join(dict.fromkeys(sites)) if may_frame else "'none'"
        return HEADERS | {"Content-Security-Policy": f"{POLICY}; frame-ancestors {ancestors}"}

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self.token.encode())

    def _is_own(self, host: str) -> bool:
        """The port is free, since a tunnel may change it."""
        if (name := _name_in(host)) in (*LOOPBACK_NAMES, self.host.lower()):
            return True
        if self.host in LOOPBACK_NAMES:
            return False
        try:
            return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
