"""The files that C++ candidates are made from."""

import re
import textwrap
from pathlib import Path

from kexp.templating import templates

HERE = Path(__file__).parent
INCLUDE = HERE / "include"

# Register tiles of GEMMs and attention, as (rows, vectors) for 32 vector registers (AVX-512, NEON) and for 16 (AVX2).
# With 32 registers both hold 24 accumulators, and their panels divide different N evenly. With 16, a 4x3 tile spills.
TILES = {"6x4": {32: (6, 4), 16: (6, 2)}, "8x3": {32: (8, 3), 16: (5, 2)}}


def _comment(text: str, marker: str) -> str:
    """Lines that stay a comment in C++ and in Python, whatever a user's file put in the text."""
    plain = re.sub(r"[^\n -~]|\\|coding(?=[:=])", " ", text)
    return "\n".join(f"{marker} {part}" for line in plain.splitlines() for part in textwrap.wrap(line, 116))


_TEMPLATES = templates(HERE / "templates", comment=_comment)


def fill(kind: str, native_file: str, **values: object) -> dict[str, str]:
    """A candidate's sources, from the two templates of its kind. With its headers, a bundle is self-contained."""
    launcher = _TEMPLATES.get_template(f"{kind}.py.jinja").render(values, native_file=native_file)
    return {"kernel.py": launcher} | native_sources(kind, native_file, **values)


def native_sources(kind: str, file: str, **values: object) -> dict[str, str]:
    native = _TEMPLATES.get_template(f"{kind}.cpp.jinja").render(values)
    return {file: native} | _headers(native)


def _headers(source: str) -> dict[str, str]:
    """The headers that a source includes, directly or through one another."""
    found = {}
    for name in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
        found[name] = (INCLUDE / name).read_text()
        found |= _headers(found[name])
    return found
