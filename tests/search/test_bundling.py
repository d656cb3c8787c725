"""A bundle's binaries for CPUs other than the one that made it."""

import shutil
import subprocess

import pytest
import torch

from kexp import compiler, runtime
from kexp.kernels import cpp
from kexp.kernels.family import Request
from kexp.models.sources.tiny import TinyTransformer
from kexp.records import Candidate, DeviceSpec, OpSpec, Workload
from kexp.runtime import isa, native
from kexp.search.bundling import write_kernel

pytestmark = pytest.mark.skipif(not isa.AVX2.features <= isa.cpu_features(), reason="needs AVX2")
OLD_GCC = next(filter(shutil.which, ["g++-9", "x86_64-conda-linux-gnu-g++"]), None)


@pytest.fixture(autouse=True)
def all_levels(portable_levels, monkeypatch):
    monkeypatch.setattr(isa, "PORTABLE", portable_levels)


@pytest.mark.full
def test_a_models_bundle_runs_at_every_level_with_no_compiler(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = TinyTransformer(2, 64).eval().requires_grad_(False)
    inputs = [(ids := torch.randint(1, 50, shape), ids, None) for shape in [(2, 24), (3, 37), (2, 5)]]
    compiler.write_bundle(tmp_path, compiler.generate(compiler.find_regions(model, [(inputs[0], {})])), {})
    wanted = [model(*each) for each in inputs]
    monkeypatch.setenv("CXX", "no-such-compiler")
    for level in (level for level in isa.PORTABLE if level.features <= isa.cpu_features() and not level.only_for):
        monkeypatch.setattr(native, "cpu_features", lambda level=level: level.features)
        with runtime.apply(model, tmp_path) as handle:
            torch.testing.assert_close([model(*each) for each in inputs], wanted)
            loaded = {library._name.split(".")[-2] for library in handle._shared.kernels.values()}
        assert (handle.calls, handle.fallbacks, loaded) == ({"": 3}, {}, {level.name})
    if shutil.which("objdump"):  # this CPU may run what one with only AVX2 would not
        listing = subprocess.check_output(["objdump", "-d", *tmp_path.rglob("*.avx2.so")], text=True)
        assert "%ymm" in listing
        assert not any(register in listing for register in ("%zmm", "%k", "mm16"))


def test_a_level_that_does_not_build_is_left_out_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "cpu_features", lambda: isa.AVX2.features)
    with pytest.warns(UserWarning, match="(?s)no avx512 binary of k.cpp.*too wide"):
        write_kernel(tmp_path, Candidate("cpp", "narrow", {"k.cpp": "#if __AVX512F__\n#error too wide\n#endif\n"}))
    assert [path.suffixes[-2] for path in tmp_path.rglob("*.so")] == [".avx2"]


@pytest.mark.full
@pytest.mark.skipif(OLD_GCC is None, reason="needs GCC 9")
@pytest.mark.parametrize(
    ("op", "shape"), [(OpSpec("softmax"), (8, 64)), (OpSpec("linear", {"has_bias": True}), (8, 64, 64))]
)
def test_gcc_9_builds_every_level(op, shape, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", OLD_GCC)
    write_kernel(tmp_path, cpp.propose(Request(Workload(op, shape), DeviceSpec(), 1))[0])
    assert {path.suffixes[-2] for path in tmp_path.rglob("*.so")} == {".avx2", ".avx512"}
