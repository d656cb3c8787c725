"""The templates that Triton candidates are made from."""

from pathlib import Path

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
# For text that goes into a docstring, and may be a user's.
_TEMPLATES.filters["quoted"] = lambda text: text.encode("unicode_escape").decode().replace('"', "'")


def fill(template: str, **values: object) -> dict[str, str]:
    """A candidate's sources: one file, which needs only torch and Triton."""
    return {"kernel.py": _TEMPLATES.get_template(template).render(values)}


def power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
