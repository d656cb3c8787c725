"""A kernel is wrong only when it is: what the machine cannot run gets another verdict, with the cause."""

import dataclasses

import pytest

from kexp import devices, ops
from kexp.bench.bench import Bench
from kexp.bench.validate import Validator
from kexp.bench.worker import Limits
from kexp.errors import KexpError
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.user import kernels

WORKLOAD = Workload(OpSpec("rmsnorm", {"eps": 1e-5}), (16, 64))
TRITON = """
import torch, triton, triton.language as tl
from triton.language.extra import libdevice
KEXP = {{"contiguous": True, "fixed_shape": True}}

{decorator}
@triton.jit
def norm(x_ptr, weight_ptr, out_ptr, eps):
    columns = tl.arange(0, {width})
    x = tl.load(x_ptr + tl.program_id(0) * 64 + columns).to(tl.float32)
    y = x * {rsqrt}(tl.sum(x * x) / 64 + {eps}) * tl.load(weight_ptr + columns).to(tl.float32)
    tl.store(out_ptr + tl.program_id(0) * 64 + columns, y)

def kernel(x, weight, eps):
    out = torch.empty_like(x)
    norm[(len(x),)](x, weight, out, eps)
    return out
"""
AUTOTUNE = "@triton.autotune([triton.Config({}, num_warps=1), triton.Config({}, num_warps=2)], key=[])"


def in_triton(**changes):
    pytest.importorskip("triton")
    return TRITON.format(**{"decorator": "", "width": 64, "rsqrt": "tl.rsqrt", "eps": "eps"} | changes)


def validating(folder, limits):
    with Bench(DeviceSpec(), limits) as bench:
        bench.attach(folder, folder / "workers.log")

        def validate(source, workload=WORKLOAD):
            (folder / "k.py").write_text(source)
            [candidate] = kernels.propose(str(folder / "k.py"), workload)
            for name, text in candidate.sources.items():
                (folder / candidate.sha256 / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / candidate.sha256 / name).write_text(text)
            return bench.validate(workload, candidate, 0)

        yield validate


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    yield from validating(tmp_path_factory.mktemp("plain"), Limits(memory_gib=0.75))


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        validate = next(bench := validating(tmp_path_factory.mktemp("interpreted"), Limits()))
    yield validate
    bench.close()


def assert_unchecked(trial, cause):
    assert (trial.status, trial.failure.kind) == ("build_error", "environment"), trial.reason
    assert cause in trial.reason


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "dtype", "cause"),
    [
        ({"rsqrt": "libdevice.rsqrt"}, "float32", "has no libdevice"),
        ({"eps": "eps.to(tl.float32)"}, "float32", "a float argument"),
        ({"decorator": AUTOTUNE}, "float32", "triton.autotune"),
        ({}, "bfloat16", "computes bfloat16 wrongly"),
    ],
)
def test_a_gap_in_tritons_interpreter_is_not_the_kernels_fault(interpreted, changes, dtype, cause):
    assert_unchecked(interpreted(in_triton(**changes), dataclasses.replace(WORKLOAD, dtype=dtype)), cause)


@pytest.mark.full
def test_the_interpreter_still_tells_right_from_wrong(interpreted):
    assert interpreted(in_triton(eps="eps + 0.1")).failure.kind == "value"
    trial = interpreted(in_triton(width=48))
    assert trial.failure.kind == "exception" and "in arange" in trial.reason


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("assert x.is_cuda", "needs device=cuda"),
        ("return torch.empty(3, device='cuda:99')", "needs device=cuda"),
        ("return torch.empty(2**50)", "too little free memory"),
    ],
)
def test_a_missing_gpu_or_memory_is_not_the_kernels_fault(plain, body, cause):
    assert_unchecked(plain(f"import torch\ndef kernel(x, weight, eps):\n    {body}\n"), cause)


@pytest.mark.full
def test_triton_with_neither_a_gpu_nor_its_interpreter_is_not_wrong(plain):
    assert_unchecked(plain(in_triton()), "TRITON_INTERPRET=1")


@pytest.mark.full
def test_an_exception_inside_a_library_shows_its_traceback(plain):
    trial = plain("import torch.nn.functional as F\ndef kernel(x, weight, eps):\n    return F.normalize(x, dim=5)\n")
    assert trial.failure.kind == "exception"
    assert 'k.py", line 3, in kernel' in trial.reason and "in normalize" in trial.reason


@pytest.mark.full
def test_a_reference_that_outgrows_the_workers_limit_blames_no_kernel(plain):
    source = "KEXP = {'fixed_shape': True}\ndef kernel(x, weight, eps): return x\n"
    with pytest.raises(KexpError, match=r"kexp itself failed while preparing case .*limits\.memory_gib"):
        plain(source, dataclasses.replace(WORKLOAD, shape=(8192, 4096)))


def test_a_reference_that_cannot_allocate_blames_no_kernel(monkeypatch):
    validator = Validator(WORKLOAD, devices.make(DeviceSpec()))
    greedy = dataclasses.replace(validator.op, reference=lambda x, *rest: x.repeat(2**45))
    monkeypatch.setattr(ops.rmsnorm, "OP", greedy)
    with pytest.raises(KexpError, match="kexp has too little memory to compute the reference for case eps_large"):
        validator.validate(validator.op.baseline)
