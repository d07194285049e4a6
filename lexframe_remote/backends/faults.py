"""Turn a server's refusals and errors, which are text, into a cause and a fix."""

from __future__ import annotations

import builtins
import platform
import re
from importlib import metadata
from typing import Any

from ..engine.compare import CANNOT, MISMATCH, NO_DERIVATIVE, NO_WEIGHTS, REFUSED
from ..engine.finite import NOT_FINITE
from ..errors import MEMORY_SIGNS, InputError, LexFrameError, RemoteError
from ..models.structure import unreadable
from ..support.progress import duration_text

KEY_PAGE = "https://login.ndif.us"
COMPARED_PACKAGES = ("nnsight", "transformers", "torch")
VERSION_SIGNS = re.compile(
    r"minimum supported|UnpicklingError|ModuleNotFoundError|ImportError|Can't get attribute"
    r"|unknown opcode|incompatible|payload could not be read"
)
UNPINNED_SIGNS = re.compile(r"not (pinned|dedicated|a scheduled model)|hotswap", re.I)
FULL_SIGNS = re.compile(r"CANT_ACCOMMODATE|could not accommodate|ran out of room", re.I)
DEPLOYMENT_SIGNS = re.compile(r"could not (deploy|provision)|not hosted|Error starting model", re.I)
QUOTA_SIGNS = re.compile(r"runtime (limit|quota)|quota of runtime", re.I)
WAIT = re.compile(r"try again in ([0-9]+\.?[0-9]*) ?([smh])", re.I)
AUTOGRAD_SIGNS = re.compile(r"(autograd|backward).*(not supported|not allowed|refused)", re.I)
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
    if QUOTA_SIGNS.search(detail):
        return _quota_spent(host, detail)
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
    if QUOTA_SIGNS.search(last):
        return _quota_spent(host, last)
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
    if AUTOGRAD_SIGNS.search(last):
        return RemoteError(
            f"{host} refuses this key a backward pass ({last}). Readings, patches and edits need "
            "none; for derivatives, ask its operator for a trusted key."
        )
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
        return LexFrameError(
            f"{cause}. Load it in float32, without forward-only kernels; on a server, use a "
            "trusted key."
        )
    if NO_WEIGHTS in text:
        cause = text[text.find(NO_WEIGHTS) :].splitlines()[0]
        return InputError(
            f"{cause}. Ablate its whole attention, or choose another layer. Under flash attention, "
            'load the model with attn_implementation="sdpa".'
        )
    if CANNOT in text:
        return InputError(text[text.rfind(CANNOT) :].splitlines()[0])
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


def _quota_spent(host: str, words: str) -> RemoteError:
    wait = WAIT.search(words)
    seconds = float(wait[1]) * {"s": 1, "m": 60, "h": 3600}[wait[2].lower()] if wait else 60.0
    return RemoteError(
        f"This account's quota of runtime on {host} is spent ({words}). Run it again in "
        f"{duration_text(seconds)}; a calibration resumes, and so does a run with --resume.",
        retry_after=seconds,
    )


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
    """The server's built-in exception, where the traceback passes through a user's function."""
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
