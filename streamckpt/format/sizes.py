"""Sizes as people type them."""

from __future__ import annotations

import re

from .errors import UsageError

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, option: str) -> int:
    count = size if type(size) is int else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        count = int(float(match[1][:30]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise UsageError(f"{option} is a size such as '5GB', '500 MiB' or a number of bytes, not {size!r:.80}.")
    return count
