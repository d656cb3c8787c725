"""The state that decisions share: the alpha budget spent so far, and the best kernel for each shape."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from kexp.errors import KexpError
from kexp.files import write_whole, writing
from kexp.gates import Gate
from kexp.records import Candidate, Shape

FORMAT = 1
NAME = r"\w[\w.-]{0,59}"


@dataclass
class Study:
    spent: int = 0  # confirmations that began and were not refunded
    incumbents: dict[Shape, Candidate] = field(default_factory=dict)
    subject: dict[str, str] = field(default_factory=dict)  # what every run of a named study must share
    bundle: str | None = None  # of the latest promotion
    path: Path | None = None  # None for a study that lasts one run

    def begin(self, gate: Gate) -> int:
        """Return this attempt's number. It is charged before any sample, so that an interrupt is not a free retry."""
        gate.admit(self.spent + 1)
        self.spent += 1
        self.save()
        return self.spent

    def promote(self, gate: Gate, shape: Shape, candidate: Candidate) -> None:
        self.spent -= gate.refunds
        self.incumbents[shape] = candidate
        self.save()

    def insist(self, subject: Mapping[str, object]) -> None:
        """Reject a run whose times or false-promotion bound would not be comparable with those of earlier runs."""
        for key, value in subject.items():
            if self.subject.setdefault(key, str(value)) != str(value) and self.path:
                raise KexpError(
                    f"The study {self.path.stem} has {key} {self.subject[key]}, and this run has {value}. "
                    "Go back to that, or start a study under another name."
                )

    def save(self) -> None:
        if self.path is None:
            return
        best = [
            {"shape": shape, "sha256": candidate.sha256, "candidate": dataclasses.asdict(candidate)}
            for shape, candidate in self.incumbents.items()
        ]
        content = {"format": FORMAT, "subject": self.subject, "spent": self.spent, "bundle": self.bundle}
        write_whole(self.path, json.dumps(content | {"incumbents": best}, indent=2), durable=True)


@contextmanager
def open_study(folder: Path, name: str | None) -> Iterator[Study]:
    """The named study, which no other run can open meanwhile. Without a name, a new one that is not kept."""
    if name is None:
        yield Study()
        return
    if not re.fullmatch(NAME, name):
        raise KexpError(f"study is {name!r}; give a name of up to 60 letters, digits, dots, dashes or underscores.")
    path, lock = folder / f"{name}.json", filelock.FileLock(folder / f"{name}.lock", blocking=False)
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise KexpError(
                f"Another run has the study {name} open. Its decisions go one at a time, so wait."
            ) from None
    try:
        yield _read(path) if path.exists() else Study(path=path)
    finally:
        lock.release()


def _read(path: Path) -> Study:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise KexpError(f"{path} has format {content['format']} and this kexp reads {FORMAT}. Upgrade kexp.")
        best = {tuple(each["shape"]): Candidate(**each["candidate"]) for each in content["incumbents"]}
        if [candidate.sha256 for candidate in best.values()] != [each["sha256"] for each in content["incumbents"]]:
            raise ValueError("an incumbent's sources have changed")
        if type(content["spent"]) is not int or content["spent"] < 0:
            raise ValueError("spent is not a count")
        return Study(content["spent"], best, dict(content["subject"]), content["bundle"], path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise KexpError(f"{path} is damaged ({error}). Restore it, or start a study under another name.") from None
