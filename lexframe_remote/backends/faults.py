"""Turn a server's refusals and errors, which are text, into a cause and a fix."""

from __future__ import annotations

import builtins
import platform
import re
from importlib import metadata
from typing import Any

from ..engine.checks.compare import MISMATCH, NO_DERIVATIVE, NO_WEIGHTS, REFUSED
from ..engine.finite import NOT_FINITE
from ..errors import InputError, LexFrameError, RemoteError
from ..models.structure import unreadable

KEY_PAGE = "https://login.ndif.us"
COMPARED_PACKAGES = ("nnsight", "transformers", "torch")
VERSION_SIGNS = re.compile(
    r"minimum supported|UnpicklingError|ModuleNotFoundError|ImportError|Can't get attribute"
    r"|unknown opcode|incompatible|payload could not be read"
)
MEMORY_SIGNS = re.compile(r"out of memory|OutOfMemory|MemoryError|can't allocate memory", re.I)
UNPINNED_SIGNS = re.compile(r"not (pinned|dedicated|a scheduled model)|hotswap", re.I)
FULL_SIGNS = re.compile(r"CANT_ACCOMMODATE|could not accommodate|ran out of room", re.I)
DEPLOYMENT_SIGNS = re.compile(r"could not (deploy|provision)|not hosted|Error starting model", re.I)
DEVICE_SIGNS = re.compile(r"same device|is on cuda:\d+, different from")


class JobCrashed(RemoteError):
    """A job ended in an error that we have no better words for."""

    def __init__(self, host: str, cause: str) -> None:
        super().__init__(
            f"The job failed on {host}: {cause}. Run `lexframe doctor` to find out why."
        )
        self.cause = cause


def own_versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in COMPARED_PACKAGES}
    return {"python": platform.python_version(), **packages}


def versions_text(versions: dict[str, str]) -> str:
    return (
        ", ".join(f"{name} {version}" for name, version in versions.items()) or "unknown versions"
    )


def refusal(server: Any, status: int, detail: str) -> RemoteError:
    """For an HTTP status of 400 or more."""
    host = server.host
    if UNPINNED_SIGNS.search(detail):
        return _unpinned(server, "")
    if status == 401 and not server.has_key():
        return RemoteError(f"{host} needs an API key. Get one at {KEY_PAGE} and set NDIF_API_KEY.")
    if VERSION_SIGNS.search(detail):
        return _misfit(server, detail)
    if status in (401, 403) or "API key" in detail:
        return RemoteError(
            f"{host} refuses the API key. Check NDIF_API_KEY, or get a new key at {KEY_PAGE}."
        )
    if status == 413 or "parsing the body" in detail:
        return RemoteError(
            f"{host} refused the upload ({detail or status}). Lower --rank or --upload-budget, "
            "or ask its operator to accept larger requests."
        )
    if status >= 500 or status == 429:
        return RemoteError(f"{host} is not taking jobs ({status}: {detail}). Try again later.")
    return RemoteError(f"{host} refused the request ({status}: {detail}). Check NDIF_HOST.")


def failure(server: Any, text: str, model: str, function_files: list[str]) -> Exception:
    """For a job that ended in an error. ``function_files`` hold the user's edit functions."""
    host, last = server.host, _last_error(text)
    if limit := re.search(r"execution timeout of ([0-9]+\.?[0-9]*)", text):
        return RemoteError(
            f"The job passed the time limit of {host}, {float(limit[1]):g} s. "
            "Ask for fewer prompts, layers or positions at once.",
            time_limit=float(limit[1]),
        )
    if UNPINNED_SIGNS.search(last):
        return _unpinned(server, model)
    if FULL_SIGNS.search(text):
        return RemoteError(
            f"{host} is full, and has no room to start {model} now. Try again later. "
            + server.suggest(model)
        )
    if DEPLOYMENT_SIGNS.search(text) and not VERSION_SIGNS.search(text):
        cause = f"{model} is not hosted on {host}, or does not start there"
        return RemoteError(f"{cause} ({last}). {server.suggest(model)}")
    if MEMORY_SIGNS.search(text):
        return RemoteError(
            f"{host} ran out of memory. Lower --memory-budget (memory_budget=), or use a shorter "
            "prompt."
        )
    if users := _users_error(text, last, host, function_files):
        return users
    if verdict := engine_verdict(last):
        return RemoteError(f"On {host}: {verdict}")
    if DEVICE_SIGNS.search(last):
        return RemoteError(
            f"{host} spreads {model} over several GPUs, and NDIF 0.1.2 puts what a sandbox "
            "reads or sets on the first. The general route and edit functions need a later "
            "NDIF, or a trusted key."
        )
    if VERSION_SIGNS.search(text):
        return _misfit(server, last)
    return JobCrashed(host, last)


def engine_verdict(text: str, broken_weight: str | None = None) -> LexFrameError | None:
    """The error for one of the engine's own findings, which come as text."""
    if MISMATCH in text:
        return LexFrameError(
            f"{text[text.find(MISMATCH) :].splitlines()[0]}. Its readings would be wrong. Remove "
            "its hooks, use float32, or let it run its own layers with --route general (route=)."
        )
    if REFUSED in text:
        return unreadable(text.partition(REFUSED)[2].strip().splitlines()[0])
    if NO_DERIVATIVE in text:
        cause = text[text.find(NO_DERIVATIVE) :].splitlines()[0]
        return LexFrameError(f"{cause}. Run it on your own machine, or with a trusted key.")
    if NO_WEIGHTS in text:
        cause = text[text.find(NO_WEIGHTS) :].splitlines()[0]
        return InputError(f"{cause}. Ablate its whole attention, or choose another layer.")
    if NOT_FINITE not in text:
        return None
    if broken_weight:
        return LexFrameError(
            f"The model's weight {broken_weight} holds NaN or infinity. Load an undamaged copy."
        )
    dtype = text.partition(NOT_FINITE)[2].split()[0]
    fix = (
        "a smaller edit, or check the model" if dtype == "float32" else "float32, or a smaller edit"
    )
    return LexFrameError(f"The model gave NaN or infinity in {dtype}. Use {fix}.")


def _unpinned(server: Any, model: str) -> RemoteError:
    return RemoteError(
        f"{model or 'This model'} is not pinned on {server.host}, and this key runs only pinned "
        f"models. {server.suggest(model)}"
    )


def _misfit(server: Any, detail: str) -> RemoteError:
    return RemoteError(
        f"Versions do not fit ({detail}): {server.host} has {versions_text(server.versions())}; "
        f"this machine has {versions_text(own_versions())}. Install the server's nnsight."
    )


def _last_error(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["no reason given"]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return (errors or lines)[-1][:300].rstrip(".")


def _users_error(text: str, last: str, host: str, function_files: list[str]) -> Exception | None:
    """The same built-in exception, where the traceback passes through a user's function."""
    frames = re.findall(r'File "(?:\[[^"]*?\] )?([^"]+)", line (\d+)', text)
    places = [f"{file}, line {line}" for file, line in frames if file in function_files]
    if not places:
        return None
    name, _, message = last.partition(": ")
    kind = getattr(builtins, name, None)
    where = f"(in your edit function at {places[-1]}, on {host})"
    if (
        isinstance(kind, type)
        and issubclass(kind, Exception)
        and not issubclass(kind, UnicodeError)
    ):
        error = kind(f"{message} {where}")
    else:
        error = RuntimeError(f"{last} {where}")
    error.add_note(text)
    return error
