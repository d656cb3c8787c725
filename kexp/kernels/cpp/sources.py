"""The files that C++ candidates are made from."""

from pathlib import Path

from kexp.templating import templates

HERE = Path(__file__).parent

_TEMPLATES = templates(HERE / "templates")


def headers(*more: str) -> dict[str, str]:
    """Return the shared headers and `more`. Each candidate includes them, so that a bundle is self-contained."""
    return {name: (HERE / "include" / name).read_text() for name in ("simd.h", "maths.h", "host.h", *more)}


def fill(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
