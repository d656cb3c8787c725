import math
from types import SimpleNamespace

import pytest
import torch

from kexp.bench.tolerance import Wrong
from kexp.models.accuracy.compare import check_outputs, relative_error

X = torch.tensor([3.0, 4.0])
LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, math.nan, -math.inf, LOWEST], [3.0, 4.0, math.nan, -math.inf, LOWEST], 0.1),
        ([0.0], [0.0], 0),
        ([1e-30], [0.0], math.inf),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [math.nan, 1.0], math.inf),
        ([10**9, 1], [10**9, 2], math.inf),
    ],
)
def test_the_error_is_relative_and_special_values_must_match(got, wanted, error):
    assert relative_error(torch.tensor(got), torch.tensor(wanted)) == pytest.approx(error)


@pytest.mark.parametrize(
    ("got", "message"),
    [
        ({"big": 1e9 * X, "small": 1.001 * X}, r"output\['small'\] has a relative error of 0.001"),
        ({"big": 1e9 * X, "small": X.double()}, "torch.float64"),
        ({"big": 1e9 * X, "small": X[None]}, r"\[1, 2\]"),
        ({"big": 1e9 * X, "small": None}, "NoneType"),
        ((1e9 * X, X), "not laid out"),
    ],
)
def test_every_output_is_held_to_the_tolerance_on_its_own(got, message):
    with pytest.raises(Wrong, match=message):
        check_outputs(got, {"big": 1e9 * X, "small": X}, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": 2 * X}, r"layers\[0\]\.keys has a relative error of 1"),
        ({"length": 3}, "length is 3, where eager gives 2"),
        ({"loss": 0.6}, "loss has a relative error"),
        ({"array": X.numpy() + 1}, "array has a relative error"),
    ],
)
def test_what_objects_in_an_output_hold_is_compared_too(change, message):
    def output(**changed):
        layer = SimpleNamespace(**{"keys": X, "length": 2, "loss": 0.5, "array": X.numpy()} | changed)
        layer.cache = SimpleNamespace(layers=[layer])
        return X, layer.cache

    assert check_outputs(output(), output(), 1e-5) == 0
    with pytest.raises(Wrong, match=message):
        check_outputs(output(**change), output(), 1e-5)


def test_only_an_object_beside_the_tensors_may_round_more_freely():
    got, wanted = SimpleNamespace(keys=X * (1 + 5e-5)), SimpleNamespace(keys=X)
    assert check_outputs((X, got), (X, wanted), 1e-5) == 0
    with pytest.raises(Wrong, match="keys has a relative error"):
        check_outputs(got, wanted, 1e-5)
