"""The grid on the page as a file: some methods' readings, each perhaps with the unedited one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..results.base import Row
from ..results.readings import Comparison, Reading
from ..support.records import JsonObject
from ..views.page import write_page
from .forms import require_small
from .session import Session

MOST_METHODS = 16


class ShownReadings(NamedTuple):
    """``before`` is empty unless the difference is shown. ``view`` is the page's own state."""

    after: Comparison
    before: Comparison
    view: JsonObject

    def rows(self) -> Iterator[Row]:
        for method, reading in self.after.items():
            before = self.before.get(method)
            yield from reading.rows() if before is None else _with_changes(reading, before)

    def save_html(self, path: Path) -> None:
        write_page([self.after], path, self.before, self.view)


def shown_readings(session: Session, sent: JsonObject) -> ShownReadings:
    """``after`` and ``before`` list the arguments of ``read``."""
    sides, view = [sent.get("after", []), sent.get("before", [])], sent.get("view", {})
    are_calls = all(
        isinstance(calls, list) and all(isinstance(each, dict) for each in calls) for calls in sides
    )
    if not (are_calls and sides[0] and isinstance(view, dict)):
        raise InputError('A grid is of the readings "after", a list of arguments. Give that.')
    if max(map(len, sides)) > MOST_METHODS:
        raise InputError(f"A grid has {MOST_METHODS} methods at most. Give fewer.")
    readings = ([session.call("read", call) for call in calls] for calls in sides)
    after, before = (Comparison({each.info.method: each for each in side}) for side in readings)
    for side in (after, before):
        require_small(side)
    return ShownReadings(after, before, view)


def _with_changes(after: Reading, before: Reading) -> Iterator[Row]:
    """A top token that was not among the unedited reading's has no numbers of before."""
    known: dict[tuple[int, ...], Row] = {}
    firsts: dict[tuple[int, int], Row] = {}
    for row in before.rows():
        firsts.setdefault((row["layer"], row["position"]), row)
        known[row["layer"], row["position"], row["token_id"]] = row
    for row in after.rows():
        old = known.get((row["layer"], row["position"], row["token_id"]), {})
        was = old.get("probability")
        yield row | {
            "top_token_before": firsts.get((row["layer"], row["position"]), {}).get("token"),
            "rank_before": old.get("rank"),
            "probability_before": was,
            "probability_change": None if was is None else row["probability"] - was,
        }
