import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kexp.kernels.rowir import NotARowProgram, trace

X = torch.ones(4, 6)


def steps(plan):
    return [node.op for stage in plan.stages for node in stage.program.nodes]


def test_scalars_and_the_width_are_run_time_values():
    plan = trace(lambda x, eps: F.rms_norm(x, x.shape[-1:], None, eps), [X, 1e-5])
    [stage] = plan.stages
    assert (stage.sizes, stage.numbers) == (("size // shape[-1]", "shape[-1]"), ("eps",))
    assert [node.value for node in stage.program.nodes if node.op == "constant"] == ["1.0"]


def test_a_scalar_that_python_computes_with_is_guarded():
    plan = trace(lambda x, gain: x * (gain + 1), [X, 0.25])
    assert plan.stages[0].numbers == ()
    assert any("0.25" in condition for condition in plan.declines)


def test_a_width_that_python_computes_with_is_guarded():
    assert "shape[-1] != 6" in trace(lambda x: x / x.shape[-1] ** 0.5, [X]).declines


def test_a_squeeze_that_a_batch_of_one_would_change_is_guarded():
    assert trace(lambda x: x.sum(-1, keepdim=True).squeeze(), [X]).inputs[0].shape == "(4, 6)"


def test_a_squeeze_of_no_axes_keeps_them_all():
    assert trace(lambda x: (x[None] * 2).squeeze(()), [X]).made[0].shape == "(1, 4, 6)"


def test_a_slice_that_narrower_rows_would_not_feel_is_kept():
    assert "index" in steps(trace(lambda x: x[:, :512].sum(-1), [torch.ones(4, 1024)]))


def test_operands_vary_by_element_row_column_or_not_at_all():
    plan = trace(lambda x, a, b, c: x * a[..., None] + b * c, [torch.ones(5, 5), *[torch.ones(5)] * 2, torch.ones(())])
    assert [operand.kind for operand in plan.stages[0].program.operands] == ["element", "row", "column", "scalar"]


def test_only_the_casts_that_were_asked_for_round():
    assert steps(trace(lambda x: (x.float() * 3).to(x.dtype) + x * x, [X.bfloat16()])).count("cast") == 1


def test_a_loss_takes_one_stage_for_its_rows_and_one_for_their_mean():
    plan = trace(lambda x, y: F.cosine_similarity(x, y, -1).mean(), [X, X])
    assert [stage.sizes[0] for stage in plan.stages] == ["size // shape[-1]", "1"]


def test_parameters_cannot_collide_with_generated_names():
    assert trace(lambda shape, größe, x: shape + größe + x, [X] * 3).parameters == ("arg0", "arg1", "x")


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.cumsum(-1), "aten.cumsum"),
        (lambda x: x.T + 1, "aten.permute"),
        (lambda x: x[:, :4] * 2, "aten.slice"),
        (lambda x: (x.T * 2).reshape(4, 6), "aten.permute"),
        (lambda x: (y := x * 2, y.T.add_(1))[0], "permuted or split"),
        (lambda x: (y := x * 2, half := y[:, :3], y.add_(1))[1] + half, "permuted or split"),
        (lambda x: x * x.max(-1, keepdim=True).indices, "indices of aten.max"),
        (lambda x: x.view(-1).add_(1), "writes to an input"),
        (lambda x: (x * 2).unsqueeze_(0), "shape in place"),
        (lambda x: x * x.sum(-1).unsqueeze_(-1), "shape in place"),
        (lambda x: x * x.sum().item(), "aten._local_scalar_dense"),
        (lambda x: x + torch.rand(1), "aten.rand.* is random"),
        (lambda x: x + torch.arange(6), "neither an argument"),
        (lambda x: F.dropout(x, 0.5, training=True), "random"),
        (lambda x: x.double() * 2, "float64"),
        (lambda x: x > 0, "floating-point"),
    ],
)
def test_what_is_no_row_program_is_refused_by_name(function, named):
    with pytest.raises(NotARowProgram, match=named):
        trace(function, [X])


def test_tracing_imports_none_of_the_slow_parts_of_torch():
    script = (
        "import sys, torch; from kexp.kernels.rowir import trace; "
        "trace(lambda x: x.softmax(-1), [torch.ones(2, 3)]); print({'sympy', 'torch._dynamo'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3], text=True)
    assert printed.strip() == "set()"


def test_a_channel_is_one_row_where_nothing_changes_within_it():
    x, per_channel, per_column = torch.empty(2, 5, 7, 3), torch.empty(5, 1, 1), torch.empty(3)
    assert trace(torch.mul, [x, per_channel]).sizes(x.shape)[0][:2] == (10, 21)
    assert trace(torch.addcmul, [x, per_channel, per_column]).sizes(x.shape)[0][:2] == (70, 3)
