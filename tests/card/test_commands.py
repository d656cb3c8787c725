"""Every command reaches its result with `device=cuda`. Shapes are tiny, since Triton's interpreter does the work."""

import json
from pathlib import Path

import pytest

from kexp.workflows.config.defaults import CONF

pytestmark = pytest.mark.full

REPOSITORY = Path(__file__).parents[2]
QUICK = ("device=cuda", "family=triton", "family.budget=1", "baselines=[eager]")
TINY_MODEL = ("model=tiny", "model.layers=1", "model.width=32", "batch=1", "seq=4", "device=cuda")
GEMMS, OF_HEADS = ["linear", "matmul", "gated_mlp"], ["attention", "rope", "rope_interleaved"]
NOT_ON_A_CARD = ["file", "fused", "linear_int8", "linear_bfloat16"]
NOT_ON_A_CARD += ["pool", "group_norm", "instance_norm", "reduce", "argmax", "cumsum", "bmm", "conv", "conv_transpose"]
NOT_ON_A_CARD += ["batch_norm", "logsumexp"]  # they have Triton kernels, but each op adds ten seconds here
ROW_OPS = sorted({path.stem for path in (CONF / "op").glob("*.yaml")} - {*NOT_ON_A_CARD, *GEMMS, *OF_HEADS})

NAMES_CUDA = """
import torch

DEVICE = "cuda"

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(48, device="cuda"))

    def forward(self, x):
        return torch.relu(x.to(DEVICE) * self.scale) + 1

def get_inputs():
    return [torch.randn(4, 48).cuda()]

def get_init_inputs():
    return []
"""

USES_BUNDLE = """
import sys, torch, kexp.runtime
x, weight, bias = torch.randn(5, 48, device="cuda"), *torch.randn(2, 48, device="cuda")
kernel = kexp.runtime.load(sys.argv[1])
torch.testing.assert_close(kernel(x, weight, bias, 1e-5), torch.nn.functional.layer_norm(x, (48,), weight, bias))
"""

APPLIES_BUNDLE = """
import copy, sys, torch, kexp.runtime
from kexp.models.sources.tiny import TinyTransformer

model = TinyTransformer(1, 32).eval().cuda()
eager, handle = copy.deepcopy(model), kexp.runtime.apply(model, sys.argv[1])
with torch.no_grad():
    for _ in range(3):
        ids = torch.randint(256, (2, 5), device="cuda")
        call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        torch.testing.assert_close(model(**call), eager(**call))
assert (handle.calls, handle.fallbacks) == ({"": 3}, {})
"""


def test_the_headline_command_promotes_a_kernel_whose_bundle_runs(machine):
    on = machine()
    result, output = on.kexp("optimize", "op=layernorm", "device=cuda", "shape=4x48", "family.budget=1")
    assert (result["decision"], set(result["speedup"])) == ("promoted", {"eager", "compile"})
    assert {each["status"] for each in result["candidates"]} == {"valid"}
    assert set(result["shapes"][0]["other_clocks_ns"]) == {"events", "graph", "do_bench"}
    assert "2.0x as long as in a CUDA graph" in output
    on.python("-c", USES_BUNDLE, result["bundle"])
    assert on.kexp("roofline", "run=last")[0]["shapes"][0]["roof"]


@pytest.mark.parametrize(("ops", "shape"), [(ROW_OPS, "4x48"), (GEMMS, "4x16x16"), (OF_HEADS, "1x2x4x16")])
def test_every_op_gets_a_valid_triton_kernel_and_a_verdict(machine, ops, shape):
    on = machine()
    on.python(
        "-m", "kexp.optimize", "-m", f"op={','.join(ops)}", f"shape={shape}", *QUICK, "threads=1", "gate.alpha=0.5"
    )
    results = [json.loads(path.read_text()) for path in on.folder.glob("mlruns/runs/*-optimize-*/result.json")]
    verdicts = [([each["status"] for each in result["candidates"]], result["decision"]) for result in results]
    assert verdicts == [(["valid"], "promoted")] * len(ops)


def test_generated_kernels_train(machine):
    on = machine()
    result, _ = on.kexp("optimize", "op=softmax", "shape=4x48", "backward=true", *QUICK, "gate.alpha=0.5")
    assert [each["status"] for each in result["candidates"]] == ["valid"]
    assert result["decision"] == "promoted" and result["shapes"][0]["saved_bytes"]["candidate"] == 4 * 48 * 4


def test_a_problem_that_names_cuda_makes_no_context_in_the_main_process(machine):
    on = machine(exclusive=True)  # so the workers could then make none
    (on.folder / "problem.py").write_text(NAMES_CUDA)
    result, _ = on.kexp("optimize", "op=file", "op.path=problem.py", *QUICK)
    assert result["decision"] == "promoted"


def test_check_tells_a_right_kernel_from_a_wrong_one(machine):
    on, source = machine(), (REPOSITORY / "scripts/gpu/softmax.py").read_text()
    (on.folder / "right.py").write_text(source)
    (on.folder / "wrong.py").write_text(source.replace("tl.exp(", "tl.exp2("))
    keys = ("op=softmax", "shape=4x48", "device=cuda")
    assert on.kexp("check", *keys, "candidate=right.py")[0]["passed"]
    assert on.kexp("check", *keys, "candidate=wrong.py", status=3)[0]["candidates"][0]["status"] == "wrong"


def test_roofline_measures_the_card(machine):
    assert machine().kexp("roofline", "device=cuda", "refresh=true")[0]["ceilings"]["probes"] == "torch"


def test_calibration_shares_its_contexts_among_decisions(machine):
    on = machine()
    keys = ("calibrate.decisions=10", "calibrate.gains=[0.1]", "calibrate.planted_decisions=2", "gate.alpha=0.5")
    result, _ = on.kexp("calibrate", "device=cuda", "shape=1x16", *keys)
    assert (result["passed"], result["null"]["decisions"], result["planted"][0]["promoted"]) == (True, 10, 2)
    assert on.card.events().count("context") <= 7
    on.kexp("replay", "run=last")


def test_tune_searches_a_fused_kernel_and_its_bundle_runs_as_a_graph(machine):
    on = machine(exclusive=True)
    search = ("search.targets=1", "search.budget=1", "search.max_call_ms=130", "search.min_gain=0")
    result, output = on.kexp("tune", *TINY_MODEL, *search, "gate.alpha=0.5")
    kernels = {each["label"]: each for each in result["shipped"]}
    assert result["decision"] == "promoted" and "cuda_graphs" in result["rewrites"], output
    assert kernels["linear 32 to 96"]["name"] == "torch/cublas"
    assert kernels["linear 32 to 128, then gelu"]["name"].startswith("triton/product"), output
    assert any(label.startswith("add_rmsnorm") for label in kernels)
    assert not any(check["fallbacks"] for check in result["checks"])
    assert "torch.compile in mode reduce-overhead" in on.card.events()

    graphs = on.card.events().count("graph")
    on.python("-c", APPLIES_BUNDLE, result["bundle"])
    assert on.card.events().count("graph") == graphs + 1


def test_the_gpu_tests_pass(machine):
    """Those of the Triton kernels have twins that use the interpreter directly."""
    files = [REPOSITORY / "tests" / name for name in ("devices/test_cuda.py", "compiler/test_cuda.py")]
    output = machine().python("-m", "pytest", *files, "-m", "gpu", "-p", "no:cacheprovider", "--tb=short")
    assert " passed" in output and "skipped" not in output
