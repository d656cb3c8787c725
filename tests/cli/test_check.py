"""`check`, and `optimize` on a user's kernel, from the command line."""

import json
import shlex

import pytest

RMSNORM = """
import torch
print("noise")

def kernel(x, weight, eps):
    return (x.double() * (x.double().square().mean(-1, keepdim=True) + {eps}).rsqrt() * weight).to(x.dtype)
"""
NATIVE = """
import ctypes, subprocess, torch
KEXP = {"contiguous": True, "dtypes": ["float32"]}
subprocess.run("c++ -O2 -shared -fPIC sum.cpp -o sum.so", shell=True, check=True)
library = ctypes.CDLL("./sum.so")

def kernel(x):
    out = x.new_empty(x.shape[:-1])
    library.row_sum(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), out.numel(), x.shape[-1])))
    return out
"""
SUM = """
extern "C" void row_sum(const float* x, float* out, long rows, long width) {
  for (long row = 0; row < rows; ++row) {
    out[row] = 0;
    for (long column = 0; column < width; ++column) out[row] += x[row * width + column];
  }
}
"""


@pytest.fixture
def kexp(python, workdir):
    def run(command, *arguments):
        (workdir / "result.json").unlink(missing_ok=True)
        process = python("-m", command, *arguments, "json=result.json")
        output = process.communicate()[0]
        result = json.loads((workdir / "result.json").read_text()) if (workdir / "result.json").exists() else None
        return process.returncode, output, result

    return run


@pytest.mark.full
def test_each_kernel_of_a_folder_gets_its_own_verdict_and_a_failure_replays(kexp, workdir):
    folder = workdir / "my k=\u00e9"
    folder.mkdir()
    (folder / "a_crash.py").write_text("import os\ndef kernel(x, weight, eps): os.abort()")
    (folder / "b_missing.py").write_text("\nimport no_such_package\ndef kernel(x, weight, eps): pass")
    (folder / "c_wrong.py").write_text(RMSNORM.format(eps="1e-5"))
    (folder / "d_right.py").write_text(RMSNORM.format(eps="eps"))
    status, output, result = kexp("kexp.check", "op=rmsnorm", "shape=64x96", "dtype=bfloat16", f"candidate={folder}")
    crash, missing, wrong, right = result["candidates"]
    assert [each["status"] for each in (crash, missing, wrong, right)] == ["crashed", "build_error", "wrong", "valid"]
    assert (status, result["passed"], result["checked"]) == (3, False, "the forward pass only")
    assert "b_missing.py, line 2" in missing["reason"]
    assert "case=eps_large" in crash["replay"]
    assert "d_right.py raises peak memory" in " ".join(result["notes"])
    assert "noise" not in output
    assert wrong["replay"] in output

    status, _, again = kexp(*shlex.split(wrong["replay"])[2:])
    assert (status, again["candidates"][0]["reason"]) == (3, wrong["reason"])


@pytest.mark.full
def test_a_kernel_that_builds_its_own_cpp_passes(kexp, workdir):
    (workdir / "k.py").write_text(NATIVE)
    (workdir / "sum.cpp").write_text(SUM)
    status, output, result = kexp("kexp.check", "op=sum", "shape=64x96", "candidate=k.py")
    assert status == 0, output
    assert "layout_strided" in result["candidates"][0]["not_covered"]
    assert not (workdir / "sum.so").exists()


@pytest.mark.full
def test_a_kernel_that_eats_memory_is_stopped(kexp, workdir):
    (workdir / "k.py").write_text("def kernel(x):\n    held = []\n    while True: held.append(x.new_ones(2**22))")
    status, output, _ = kexp("kexp.check", "op=gelu", "shape=4x8", "candidate=k.py", "limits.memory_gib=1")
    assert status == 3
    assert "limits.memory_gib" in output


@pytest.mark.full
def test_a_study_counts_its_attempts_and_a_memory_limit_blocks_promotion(kexp, workdir):
    (workdir / "k.py").write_text("import torch\ndef kernel(x):\n    return torch.softmax(x.double(), -1).float()")
    common = ("kexp.optimize", "op=softmax", "candidate=k.py", "baselines=[eager]", "study=loop", "threads=1")
    assert kexp(*common, "shape=64x512")[2]["study"]["spent"] == 1
    limited = kexp(*common, "shape=64x512", "max_memory_rise=0.5")[2]
    assert (limited["decision"], limited["study"]["spent"]) == ("rejected", 1)
    assert "max_memory_rise" in limited["shapes"][0]["reason"]
    status, output, _ = kexp(*common, "shape=8x512")
    assert status == 1
    assert "The study loop has shape 64x512" in output


@pytest.mark.full
def test_a_kernel_that_this_machine_cannot_run_gives_status_1_and_the_cause(kexp, workdir):
    (workdir / "k.py").write_text("def kernel(x):\n    assert x.is_cuda\n")
    status, output, _ = kexp("kexp.check", "op=gelu", "shape=4x8", "candidate=k.py", "device=cpu")
    assert status == 1
    assert "error: k.py cannot be checked here, since it needs device=cuda" in output and "wrong" not in output


@pytest.mark.full
def test_optimize_with_backward_reports_the_saved_memory(kexp):
    keys = ("op=rmsnorm", "shape=64x256", "backward=true", "family.budget=1", "baselines=[eager]", "threads=1")
    status, output, result = kexp("kexp.optimize", *keys)
    assert (status, result["checked"]) == (0, "the forward and backward passes"), output
    assert [each["status"] for each in result["candidates"]] == ["valid"]
    assert result["shapes"][0]["saved_bytes"]["candidate"] == 4 * (64 * 256 + 256)
    assert "saved for backward" in output
