"""Finds the problems in a folder, and each one's solutions in another. No file is run."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kexp.errors import KexpError
from kexp.user.files import MAX_BYTES

SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel", re.IGNORECASE)  # as KernelBench names solutions
LEVEL = re.compile(r"level[ _-]?(\d+)", re.IGNORECASE)
NUMBER = re.compile(r"(\d+)(?:[ _-]|$)")
NOT_SEARCHED = ("__pycache__", "mlruns")  # which holds a copy of every problem that was run


@dataclass(frozen=True)
class SuiteFile:
    path: Path
    name: str  # relative to the folder that was given
    level: int | None  # from its own name, or else from the nearest folder's
    number: int | None


@dataclass(frozen=True)
class Suite:
    problems: dict[SuiteFile, list[SuiteFile]]  # in natural order, each with its solutions
    unused: list[str]  # the Python files that are neither a problem nor a solution to one


def read_suite(folder: Path, solutions: Path | None = None) -> Suite:
    theirs = _python_files(solutions) if solutions else []
    apart = {file.path for file in theirs} if solutions and not folder.is_relative_to(solutions) else set()
    files = [file for file in _python_files(folder) if file.path not in apart]
    problems: dict[SuiteFile, list[SuiteFile]] = {file: [] for file in files if _is_problem(file)}
    if not problems:
        raise KexpError(f"No .py file in {folder} or its subfolders defines a problem: Model and get_inputs().")
    own = {problem.path for problem in problems}
    for solution in theirs:
        is_eligible = solution.path not in own or _defines(solution.path, "ModelNew")
        if is_eligible and (problem := _solved_by(solution, list(problems))):
            problems[problem].append(solution)
    if solutions and not any(problems.values()):
        raise KexpError(
            f"No file in {solutions} is named after a problem. Give a solution its problem's file name, or one such "
            "as level_1_problem_23_sample_0_kernel.py."
        )
    for problem, matched in problems.items():
        if len(levels := {solution.level for solution in matched} - {None}) > 1:
            raise KexpError(f"{problem.name} matches solutions of {len(levels)} levels. Put it in a folder levelN.")
    used = own | {solution.path for matched in problems.values() for solution in matched}
    unused = {file.path: file.name for file in (*files, *theirs) if file.path not in used}
    return Suite(problems, list(unused.values()))


def _python_files(root: Path) -> list[SuiteFile]:
    found = []
    for path in _walk(root, set()):
        parts, sample = path.relative_to(root).parts, SAMPLE.fullmatch(path.stem)
        levels = (int(match[1]) for part in (*parts[-2::-1], root.name) if (match := LEVEL.fullmatch(part)))
        number = NUMBER.match(path.stem)
        place = (int(sample[1]), int(sample[2])) if sample else (next(levels, None), number and int(number[1]))
        name = "/".join(parts).encode(errors="backslashreplace").decode()
        found.append(SuiteFile(path, name, *place))
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, once. Hidden entries and virtual environments are left out."""
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=_natural_order)
    except OSError as error:
        raise KexpError(f"Cannot list {folder}: {error.strerror}.") from None
    for path in (path for path in entries if not path.name.startswith(".")):
        if os.path.isdir(path):  # noqa: PTH112  (`Path.is_dir` raises on a link that may not be followed)
            if not (path.name in NOT_SEARCHED or path.resolve() in seen or os.path.lexists(path / "pyvenv.cfg")):
                yield from _walk(path, seen)
        elif path.suffix.lower() == ".py":
            yield path


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _defines(path: Path, name: str) -> bool:
    """By its text, so that a problem with a syntax error or in another encoding still counts, as one that failed."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES).replace(b"\0", b"").decode("ascii", errors="ignore")
    except OSError as error:
        raise KexpError(f"Cannot read {path}: {error.strerror}.") from None
    return bool(re.search(rf"^((class|def) +{name}\b|{name} *=|from .* import .*\b{name}\b)", text, re.MULTILINE))


def _is_problem(file: SuiteFile) -> bool:
    """A numbered file that lacks a part is a faulty problem. Any other is a helper."""
    has_model, has_inputs = _defines(file.path, "Model"), _defines(file.path, "get_inputs")
    if SAMPLE.fullmatch(file.path.stem) or (_defines(file.path, "ModelNew") and not has_model):
        return False
    return (has_model and has_inputs) or (file.number is not None and (has_model or has_inputs))


def _solved_by(solution: SuiteFile, problems: Sequence[SuiteFile]) -> SuiteFile | None:
    alike = [each for each in problems if None in (each.level, solution.level) or each.level == solution.level]
    if SAMPLE.fullmatch(solution.path.stem):
        found = [each for each in alike if each.number == solution.number]
    else:
        found = [each for each in alike if each.path.stem.casefold() == solution.path.stem.casefold()]
        found = [each for each in found if each.name.casefold() == solution.name.casefold()] or found
    if len(found) > 1:
        raise KexpError(
            f"The solution {solution.name} could be for {found[0].name} or {found[1].name}. Give it the same "
            "subfolder and file name as its problem."
        )
    return found[0] if found else None
