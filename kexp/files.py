"""Atomic writes, with errors that users can act on."""

import csv
import io
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kexp.errors import KexpError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KexpError(
            f"Cannot write {path}: {error.strerror or error}. Free some space, or work in a writable folder."
        ) from error


@contextmanager
def drafting(path: Path, durable: bool = False) -> Iterator[Path]:
    """A file that replaces `path` once it is written, so that readers see the old content or the new.

    With `durable`, that holds after a power cut too.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if durable:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str, durable: bool = False) -> None:
    with drafting(path, durable) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    def inert(cell: object) -> object:
        """A spreadsheet would run such text as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, line) for line in [rows[0], *(row.values() for row in rows)])
    write_whole(path, text.getvalue())
