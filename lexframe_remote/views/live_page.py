"""A page that is being served, and its frame in a notebook's cell."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from .templates import template


def notebook_shell() -> Any:
    """IPython's, if this program runs in it."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


class LivePage:
    """What ``serve`` gives. ``url`` is the page's address, with its token."""

    def __init__(self, url: str, stop: Callable[[], None], is_public: bool) -> None:
        self.url, self._stop, self._is_public = url, stop, is_public
        self._is_stopped = False
        self._shown_in: int | None = None  # the number of the cell

    def stop(self) -> None:
        """End any work of the page, and free its port. The frame stays as it is."""
        self._is_stopped = True
        self._stop()

    def __repr__(self) -> str:
        return "<LivePage, stopped>" if self._is_stopped else f"<LivePage at {self.url}>"

    def _repr_html_(self) -> str | None:
        if self._is_stopped:
            return None
        hub_path = os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "/")
        return template("live_cell.html").render(
            url=self.url, is_public=self._is_public, hub_path=hub_path
        )

    def _ipython_display_(self) -> None:
        """Once in a cell, since ``serve`` shows it and may be the cell's last line too."""
        if (shell := notebook_shell()) is None or self._shown_in == shell.execution_count:
            return
        self._shown_in = shell.execution_count
        forms = {"text/plain": repr(self), "text/html": self._repr_html_()}
        shell.display_pub.publish({form: each for form, each in forms.items() if each})
