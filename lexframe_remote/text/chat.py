"""A chat template under the caller's options."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any

from ..context import warn
from ..errors import InputError

CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def template_arguments(template: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """For ``apply_chat_template``. The option "date" stands in for a template's clock."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise InputError('Give template options by name, such as {"enable_thinking": False}.')
    known = set(re.findall(r"\w+", template)) | ({"date"} if CLOCK.search(template) else set())
    for name in options.keys() - known:
        warn(f"This model's chat template has no option {name!r}, so it changes nothing.")
    if CLOCK.search(template) and "date" in options:
        day = _day(options["date"])
        template = CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), template)
    elif CLOCK.search(template) and "date_string" not in options:
        warn(
            "The chat template can put today's date in the prompt, and so change the results from "
            "day to day. Fix it with the template option date=2026-01-31."
        )
    return {"chat_template": template, **options}


def _day(date: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"Cannot read the date {date!r}. Write it as 2026-01-31.") from None
