"""Random row programs, rendered with random tuning, against NumPy in float64."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import special

from kexp.kernels.cpp.rows.render import Tuning, render
from kexp.kernels.rowir import trace
from kexp.runtime.kernel import import_entry

# Each step in PyTorch and in NumPy. All are continuous and keep values of order 1, so that one tolerance fits all.
STEPS = {
    "add": (lambda a, b, axis: (a + b) / 2,) * 2,
    "sub": (lambda a, b, axis: (a - b) * 0.5,) * 2,
    "mul": (lambda a, b, axis: a * b.tanh(), lambda a, b, axis: a * np.tanh(b)),
    "div": (lambda a, b, axis: a / (1 + b * b),) * 2,
    "maximum": (lambda a, b, axis: torch.maximum(a, -b), lambda a, b, axis: np.maximum(a, -b)),
    "where": (lambda a, b, axis: torch.where(a < b, a, b), lambda a, b, axis: np.minimum(a, b)),
    "exp": (lambda a, b, axis: (-a.abs()).exp(), lambda a, b, axis: np.exp(-np.abs(a))),
    "log": (lambda a, b, axis: (a * a + 2).sqrt().log(), lambda a, b, axis: np.log(a * a + 2) / 2),
    "erf": (lambda a, b, axis: a.erf(), lambda a, b, axis: special.erf(a)),
    "centre": (lambda a, b, axis: a - b.mean(axis, True), lambda a, b, axis: a - b.mean(axis, keepdims=True)),
    "max": (lambda a, b, axis: a.amax(axis, True), lambda a, b, axis: a.max(axis, keepdims=True)),
    "min": (lambda a, b, axis: a + b.amin(axis, True) / 4, lambda a, b, axis: a + b.min(axis, keepdims=True) / 4),
    "softmax": (lambda a, b, axis: a.softmax(axis), lambda a, b, axis: special.softmax(a, axis)),
}
RECIPES = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 5)), min_size=5, max_size=10)
TUNINGS = st.builds(
    Tuning,
    lanes=st.sampled_from([16, 8, 4]),
    unroll=st.sampled_from([2, 1]),
    accumulators=st.sampled_from([2, 1]),
    keep=st.booleans(),
    overlap=st.booleans(),
    rows_per_task=st.sampled_from([0, 1, 5]),
    stream=st.booleans(),
)
SHAPES = [(5, 1, 3), (1, 3, 17), (7, 9, 64), (2, 131, 35), (1, 1, 40003)]


def run(recipe, side, axis, *inputs):
    values = list(inputs)
    for name, back in recipe:
        values.append(STEPS[name][side](values[-1], values[-min(back + 1, len(values))], axis))
    return values[-1], values[-3]


def check(folder, recipe, tuning, axis):
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        row, column = list(shape), [shape[axis]] + [1] * (-1 - axis)
        row[axis] = 1
        return [torch.randn(size, generator=generator) + 0.5 for size in (row, shape, column, shape)]

    def function(row, y, column, x):
        return run(recipe, 0, axis, row, y, column + 0 * x, x)

    for shape in SHAPES if axis == -1 else SHAPES[3:4]:
        arguments = draw(shape)
        if shape == SHAPES[0] or axis != -1:
            for name, text in render("random", "", trace(function, draw(SHAPES[3])), tuning).items():
                (folder / name).write_text(text)
            kernel = import_entry(folder, "kernel.py:kernel")
        row, y, column, x = (argument.double().numpy() for argument in arguments)
        for got, wanted in zip(kernel(*arguments), run(recipe, 1, axis, row, y, column + 0 * x, x), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.astype(np.float32), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("axis", "examples"), [(-1, 6), (-2, 3), pytest.param(-1, 30, marks=pytest.mark.full)])
def test_a_random_program_computes_what_numpy_does(tmp_path_factory, axis, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(RECIPES, TUNINGS)
    def holds(recipe, tuning):
        check(tmp_path_factory.mktemp("program"), recipe, tuning, axis)

    holds()
