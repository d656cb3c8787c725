"""Compiles a case, plays it with the bundle and without, and compares."""

import contextlib
import functools
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from kexp.runtime import kv_cache
from tests.differential import compiling
from tests.differential.comparing import Difference, Jitter, first_difference
from tests.differential.twin import imported

NAME = "random_model"
JITTERED_PLAYS = 3


@dataclass(frozen=True)
class Verdict:
    difference: Difference | None
    tally: Counter = field(default_factory=Counter)  # `calls`, and those served at the `root` and in any `region`
    fallbacks: Counter = field(default_factory=Counter)  # by reason


@mock.patch.object(kv_cache, "MIN_BYTES", 0)  # so that caches of any size grow in place
def check(case):
    with tempfile.TemporaryDirectory(prefix="kexp-fuzz-") as name:
        folder = Path(name)
        traced = _write(folder / "traced", case, ())
        deployed = _write(folder / "deployed", case, case.edits) if case.reimport else traced
        expected = _play_eager(case, deployed)
        with contextlib.ExitStack() as stack:
            twin = stack.enter_context(imported(traced, NAME, folder / "bundle"))
            try:
                _compile(case, twin)
            except Exception:
                return Verdict(Difference("compile error", traceback.format_exc(-3)))
            if case.reimport:
                stack.close()
                twin = stack.enter_context(imported(deployed, case.reimport, twin.bundle))
            found = [twin.play(step) for step in case.steps]
            twin.undo()
        jittered = functools.cache(lambda: [_play_eager(case, deployed, Jitter(n)) for n in range(JITTERED_PLAYS)])
        return Verdict(first_difference(expected, found, jittered), twin.tally, twin.fallbacks)


def _write(folder, case, edits):
    folder.mkdir()
    for name, text in (("model.py", case.model), ("helpers.py", case.helpers)):
        for old, new in edits:
            text = text.replace(old, new)
        (folder / name).write_text(text)
    return folder


def _compile(case, twin):
    for step in case.setup:
        twin.run(step)
    twin.bundle.mkdir()
    calls = [lambda _, step=step: twin.run(step) for step in case.traced]
    compiling.compile(twin.names["model"], calls, twin.bundle, **case.options)
    twin.forget_tracing()
    twin.tally.clear()


def _play_eager(case, folder, mode=None):
    with imported(folder, case.reimport or NAME) as twin, mode or contextlib.nullcontext():
        for step in () if case.reimport else case.setup + case.traced:
            twin.run(step)
        twin.forget_tracing()
        return [twin.play(step) for step in case.steps]
