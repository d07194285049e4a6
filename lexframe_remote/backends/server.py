"""NDIF's HTTP interface, with a deadline on every wait.

Jobs are always submitted and then polled: the server stores the result of such a job, so a
lost connection costs nothing. nnsight's own blocking client waits for ever on a frozen server.
"""

from __future__ import annotations

import difflib
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
import nnsight
import torch
import zstandard

from ..context import current
from ..errors import InputError, RemoteError, first_line
from ..models.families import TESTED_TYPES
from ..support.records import JsonObject
from ..support.selection import finite_number, size_text
from . import faults

MODEL_CLASS = "nnsight.modeling.transformers.TransformersModel"
DEFAULT_TIMEOUT = 7200.0
# A server that is silent for this long counts as frozen.
PATIENCE_SECONDS = 30.0
# The server may take a minute to list its models. A job, which can do without, hardly waits.
LISTING_SECONDS, LISTING_SECONDS_FOR_A_JOB = 70.0, 3.0
LONGEST_POLL_SECONDS = 1.0
SUBMIT_ATTEMPTS = 3
SERVER_LIMIT_BYTES = 512 * 10**6
STATES = {"COMPLETED": "completed", "ERROR": "failed", "RUNNING": "running", "LOG": "running"}


@dataclass(frozen=True)
class Deployment:
    name: str
    revision: str | None
    key: str | None
    running: bool
    dtype: str | None
    family: str | None
    time_limit: float | None
    pinned: bool
    task: str | None

    def is_readable(self) -> bool | None:
        """None for a type that only its check at first use can judge."""
        if self.task not in (None, "text-generation", "image-text-to-text"):
            return False
        return True if self.family in TESTED_TYPES else None

    def is_sure(self) -> bool:
        return self.pinned and self.running and bool(self.is_readable())


class Server:
    """``timeout`` is the longest wait for one job, in seconds."""

    def __init__(self, host: str | None = None, timeout: float | None = None) -> None:
        self.host = (host or os.environ.get("NDIF_HOST") or nnsight.CONFIG.API.HOST).rstrip("/")
        self.timeout = finite_number(
            DEFAULT_TIMEOUT if timeout is None else timeout, "timeout", 0.1
        )
        self.patience = min(PATIENCE_SECONDS, self.timeout)
        self.time_limit: float | None = None  # the server's own for a job, once it is known
        self.listing_fault: str | None = None
        self.requests = 0
        self.uploaded_bytes = 0
        with suppress(httpx.InvalidURL):
            if httpx.URL(self.host).scheme in ("http", "https") and httpx.URL(self.host).host:
                return
        raise InputError(f"{self.host!r} is no server address. Write it as http://host:port.")

    def has_key(self) -> bool:
        return bool(_key())

    def deployments(self, seconds: float = LISTING_SECONDS) -> list[Deployment]:
        """The server's models. First are those most likely to take an ordinary key's job."""
        seconds = min(seconds, self.timeout)
        unlisted, hint = f"{self.host} did not list its models", "Jobs may still run."
        try:
            response = self._send("GET", "/status", {}, timeout=seconds)
        except httpx.ReadTimeout:
            raise RemoteError(f"{unlisted} within {seconds:g} s. {hint}") from None
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None
        if response.status_code >= 500:
            detail = " ".join(self._clean(response.text).split())
            raise RemoteError(f"{unlisted} ({response.status_code}: {detail}). {hint}")
        found = [_deployment(*pair) for pair in self._json(response).get("deployments", {}).items()]
        return sorted(found, key=lambda each: (not each.running, not each.pinned, each.name))

    def known_deployments(self) -> list[Deployment]:
        """As far as the server tells them at once."""
        try:
            self.listing_fault = None
            return self.deployments(LISTING_SECONDS_FOR_A_JOB)
        except RemoteError as error:
            self.listing_fault = str(error).removesuffix(" Jobs may still run.")
            return []

    def versions(self) -> dict[str, str]:
        """Empty where the server does not say."""
        with suppress(RemoteError):
            found = self._json(self._get("/env"))
            packages = found.get("packages", {})
            python = {"python": str(found.get("python_version", "unknown")).split()[0]}
            return python | {n: packages[n] for n in faults.COMPARED_PACKAGES if n in packages}
        return {}

    def suggest(self, model: str = "") -> str:
        others = [each for each in self.known_deployments() if each.name != model]
        pinned = list(dict.fromkeys(each.name for each in others if each.is_sure()))
        near = difflib.get_close_matches(
            model, sorted({each.name for each in others}), n=3, cutoff=0.5
        )
        parts = [
            self.listing_fault,
            pinned and f"Pinned, and so open to every key: {', '.join(pinned[:3])}.",
            near and f"Near matches there: {', '.join(near)}.",
        ]
        return " ".join(
            [*map(str, filter(None, parts)), "`lexframe models --remote` lists what it hosts."]
        )

    def submit(self, envelope: str, payload: bytes) -> str:
        """Returns the job's id. It is sent again only if the server cannot have taken it."""
        if len(payload) > SERVER_LIMIT_BYTES:
            raise self.too_large(len(payload))
        headers = {
            "nnsight-version": faults.own_versions()["nnsight"],
            "python-version": sys.version,
            "ndif-timestamp": str(time.time()),
        }
        form = {"data": envelope}
        for attempt in range(1, SUBMIT_ATTEMPTS + 1):
            files = {"blob": ("request", io.BytesIO(payload), "application/octet-stream")}
            try:
                response = self._send("POST", "/request", headers, data=form, files=files)
                if response.status_code != 503 or attempt == SUBMIT_ATTEMPTS:
                    break
            except httpx.HTTPError as error:
                if not isinstance(error, httpx.ConnectError) or attempt == SUBMIT_ATTEMPTS:
                    raise self._unreachable(error) from None
            time.sleep(attempt / 2)
        answer = self._json(response)
        self.requests += 1
        self.uploaded_bytes += len(payload)
        if answer.get("status") == "ERROR" or "id" not in answer:
            raise faults.refusal(self, 400, self._clean(answer.get("description", "no job id")))
        return str(answer["id"])

    def poll(self, job_id: str) -> tuple[str, dict[str, Any]]:
        """The state ("queued", "running", "completed", "failed" or "unknown") and the answer."""
        response = self._get(f"/response/{job_id}", retry=True, job_id=job_id)
        if response.status_code == 404:
            return "unknown", {}
        answer = self._json(response)
        answer["description"] = self._clean(answer.get("description") or "", most=20_000)
        return STATES.get(answer.get("status", ""), "queued"), answer

    def wait(self, job_id: str, show: Callable[[str], None], is_new: bool) -> JsonObject:
        """The last answer. A new job may be unknown until the server first writes of it."""
        began, pause, queued = time.monotonic(), 0.05, 0.0
        while True:
            state, answer = self.poll(job_id)
            waited = time.monotonic() - began
            if state in ("completed", "failed"):
                return answer
            if state == "unknown" and (not is_new or waited > self.patience):
                raise self.expired(job_id)
            state = "queued" if state == "unknown" else state
            queued = waited if state == "queued" else queued
            if self.time_limit and waited - queued > self.time_limit + 2 * self.patience:
                raise RemoteError(
                    f"The job is still running on {self.host}, well past its own limit of "
                    f"{self.time_limit:g} s, so the model is frozen. Tell its operator.",
                    job_id=job_id,
                )
            if waited > self.timeout:
                raise RemoteError(
                    f"The job is still {state} on {self.host} after {self.timeout:g} s. "
                    "Raise --timeout (timeout=) to wait longer.",
                    job_id=job_id,
                )
            current().check()
            show(f"{state} on {self.host}, {waited:.0f} s")
            time.sleep(pause)
            pause = min(LONGEST_POLL_SECONDS, max(pause, waited / 20))

    def download(self, job_id: str, answer: JsonObject) -> JsonObject:
        """The engine's reply. Only tensors and built-in containers are unpickled."""
        response = self._get(str(answer.get("data")), retry=True, job_id=job_id)
        if response.status_code >= 400:
            raise self.expired(job_id)
        try:
            raw = zstandard.ZstdDecompressor().decompressobj().decompress(response.content)
            return dict(torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)["reply"])
        except Exception as error:
            raise RemoteError(
                f"The result from {self.host} cannot be read ({first_line(error)}). "
                "Run `lexframe doctor`.",
                job_id=job_id,
            ) from None

    def too_large(self, size: int) -> RemoteError:
        return RemoteError(
            f"The request is {size_text(size)}, and {self.host} holds 512 MB with its framing. "
            "Use a compact calibration (--rank), or ask for fewer layers or vectors."
        )

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(timeout=self.patience)

    def _send(self, verb: str, path: str, headers: dict[str, str], **body: Any) -> httpx.Response:
        """The key goes to the server alone, never to where a result is stored."""
        if not path.startswith("/"):
            return self._client.request(verb, path)
        if not (_key().isascii() and _key().isprintable()):
            raise faults.refusal(self, 403, "")
        headers = headers | ({"ndif-api-key": _key()} if _key() else {})
        return self._client.request(verb, self.host + path, headers=headers, **body)

    def _get(self, path: str, retry: bool = False, job_id: str | None = None) -> httpx.Response:
        """Reading is safe to repeat, so with ``retry`` it outlasts a short outage."""
        deadline = time.monotonic() + (self.patience if retry else 0)
        while True:
            try:
                response = self._send("GET", path, {})
                if response.status_code < 500 or not retry:
                    return response
                fault = self._unreachable(OSError(f"status {response.status_code}"), job_id)
            except httpx.HTTPError as error:
                fault = self._unreachable(error, job_id)
            if time.monotonic() >= deadline:
                raise fault
            time.sleep(LONGEST_POLL_SECONDS)

    def _json(self, response: httpx.Response) -> JsonObject:
        answer = None
        with suppress(ValueError):
            answer = response.json()
        if response.status_code >= 400:
            detail = answer.get("detail", answer) if isinstance(answer, dict) else response.text
            raise faults.refusal(self, response.status_code, " ".join(self._clean(detail).split()))
        if not isinstance(answer, dict):
            raise RemoteError(f"{self.host} does not answer as NDIF does. Check NDIF_HOST.")
        return answer

    def _unreachable(self, error: Exception, job_id: str | None = None) -> RemoteError:
        if isinstance(error, httpx.TimeoutException):
            cause = f"{self.host} did not answer within {self.patience:g} s"
        elif job_id or not isinstance(error, httpx.ConnectError):
            cause = f"The connection to {self.host} was lost ({self._clean(first_line(error))})"
        else:
            cause = f"Cannot connect to {self.host} ({self._clean(first_line(error))})"
        fix = "Check NDIF_HOST and the network, or try again later."
        return RemoteError(f"{cause}. {fix}", job_id=job_id)

    def expired(self, job_id: str) -> RemoteError:
        return RemoteError(
            f"The job {job_id} is unknown to {self.host}, or its result has expired "
            "(usually after an hour). Submit it again."
        )

    def _clean(self, text: Any, most: int = 300) -> str:
        """A server may quote the key back."""
        return (str(text).replace(_key(), "[key]") if _key() else str(text))[-most:].rstrip(".")


def model_key(name: str, revision: str | None, task: str) -> str:
    fields = {"repo_id": name, "revision": revision, "task": task}
    return f"{MODEL_CLASS}:{json.dumps(fields)}"


def _key() -> str:
    """Read when needed, so that no object of ours holds it."""
    return str(os.environ.get("NDIF_API_KEY", nnsight.CONFIG.API.APIKEY) or "").strip()


def _deployment(name: str, entry: JsonObject) -> Deployment:
    config = entry.get("config")
    with suppress(TypeError, ValueError):
        config = json.loads(config)  # type: ignore[arg-type]
    dtype = entry.get("dtype")
    return Deployment(
        name=entry.get("repo_id") or name,
        revision=entry.get("revision"),
        key=entry.get("model_key"),
        running=entry.get("application_state") == "RUNNING",
        dtype=str(dtype).removeprefix("torch.") if dtype else None,
        family=config.get("model_type") if isinstance(config, dict) else None,
        time_limit=entry.get("execution_timeout_seconds"),
        pinned=bool(entry.get("pinned") or entry.get("dedicated")),
        task=entry.get("task")
        or next(iter(re.findall(r'"task": *"([^"]+)"', str(entry.get("model_key")))), None),
    )
