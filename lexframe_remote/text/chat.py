"""Chat messages, and a chat template under the caller's options."""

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


def with_text_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A message with its parts joined, or with empty text where it only calls tools."""
    if not isinstance(message.get("role"), str):
        raise InputError('Each chat message needs a "role" and a "content", both text.')
    return {**message, "content": "".join(_texts_of(message))}


def shows_contents(rendered: str, messages: list[Mapping[str, Any]]) -> bool:
    """Whether a template has written each message's text, and no list or None as Python would."""
    texts = [text for message in messages for text in _texts_of(message)]
    others = [each.get("content") for each in messages if not isinstance(each.get("content"), str)]
    are_shown = all(text.strip() in rendered for text in texts)
    return are_shown and not any(str(content) in rendered for content in others)


def _texts_of(message: Mapping[str, Any]) -> list[str]:
    content = message.get("content")
    if isinstance(content, str):
        return [content]
    if content is None and message.get("tool_calls"):
        return []
    if not isinstance(content, list | tuple):
        raise InputError('Each chat message needs a "role" and a "content", both text.')
    for part in content:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise InputError(
                'A part of a message is not text. Give parts such as {"type": "text", "text": '
                '"Hello"}: images and sound cannot be read.'
            )
    return [part["text"] for part in content]


def _day(date: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"Cannot read the date {date!r}. Write it as 2026-01-31.") from None
