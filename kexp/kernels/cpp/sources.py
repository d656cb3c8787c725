"""The files that C++ candidates are made from."""

from pathlib import Path

from kexp.templating import templates

HERE = Path(__file__).parent

_TEMPLATES = templates(HERE / "templates")


def headers(*more: str) -> dict[str, str]:
    """The headers that every kernel includes. They travel with each candidate, so that a bundle stands alone."""
    return {name: (HERE / "include" / name).read_text() for name in ("simd.h", "maths.h", "host.h", *more)}


def fill(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
