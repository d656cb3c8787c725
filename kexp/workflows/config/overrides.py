"""Writes keys and values as `key=value` words, for the commands that results and hints contain."""

import re


def quoted(key: str, text: str) -> str:
    """In Hydra's grammar a backslash is doubled only where a quote follows it, the closing one included."""
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", r"\'")
    return f"{key}='{escaped}'"
