"""Problems in KernelBench's format, as ops."""

import dataclasses
import re

import pytest
import torch

from kexp import devices, ops
from kexp.bench import mutants, validate
from kexp.bench.validate import Validator
from kexp.errors import KexpError
from kexp.kernels import aten
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime import load
from kexp.search.bundling import write_bundle
from kexp.user import kernels
from kexp.user.problem import define, problem_source
from kexp.user.problem.reading import stored_entry
from kexp.user.problem.reference import error_scale

MODULE = """
import torch
import torch.nn as nn
import torch.nn.functional as F

batch, dim = 72, 40
shape = (batch, dim)

class {name}(nn.Module):
    def __init__(self, dim):
        super().__init__()
        {setup}

    def forward(self, {parameters}):
        {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [dim]
"""
X, IMAGE = "torch.rand(shape)", "torch.rand(4, 8, 6, 6)"

# name: (forward, what __init__ sets, the inputs)
PROBLEMS = {
    "relu": ("torch.relu(x)",),
    "elu": ("F.elu(x, 0.5)",),
    "softplus": ("F.softplus(x)",),
    "hardtanh": ("F.hardtanh(x)",),
    "mish_in_place": ("F.mish(x, inplace=True)",),
    "log_softmax": ("F.log_softmax(x, 1)",),
    "sqrt_and_log": ("x.sqrt() + x.log()",),
    "l2_norm": ("x / x.norm(dim=1, keepdim=True)",),
    "frobenius_norm": ("x / torch.norm(x, p='fro')",),
    "middle_axis_mean": ("x.mean(1)", "pass", "torch.rand(6, 50, 7)"),
    "std": ("x.std(1)",),
    "selection": ("x[x > 0.5]",),
    "argmax": ("x.argmax(1)",),
    "masked_cumsum": ("(x * y).cumsum(1)", "pass", f"{X}, torch.randint(0, 2, shape).bool()"),
    "transposed_view": ("x.T",),
    "scaled": ("x * y", "pass", f"{X}, 3.14"),
    "mse": ("((x - y) ** 2).mean()", "pass", f"{X}, {X}"),
    "bce": ("F.binary_cross_entropy(x, y)", "pass", f"{X}, torch.randint(0, 2, shape).float()"),
    "kl_div": ("F.kl_div(x.log(), y, reduction='batchmean')", "pass", f"{X}.softmax(-1), {X}.softmax(-1)"),
    "hinge": ("(1 - x * y).clamp(min=0).mean()", "pass", f"{X}, torch.randint(0, 2, (dim,)).float() * 2 - 1"),
    "cross_entropy": ("F.cross_entropy(x, y)", "pass", f"{X}, torch.randint(dim, (batch,))"),
    "triangular": ("torch.triu(x @ y)", "pass", "torch.rand(dim, dim).triu(), torch.rand(dim, dim).triu()"),
    "embedding": ("self.table(x).mean(1)", "self.table = nn.Embedding(50, dim)", "torch.randint(50, (batch, 9))"),
    "layer_norm": ("self.norm(x)", "self.norm = nn.LayerNorm(dim)"),
    "group_norm": ("self.norm(x)", "self.norm = nn.GroupNorm(2, 8)", IMAGE),
    "gemma_norm": (
        "(x.float() * (x.float().square().mean(-1, True) + 1e-6).rsqrt() * (1 + self.w.float())).type_as(x)",
        "self.w = nn.Parameter(torch.zeros(dim))",
    ),
    "linear_gelu_dropout": ("self.drop(F.gelu(self.fc(x)))", "self.fc, self.drop = nn.Linear(dim, 24), nn.Dropout()"),
    "linear_logsumexp": ("(self.fc(x) * self.s).logsumexp(1)", "self.fc, self.s = nn.Linear(dim, 24), torch.randn(24)"),
    "gru": ("self.cell(x)[0]", "self.cell = nn.GRU(dim, 8)", "torch.rand(5, 3, dim)"),
    "conv_norm_pool": (
        "F.max_pool2d(self.layers(x), 2)",
        "self.layers = nn.Sequential(nn.Conv2d(8, 5, 3), nn.BatchNorm2d(5), nn.ReLU())",
        IMAGE,
    ),
}


@pytest.fixture(autouse=True)
def own_cache_and_few_calls(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (3, 1.0))
    with torch.no_grad():
        yield


def write(path, forward, setup="pass", inputs=X, name="Model"):
    parameters = "x, y" if re.search(r"\by\b", forward) else "x"
    fields = {"name": name, "setup": setup, "parameters": parameters, "forward": f"return {forward}", "inputs": inputs}
    path.write_text(MODULE.format(**fields))
    return path


def workload_of(folder, *problem, dtype="float32", sizes=None):
    source = problem_source(write(folder / "problem.py", *problem), sizes or {})
    definition = define(source)
    definition.check_meaningful(ops.DTYPES[dtype])
    return Workload(OpSpec("file", problem=source), definition.shape, dtype)


def solution(folder, workload, *parts):
    return kernels.propose(str(write(folder / "solution.py", *parts, name="ModelNew")), workload)[0]


def verdict(folder, problem, new, dtype="float32"):
    workload = workload_of(folder, *problem, dtype=dtype)
    return Validator(workload, devices.make(DeviceSpec())).validate(stored_entry(solution(folder, workload, *new)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_copy_of_the_model_passes_and_the_stand_ins_fail(tmp_path, name, dtype):
    workload = workload_of(tmp_path, *PROBLEMS[name], dtype=dtype)
    validator = Validator(workload, devices.make(DeviceSpec()))
    trial = validator.validate(stored_entry(solution(tmp_path, workload, *PROBLEMS[name])))
    assert trial.status == "valid", trial.reason
    assert all(case.startswith("few_rows") for case in trial.not_covered)
    assert [spot for spot in mutants.blind_spots(validator) if dtype == "float32" or "precision" not in spot] == []


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("elu", "torch.where(x > 0, x, 0.5 * (x.exp() - 1))"),
        ("softplus", "x.relu() + (1 + (-x.abs()).exp()).log()"),
        ("mse", "(x - y).square().sum(0).sum() / x.numel()"),
        ("bce", "-torch.where(y > 0, x.log(), (-x).log1p()).clamp(min=-100).mean()"),
        ("kl_div", "(torch.xlogy(y, y).sum() - (y * x.log()).sum()) / len(x)"),
        ("triangular", "x.triu() @ y.triu()"),
        ("mish_in_place", "x.mul_(F.softplus(x).tanh())"),
    ],
)
def test_a_solution_that_relies_on_the_domain_or_rounds_otherwise_passes(tmp_path, name, forward):
    trial = verdict(tmp_path, PROBLEMS[name], (forward, *PROBLEMS[name][1:]))
    assert trial.status == "valid", trial.reason


@pytest.mark.parametrize(
    ("name", "forward", "case"),
    [
        ("relu", "x.clone()", "signed"),
        ("hardtanh", "x.clamp(max=1)", "signed"),
        ("softplus", "x.exp().log1p()", ("row_scales", "heavy_tailed", "large")),
        ("log_softmax", "x - x.exp().sum(1, True).log()", ("row_scales", "heavy_tailed", "large")),
        ("log_softmax", "(z := x - x.amax(1, True).relu()) - z.exp().sum(1, True).log()", "very_negative"),
        ("hinge", "(1 - x * y).mean()", "signed"),
        ("std", "((x - x.mean(1, True)).square().sum(1) / (dim - 1)).sqrt()", "outlier"),
        ("layer_norm", "F.layer_norm(x, (dim,))", "other_weights"),
        ("layer_norm", "F.layer_norm(x, (dim,), self.norm.weight, self.norm.bias, 1e-6)", "own_inputs"),
        ("conv_norm_pool", "F.max_pool2d(self.layers[0](x).relu() * (1 + 1e-5) ** -0.5, 2)", "other_weights"),
    ],
)
def test_a_solution_that_is_right_only_on_the_problems_own_values_fails(tmp_path, name, forward, case):
    trial = verdict(tmp_path, PROBLEMS[name], (forward, *PROBLEMS[name][1:]))
    assert trial.status == "wrong"
    assert trial.failure.case.name.startswith(case), trial.reason


LONG = "torch.rand(128, 515)"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("forward", "changed", "inputs"),
    [
        ("(x - y).abs().mean()", "(x - y).abs().flatten()[:-1].mean()", f"{LONG}, {LONG}"),
        ("(1 - x).relu().mean()", "(1 - x).relu().flatten()[1:].mean()", LONG),
        ("x.amin()", "x.flatten()[:-1].amin()", LONG),
        ("(y * (y / x).log()).sum()", "(x * (x / y).log()).sum()", f"{LONG}.softmax(1), {LONG}.softmax(1)"),
    ],
)
@pytest.mark.full
def test_a_fault_that_a_reduction_would_average_away_is_found(tmp_path, forward, changed, inputs, dtype):
    assert verdict(tmp_path, (forward, "pass", inputs), (changed, "pass", inputs), dtype).failure.kind == "value"


def test_a_batch_norms_eps_is_seen_beside_small_variances(tmp_path):
    setup = "self.norm = nn.BatchNorm1d(dim)"
    trial = verdict(tmp_path, ("self.norm(x)", setup), ("self.norm(x)", setup.replace("dim", "dim, 9e-6")))
    assert trial.failure.case.name == "other_weights_signed"


@pytest.mark.parametrize("rest", [".argmax(1)", ".topk(3)[1]", ".gt(0).float()", ".mul(9).round_()", ".mul(9).int()"])
def test_rounding_once_more_before_a_step_passes_and_a_lost_bias_fails(tmp_path, rest):
    model = "self.fc = nn.Linear(dim, 24)", "torch.rand(512, dim)"
    for layer, status in (("(x @ self.fc.weight.T + self.fc.bias)", "valid"), ("(x @ self.fc.weight.T)", "wrong")):
        trial = verdict(tmp_path, (f"self.fc(x){rest}", *model), (layer + rest, *model), "bfloat16")
        assert trial.status == status, trial.reason


@pytest.mark.parametrize(
    ("forward", "changed", "status"),
    [
        ("x > 0.5", "x >= 0.5", "wrong"),
        ("x.argmax(1)", "dim - 1 - x.flip(1).argmax(1)", "wrong"),
        ("x.topk(4)[1]", "dim - 1 - x.flip(1).topk(4)[1]", "valid"),
    ],
)
def test_a_tie_among_the_inputs_is_open_only_where_pytorch_leaves_it_open(tmp_path, forward, changed, status):
    assert verdict(tmp_path, (forward,), (changed,), "bfloat16").status == status


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rounding_that_a_later_layer_magnifies_passes_in_every_row(tmp_path, dtype):
    model = "self.conv = nn.Conv2d(8, 16, 3)", "torch.rand(4, 8, 18, 18)"
    apart = "(F.conv2d(x, self.conv.weight) + self.conv.bias[:, None, None]).softmax(1)"
    trial = verdict(tmp_path, ("self.conv(x).softmax(1)", *model), (apart, *model), dtype)
    assert trial.status == "valid", trial.reason


def test_a_bias_that_eager_shares_is_no_cast_order(tmp_path):
    model = "self.fc, self.norm = nn.Linear(128, 64), nn.BatchNorm1d(64)", "torch.rand(64, 128)"
    problem = ("F.silu(self.norm(self.fc(x)))", *model)
    assert verdict(tmp_path, problem, problem, "bfloat16").status == "valid"


@pytest.mark.full
def test_adding_one_to_a_weight_in_bfloat16_is_a_wrong_cast_order(tmp_path):
    forward, setup = PROBLEMS["gemma_norm"]
    setup, inputs = setup.replace("dim", "200"), "torch.randn(256, 200)"
    changed = forward.replace("(1 + self.w.float())", "(1 + self.w).float()")
    assert (
        verdict(tmp_path, (forward, setup, inputs), (changed, setup, inputs), "bfloat16").failure.kind == "cast_order"
    )


LOSES_COLUMNS = "x[:, : x.shape[1] // 8 * 8].sum(1)"


@pytest.mark.parametrize(("forward", "status"), [("x.sum(1)", "valid"), (LOSES_COLUMNS, "wrong")])
def test_a_solution_for_any_shape_meets_other_widths(tmp_path, forward, status):
    workload = workload_of(tmp_path, "x.sum(1)")
    path = write(tmp_path / "solution.py", forward, name="ModelNew")
    path.write_text(path.read_text() + 'KEXP = {"fixed_shape": False}')
    [candidate] = kernels.propose(str(path), workload)
    trial = Validator(workload, devices.make(DeviceSpec())).validate(stored_entry(candidate))
    assert trial.status == status, trial.reason
    assert status == "valid" or trial.failure.case.name == "width_39"


@pytest.mark.parametrize(("total", "status"), [("x.sum(1)", "valid"), (LOSES_COLUMNS, "wrong")])
def test_a_size_that_varies_gives_the_solution_other_models(tmp_path, total, status):
    setup = "self.norm, self.dim = nn.LayerNorm(dim), dim"
    workload = dataclasses.replace(workload_of(tmp_path, "self.norm(x) + x.mean(1, True)", setup), varying=("dim",))
    candidate = solution(tmp_path, workload, f"self.norm(x) + {total}[:, None] / self.dim", setup)
    validator = Validator(workload, devices.make(DeviceSpec()))
    trial = validator.validate(stored_entry(candidate))
    assert [case.name for case in validator.cases if case.sizes] == ["dim_41", "dim_19", "dim_7"]
    assert trial.status == status, trial.reason
    assert trial.failure.case.sizes == {"dim": 41} if trial.failure else "dim_41" not in trial.not_covered


def test_only_a_whole_number_of_the_problem_can_vary(tmp_path):
    with pytest.raises(KexpError, match=r"'shape', which problem\.py does not set to a whole number"):
        ops.all_cases(dataclasses.replace(workload_of(tmp_path, "x.relu()"), varying=("shape",)))


LINEAR = ("self.fc(x)", "self.fc = nn.Linear(dim, 24)")


@pytest.mark.parametrize(
    "new",
    [
        ("self.renamed(x)", "self.renamed = nn.Linear(dim, 24)"),
        ("self.fc(x)", "torch.rand(3); self.fc = nn.Linear(dim, 24)"),
        ("x @ vars(self).setdefault('packed', self.fc.weight.T.clone()) + self.fc.bias", LINEAR[1]),
        ("F.linear(x, self.w, self.b)", "self.w, self.b = torch.empty(24, dim), nn.Parameter(torch.zeros(24))"),
    ],
    ids=["under another name", "drawn in another order", "packed on the first call", "known by shape alone"],
)
def test_a_solution_gets_the_same_weights(tmp_path, new):
    trial = verdict(tmp_path, LINEAR, new)
    assert trial.status == "valid", trial.reason
    assert "other_weights_signed" not in trial.not_covered


def test_a_solution_that_leaves_out_a_weight_fails(tmp_path):
    trial = verdict(tmp_path, PROBLEMS["layer_norm"], ("F.layer_norm(x, (dim,))",))
    assert trial.failure.case.name.startswith("other_weights")


@pytest.mark.parametrize("packed", ["self.fc.weight.T.clone()[None]", "[self.fc.weight.T.clone()]"])
def test_a_solution_that_packs_its_weights_when_it_is_made_covers_no_others(tmp_path, packed):
    trial = verdict(tmp_path, LINEAR, ("x @ self.t[0] + self.fc.bias", f"{LINEAR[1]}; self.t = {packed}"))
    assert trial.status == "valid", trial.reason
    assert "other_weights_signed" in trial.not_covered


@pytest.mark.parametrize(("factor", "status"), [(2, "valid"), (2.01, "wrong")])
def test_a_solution_that_folds_a_step_into_its_weights_keeps_them(tmp_path, factor, status):
    folded = f"{LINEAR[1]}; self.fc.weight.data *= 2; self.fc.bias.data *= {factor}"
    trial = verdict(tmp_path, ("2 * self.fc(x)", LINEAR[1]), ("self.fc(x)", folded))
    assert trial.status == status, trial.reason


def test_sizes_that_derive_from_an_overridden_one_follow_it(tmp_path):
    assert workload_of(tmp_path, "x.relu()", sizes={"batch": 5}).shape == (5, 40)


@pytest.mark.parametrize(
    ("problem", "sizes", "message"),
    [
        (("F.dropout(x, training=True)",), None, "is random"),
        (("x - x.mean(1, True) - x + x.mean(1, True)",), None, "ignores its inputs"),
        (("x.softmax(1).sum(1)",), None, "ignores its inputs"),
        (("{'out': x}",), None, "must return a tensor"),
        (("x.nothing()",), None, r"AttributeError \(problem.py, line 15\)"),
        (("x +",), None, "problem.py, line 15"),
        (("x.relu()",), {"batch": 10**12}, r"GiB of memory.*op\.sizes"),
        (("x @ x.T",), {"batch": 10**6, "dim": 2}, "GiB of memory"),
        (("x[:, None] * x",), {"batch": 10**6, "dim": 2}, "GiB of memory"),
        (("F.conv_transpose1d(x, x[..., None], stride=10**10)",), None, "GiB of memory"),
        (("torch.fft.rfft(x)",), None, "complex numbers"),
        (("x.relu()",), {"bach": 2}, "batch, dim, shape"),
    ],
)
def test_a_problem_that_allows_no_verdict_is_refused_with_the_cause(tmp_path, problem, sizes, message):
    with pytest.raises(KexpError, match=message):
        workload_of(tmp_path, *problem, sizes=sizes)


def test_the_validator_says_where_it_is_blind(tmp_path):
    validator = Validator(workload_of(tmp_path, "x * (1 + 1e-7)"), devices.make(DeviceSpec()))
    assert ["returns its input" in spot for spot in mutants.blind_spots(validator)] == [True]


def test_a_bundle_uses_the_problems_own_weights_unless_it_is_given_others(tmp_path):
    workload = workload_of(tmp_path, *LINEAR)
    (tmp_path / "bundle").mkdir()
    write_bundle(tmp_path / "bundle", DeviceSpec(), [(workload, solution(tmp_path, workload, *LINEAR))], {})
    model, own = load(tmp_path / "bundle"), stored_entry(aten.baseline(workload)).own_weights
    for x in (torch.ones(72, 40), torch.ones(2, 40)):  # the second falls back to eager
        assert model(x).equal(torch.nn.functional.linear(x, *own))
        assert model(x, torch.zeros(24, 40), fc_bias=torch.ones(24)).equal(torch.ones(len(x), 24))


def test_the_scale_of_a_sharp_softmax_is_underestimated_in_no_row():
    logits = torch.linspace(-1, 1, 32, dtype=torch.float64).repeat(4000, 1)
    logits[:, :2] = 300.5  # a relative change r of one of these moves the outputs by 75 r
    [scale] = error_scale(lambda x: x.softmax(1), [0.5], (logits,), [logits.softmax(1).numpy()], 1)
    assert scale.min() > 7.5
