"""Consecutive kernels run from C."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from kexp.kernels.cpp.sources import HERE
from kexp.runtime import apply, native, sequence
from tests.runtime import block
from tests.runtime.decoder import make, tokens

SOURCE = """
#include "host.h"
static bool scale(float* to, const float* from, float factor, double shift, bool fails) {
    *to = *from * factor + shift;
    return !fails;
}
KEXP_EXPORT(scale)
#include "sequence.inc"
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequence")
    (folder / "host.h").write_text((HERE / "include/host.h").read_text())
    (folder / "sequence.inc").write_text((HERE / "templates/sequence.cpp").read_text())
    (folder / "scale.cpp").write_text(SOURCE)
    return native.load(folder / "scale.cpp")


def test_a_table_passes_offsets_and_reals_and_stops_at_a_kernel_that_has_no_memory(library):
    def calls(bound, at, fails):
        (scale,) = bound
        scale(at + 4, at, 2, -0.5, fails)
        scale(at + 8, at + 4, -1.5, 0, False)

    table = sequence.Table()
    run = table.record(calls, (table.function(library, "scale"),), library)
    for fails, wanted in ((0, [3, 5.5, -8.25]), (1, [3, 5.5, 3])):
        values = torch.full((3,), 3.0)
        with pytest.raises(MemoryError) if fails else torch.no_grad():
            run(values.data_ptr(), fails)
        assert values.tolist() == wanted


def test_a_call_with_too_few_arguments_never_joins_a_table(library):
    with pytest.raises(ValueError, match="shorter"):
        sequence.Table().function(library, "scale")(0, 0)


@torch.no_grad()
def test_a_block_is_one_call_into_c(generated):
    handle, called = apply(model := block.make(), generated), []
    block.assert_like(model, block.make())
    sys.setprofile(lambda frame, event, function: event == "c_call" and called.append(function.__name__))
    try:
        model(block.X)
    finally:
        sys.setprofile(None)
    assert sum(handle.kernel_calls.values()) >= 2 * 5
    assert [name for name in called if name.startswith("run_")] == ["run_sequence"]


def test_threads_may_run_one_sequence_at_different_sizes(bundle):
    handle, eager = apply(model := make(), bundle, strict=True), make()
    calls = [(*tokens(2, length), None) for length in range(2, 34)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda call: model(*call)), calls))
    assert_close(found, [eager(*call) for call in calls])
    assert handle.calls == {"": len(calls)}
