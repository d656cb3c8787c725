"""The Jinja set-up for generated sources and for the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2


def templates(folder: Path, **filters: Callable[..., Any]) -> jinja2.Environment:
    """An undefined name is an error, and values are escaped in HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= filters
    return environment
