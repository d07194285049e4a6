"""Where the server listens, and the addresses under which a proxy or a notebook shows its page."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from ..errors import InputError, first_line

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
USUAL_PORTS = {"http": 80, "https": 443}
# Jupyter on this machine or through a tunnel, and VS Code.
LOCAL_NOTEBOOKS = ("http://localhost:*", "http://127.0.0.1:*", "vscode-webview:", "vscode-file:")
# As a Content-Security-Policy spells a site. A bare scheme of the web would be every site.
SITE = re.compile(r"[a-z][a-z-]*://(\*\.)?[a-z0-9.-]+(:([0-9]+|\*))?|(?!https?:)[a-z][a-z-]*:")


class PublicAddress(NamedTuple):
    """``origin`` is spelt as a browser sends it, and ``path`` has no slash at its end."""

    origin: str
    name: str
    path: str


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. Check --host, or give "
            "another --port; 0 takes a free one."
        ) from None
    # A reply's head and body are sent apart, and the body would wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{_bracketed(EVERY_ADDRESS.get(host, host))}:{port}"


def public_address(given: object, port: int) -> PublicAddress:
    """``{port}`` in it stands for the one that the server listens on."""
    try:
        parts = urlsplit(str(given).strip().replace("{port}", str(port)))
        name, own_port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        parts, name, own_port = urlsplit(""), "", None
    is_plain = not (parts.query or parts.fragment or "@" in parts.netloc)
    if not (parts.scheme in USUAL_PORTS and re.fullmatch(r"[\w.:-]+", name) and is_plain):
        raise InputError(
            f"{given!r} is no address of the page. Give it as your browser shows it, up to any "
            "question mark: https://hub.example.org/user/me/proxy/{port}/"
        )
    suffix = "" if own_port in (None, USUAL_PORTS[parts.scheme]) else f":{own_port}"
    origin = f"{parts.scheme}://{_bracketed(name)}{suffix}"
    return PublicAddress(origin, name, parts.path.rstrip("/"))


def framing_site(given: object) -> str:
    if not SITE.fullmatch(site := str(given).strip().lower().removesuffix("/")):
        raise InputError(
            f"{given!r} is no site to frame the page. Give one without a path, such as "
            "https://notebooks.example.org or https://*.example.org."
        )
    return site


def require_addresses(public_urls: Iterable[object], framed_by: Iterable[object]) -> None:
    for given in public_urls:
        public_address(given, 0)
    for given in framed_by:
        framing_site(given)


def _bracketed(name: str) -> str:
    return f"[{name}]" if ":" in name else name
