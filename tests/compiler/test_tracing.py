import collections
import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.compiler.capture import pointwise
from kexp.compiler.capture.strides import EagerStrides
from kexp.errors import KexpError
from kexp.kernels import rowir
from kexp.runtime import apply

CUT = 0
STRAY = torch.ones(8)
Pair = collections.namedtuple("Pair", "first second")


class Around(nn.Module):
    """A linear layer, and any code around it."""

    def __init__(self, code, **attributes):
        super().__init__()
        self.linear, self.code = nn.Linear(8, 8), code
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


class Memory:
    def __init__(self):
        self.rows, self.count, self.seen = None, 0, {}

    def add(self, rows):
        self.rows = rows if self.rows is None else torch.cat([self.rows, rows], 1)
        self.count += rows.shape[1]
        self.seen["any"] = True
        return self.rows


class Settings:
    def __init__(self, **values):
        vars(self).update(values)


def rows(*leading):
    return torch.randn(*leading, 8)


def refusal(model, *args):
    return compiler.find_regions(model.eval(), [(args, {})]).refused.get("", "")


def in_place(self, x):
    y = self.linear(x)
    y[:, 0] = 1
    y.masked_fill_(y < 0, 2)
    return y


SAME_AT_ANY_SIZE = {
    "sizes_in_arithmetic": lambda self, x: self.linear(x).view(x.size(0) * x.size(1), -1)[: x.shape[1] // 2 + 1],
    "made_from_sizes": lambda self, x: self.linear(x) + torch.arange(x.shape[1])[:, None] * x.numel(),
    "first_and_last": lambda self, x: torch.cat([self.linear(x[:, -1:]), self.linear(x[:, 0]).unsqueeze(1)], 1),
    "views": lambda self, x: self.linear(self.linear(x).unflatten(-1, (2, 4)).permute(1, 0, 3, 2).flatten(2)),
    "pieces": lambda self, x: torch.stack(self.linear(x).chunk(2, -1) + self.linear(x).split(4, dim=2)).unbind(-1),
    "several_results": lambda self, x: tuple(self.linear(x).max(1)),
    "structures": lambda self, x: {"pair": Pair(self.linear(x), [x.shape[1], None]), "input": x},
    "in_place": in_place,
    "width_from_two_sizes": lambda self, x: self.linear(F.adaptive_avg_pool2d(x[:, None], (2, 4)).flatten(1)),
    "numpy_integer": lambda self, x: self.linear(x).view(-1, self.parts),
    "weight_on_the_right": lambda self, x: x @ self.linear.weight + x @ self.linear.weight.T.contiguous(),
}


@pytest.mark.parametrize("name", SAME_AT_ANY_SIZE)
def test_one_trace_handles_other_sizes(accelerate, name):
    model = Around(SAME_AT_ANY_SIZE[name], parts=np.prod([2, 2]))
    eager = copy.deepcopy(model)
    handle = accelerate(model, (rows(2, 5),), rewrites=("drop_no_ops", "keep_layouts", "reuse_buffers"))
    for x in (rows(2, 5), rows(1, 1), rows(7, 3), rows(4, 3).transpose(0, 1)):
        assert_close(model(x), eager(x))
    assert handle.calls == {"": 4}


HELD_TO_THE_LENGTH = {
    "branch": lambda self, x: self.linear(x) if x.shape[1] > 4 else x,
    "loop": lambda self, x: torch.stack([self.linear(x[:, place]) for place in range(x.shape[1])]),
    "float": lambda self, x: self.linear(x) / math.sqrt(x.shape[1]),
    "table": lambda self, x: self.linear(x) if {5: True, 1: False}[x.shape[1]] else x,
    "remainder": lambda self, x: self.linear(x) if x.shape[1] % 5 == 0 else x,
    "squeezed_rank": lambda self, x: self.linear(x) * x.squeeze(1).dim(),
}


@pytest.mark.parametrize("name", HELD_TO_THE_LENGTH)
def test_what_python_concluded_from_a_size_is_guarded(accelerate, name):
    model = Around(HELD_TO_THE_LENGTH[name])
    eager = copy.deepcopy(model)
    handle = accelerate(model, (rows(2, 5),), rewrites=())
    for x in (rows(3, 5), rows(3, 1)):
        assert_close(model(x), eager(x))
    assert handle.calls[""] == 1


def test_each_way_through_a_branch_on_a_mask_gets_a_forward(accelerate):
    model = Around(lambda self, x, mask: self.linear(x) if mask.all() else self.linear(x[:, :1]))
    eager, whole, padded = copy.deepcopy(model), torch.tensor([1, 1]), torch.tensor([1, 0])
    handle = accelerate(model, (rows(2, 5), whole), (rows(2, 5), padded))
    for mask in (whole, padded, padded, whole):
        assert_close(model(x := rows(3, 4), mask), eager(x, mask))
    assert handle.calls == {"": 4}


@pytest.mark.parametrize("other", [2, True, 1.0, None, torch.tensor(1)])
def test_an_argument_of_another_value_or_type_falls_back(accelerate, other):
    model = Around(lambda self, x, flag: self.linear(x) if type(flag) is int and flag == 1 else x)
    handle = accelerate(model, (rows(2), 1))
    assert model(x := rows(2), other) is x
    assert handle.fallbacks == {"arguments of a kind that was not traced": 1}


def test_one_tensor_in_two_places_is_guarded(accelerate):
    model, x = Around(lambda self, a, b: self.linear(a) if a is b else b), rows(2)
    accelerate(model, (x, x))
    assert model(x, other := rows(2)) is other


def test_a_broadcast_that_the_example_hid_comes_out_right(accelerate):
    model = Around(lambda self, x, y: self.linear(x) + y)
    eager = copy.deepcopy(model)
    accelerate(model, (rows(1, 5), rows(1, 5)))
    for left, right in ((3, 3), (3, 1), (1, 3)):
        assert_close(model(x := rows(left, 5), y := rows(right, 5)), eager(x, y))


def test_an_argument_object_is_read_and_written_as_the_code_does(accelerate):
    model = Around(lambda self, x, memory: self.linear(memory.add(x))[:, : memory.count - 1])
    eager, traced, ours, theirs = copy.deepcopy(model), Memory(), Memory(), Memory()
    handle = accelerate(model, lambda model: [model(rows(2, 2), traced) for _ in range(2)])
    assert traced.count == 4  # tracing added nothing
    for length in (3, 1, 4):
        assert_close(model(x := rows(5, length), ours), eager(x, theirs))
    assert_close(vars(ours), vars(theirs))
    assert handle.calls == {"": 3}


def test_a_guard_that_fails_late_leaves_the_argument_to_be_changed_once(accelerate):
    model = Around(lambda self, x, memory: self.linear(kept) if (kept := memory.add(x)).shape[1] < 3 else kept)
    handle = accelerate(model, lambda model: model(rows(2, 2), Memory()))
    model(rows(2, 5), memory := Memory())
    assert memory.count == 5
    assert not handle.calls


def test_an_object_made_inside_is_made_again(accelerate):
    def code(self, x):
        (memory := Memory()).add(self.linear(x))
        return memory

    model = Around(code)
    eager, handle = copy.deepcopy(model), accelerate(model, (rows(2, 2),))
    made = model(x := rows(3, 7))
    assert type(made) is Memory
    assert_close(vars(made), vars(eager(x)))
    assert handle.calls == {"": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "cut", 1),
        lambda model: setattr(model.settings, "cut", 1),
        lambda model: setattr(model.settings, "optional", 1),
        lambda model: model.settings.table.update(cut=1),
        lambda model: setattr(model, "settings", Settings(cut=1, table={"cut": 0})),
    ],
)
def test_a_setting_that_was_read_is_guarded(accelerate, change):
    def code(self, x):
        settings = self.settings
        return self.linear(x)[self.cut + settings.cut + settings.table["cut"] + getattr(settings, "optional", 0) :]

    model = Around(code, cut=0, unread=0, settings=Settings(cut=0, unread=0, table={"cut": 0}))
    handle = accelerate(model, (rows(3),))
    model.unread = model.settings.unread = 1
    assert len(model(rows(3))) == 3
    change(model)
    assert len(model(rows(3))) == 2
    assert handle.calls == {"": 1, "linear": 1}


class Global(nn.Linear):
    def forward(self, x):
        return self.finish(super().forward(x))

    def finish(self, x):
        return shortened(x)


def shortened(x):
    return x[CUT:]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "CUT", 1),
        lambda patch: patch.setitem(globals(), "shortened", lambda x: x[1:]),
        lambda patch: patch.setattr(Global, "forward", lambda self, x: x[1:]),
    ],
)
def test_the_code_and_the_constants_that_a_forward_reaches_are_guarded(accelerate, monkeypatch, change):
    handle = accelerate(model := Global(8, 8), (rows(3),))
    assert len(model(rows(3))) == 3
    change(monkeypatch)
    assert len(model(rows(3))) == 2
    assert handle.calls == {"": 1}


def test_a_method_that_was_edited_since_the_bundle_was_made_is_noticed(monkeypatch, tmp_path):
    found = compiler.find_regions(model := Global(8, 8).eval(), [((rows(3),), {})])
    compiler.write_bundle(tmp_path, compiler.generate(found), {})
    monkeypatch.setattr(Global, "finish", lambda self, x: shortened(x)[1:])
    with pytest.warns(UserWarning, match="the bundle was made for"):
        apply(model, tmp_path)
    assert len(model(rows(3))) == 2


def test_a_closure_over_another_value_is_another_function(accelerate):
    def cutting(cut):
        return lambda self, x: self.linear(x)[cut:]

    accelerate(model := Around(cutting(0)), (rows(3),))
    model.code = cutting(1)
    assert len(model(rows(3))) == 2


def test_a_copy_is_no_alias(accelerate):
    handle = accelerate(model := Around(lambda self, x: (self.linear(x), x.to(x.dtype, copy=True))), (rows(2),))
    assert model(x := rows(2))[1].data_ptr() != x.data_ptr()
    assert handle.calls == {"": 1}


def test_a_tensor_of_one_element_widens_the_result(accelerate):
    model = Around(lambda self, x: (self.linear(x).bfloat16() * self.scale, (x.bfloat16() * self.scale).tanh()))
    model.scale = torch.tensor([1.1])
    eager, handle = copy.deepcopy(model), accelerate(model, (rows(2),))
    assert_close(model(x := rows(2)), eager(x))
    assert handle.calls == {"": 1}


def test_tied_weights_may_be_untied(accelerate):
    model = Around(lambda self, x: self.other(self.linear(x)), other=nn.Linear(8, 8))
    model.other.weight = model.linear.weight
    handle = accelerate(model, (rows(2),))
    model.other.weight = nn.Parameter(torch.zeros(8, 8))
    assert_close(model(rows(1))[0], model.other.bias)
    assert handle.calls == {"": 1}


def test_listing_a_weight_that_is_also_an_argument_is_a_graph_break():
    model = Around(lambda self, x, weight: x @ next(self.linear.parameters()) @ weight).eval()
    found = compiler.find_regions(model, [((rows(2), model.linear.weight), {})])
    assert found.refused[""].startswith("it is given linear.weight, which it also holds (")


def counting(self, x):
    self.count += 1
    return self.linear(x)


def through_a_view(self, x):
    y = self.linear(x)
    y.view(-1).zero_()
    return y


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda self, x: x if self.linear(x).sum() > 0 else -x, "reads computed values"),
        (lambda self, x: self.linear(x) + torch.randn_like(x), "rand"),
        (lambda self, x: F.dropout(self.linear(x), 0.5, training=True), "dropout"),
        (lambda self, x: self.linear(x) + STRAY, "neither an argument nor an attribute"),
        (lambda self, x: self.linear(x).stride(), "stride"),
        (lambda self, x: self.linear(x).nonzero(), "nonzero"),
        (through_a_view, "through a view"),
        (lambda self, x: ((y := self.linear(x)).data.mul_(2), y), "through a view"),
        (counting, "changes count"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_the_reason_and_its_parts_are_regions(code, reason):
    found = compiler.find_regions(Around(code, count=0).eval(), [((rows(2),), {})])
    assert reason in found.refused[""]
    assert [region.path for region in found.regions] == ["linear"]


def test_tracing_leaves_no_mark():
    model, x = Around(counting, count=0), torch.zeros(2, 8)
    before = dict(vars(Around)), set(vars(model.linear))
    assert refusal(model, x)
    assert model.count == 1
    assert (dict(vars(Around)), set(vars(model.linear))) == before
    assert "in place" in refusal(Around(lambda self, x: x.add_(1)), x)
    assert x.eq(1).all()


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(KexpError, match="eval"):
        compiler.find_regions(nn.Linear(8, 8), [((rows(2),), {})])


def test_identical_layers_share_one_trace():
    model = nn.Sequential(*map(Around, [lambda self, x: self.linear(x).relu()] * 3)).eval()
    first, *others = (region.traces for region in compiler.find_regions(model, [((rows(2),), {})]).regions[1::2])
    assert len(others) == 2 and all(traces[0] is first[0] for traces in others)


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        (lambda self, x: self.linear(x) * self.part, [2.0, 3.0]),
        (lambda self, x: self.linear(x).sum(-1, keepdim=True) * self.part.weight[0], [nn.Linear(8, n) for n in (1, 2)]),
        (lambda self, x: self.linear(x) if self.part.all() else -x, [torch.tensor([True]), torch.tensor([False])]),
        (lambda self, x: self.part(self.linear(x), 0.0, False), [torch.dropout, F.dropout]),
        (lambda self, x: self.linear(x) * self.part.is_contiguous(), [torch.eye(2), torch.eye(2).T]),
    ],
    ids=["setting", "weight shape", "buffer value", "namesake function", "weight strides"],
)
def test_layers_that_differ_are_each_traced(code, parts):
    model = nn.Sequential(*(Around(code, part=part) for part in parts)).eval()
    traces = {region.path: region.traces for region in compiler.find_regions(model, [((rows(2),), {})]).regions}
    assert traces["0"][0] is not traces["1"][0]


def calls(owner, names, *args, **kwargs):
    """A function of x and y for each name. `...` among the arguments is y."""

    def call(function):
        return lambda x, y: function(x, *(y if arg is ... else arg for arg in args), **kwargs)

    return {name: call(getattr(owner, name)) for name in names.split()}


def selecting(conditions):
    return {name: lambda x, y, test=test: torch.where(test(x, y), x, y) for name, test in conditions.items()}


# A call for each of the row IR's rules that a model can reach.
ROW_OPS = {
    **calls(torch, "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh erf erfc neg abs sign reciprocal square"),
    **calls(F, "sigmoid silu relu relu6 hardtanh hardsigmoid hardswish leaky_relu selu celu elu gelu softplus mish"),
    **calls(F, "hardshrink softshrink softsign tanhshrink"),
    **calls(torch, "add sub rsub mul div maximum minimum max min xlogy logaddexp", ...),
    **calls(torch, "subtract multiply divide true_divide", ...),
    **calls(torch, "negative absolute"),
    **{f"special_{name}": call for name, call in calls(torch.special, "expit erf erfc log1p expm1").items()},
    **calls(torch, "addcmul addcdiv lerp", ..., ...),
    **calls(torch, "pow clamp clip clamp_min clamp_max", 0.5),
    **calls(F, "threshold", 0.1, 2.0),
    **calls(torch, "sum mean amax amin var std logsumexp", -1, keepdim=True),
    **calls(torch, "norm", dim=-1, keepdim=True),
    **calls(F, "softmax log_softmax normalize", dim=-1),
    **calls(F, "layer_norm rms_norm", (8,)),
    **selecting(calls(torch, "lt le gt ge eq ne", 0.1) | calls(torch, "isnan isinf")),
    **selecting(
        {"bitwise_and": lambda x, y: (x > 0) & (y > 0), "logical_and": lambda x, y: (x > 0).logical_and(y > 0)}
    ),
    **selecting({"bitwise_or": lambda x, y: (x > 0) | (y > 0), "logical_or": lambda x, y: (x > 0).logical_or(y > 0)}),
    **selecting({"bitwise_not": lambda x, y: ~(x > 0), "logical_not": lambda x, y: (x > 0).logical_not()}),
    "where": lambda x, y: torch.where(x > 0, x, y * x),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2.0),
    "times a condition": lambda x, y: x * (y > 0) + (x > 0).to(x.dtype),
    "log_sigmoid": lambda x, y: F.logsigmoid(x),
    "special_ndtr": lambda x, y: torch.special.ndtr(x),
    "linalg_vector_norm": lambda x, y: torch.linalg.vector_norm(x, 1, -1, True),
    "_to_copy": lambda x, y: x.bfloat16(),
}
OTHER_ROW_RULES = {
    "views, copies and constants": """alias detach contiguous lift_fresh view reshape _unsafe_view unsqueeze squeeze
        expand permute transpose t slice split select gather glu clone fill zero full_like zeros_like ones_like
        empty_like new_full new_zeros new_ones dropout feature_dropout alpha_dropout""",
    "over channels": "batch_norm instance_norm group_norm prelu",
    "several results, or one without the last axis": """aminmax var_mean std_mean dot dist pairwise_distance
        cosine_similarity frobenius_norm mse_loss soft_margin_loss huber_loss smooth_l1_loss binary_cross_entropy
        binary_cross_entropy_with_logits nll_loss_nd cross_entropy_loss multi_margin_loss""",
    "random in training": "rrelu",
}


def last_steps(code, *args):
    """The kinds of the steps that the code adds to its arguments."""
    [region] = compiler.find_regions(Around(lambda self, *args: code(*args)).eval(), [(args, {})]).regions
    return [step.kind for step in region.traces[0].graph.steps if step.kind not in ("python", "check")]


def test_every_rule_of_the_row_ir_is_reachable_from_a_model_or_has_a_reason_not_to_be():
    assert set(rowir.tracer.RULES) - set(ROW_OPS) == set(" ".join(OTHER_ROW_RULES.values()).split())
    operators = {"to", "truediv", "radd", "rmul", "rdiv", "rtruediv", "_threshold"}  # other names for some of these
    assert (pointwise.POINTWISE | pointwise.DISCONTINUOUS) - set(ROW_OPS) == operators


@pytest.mark.parametrize("name", ROW_OPS)
def test_a_row_op_is_marked_for_fusion_and_the_row_ir_traces_it(name):
    assert set(last_steps(ROW_OPS[name], rows(2, 3), rows(2, 3))) in ({"pointwise"}, {"reduction"})
    assert len(rowir.trace(ROW_OPS[name], [rows(3), rows(3)]).stages) == 1


def batch_norm(x, y):
    return F.batch_norm(x, torch.zeros(x.shape[1]), torch.ones(x.shape[1]))


@pytest.mark.parametrize("name", [*ROW_OPS, "batch_norm"])
def test_the_strides_predicted_for_a_row_op_are_eagers(monkeypatch, name):
    """A prediction that the example contradicts is dropped, but an example with sizes of 1 could not contradict it."""
    fits, verdicts = EagerStrides._fits_example, []
    monkeypatch.setattr(EagerStrides, "_fits_example", lambda *args: verdicts.append(fits(*args)) or verdicts[-1])
    op = ROW_OPS.get(name, batch_norm)

    def code(x, y, z):
        views = x, y.transpose(0, 2), z.permute(0, 3, 1, 2)
        return [op(one, other) for one in views for other in views[:2]]

    last_steps(code, rows(2, 3, 4), rows(4, 3, 2), torch.randn(2, 4, 8, 3))
    assert verdicts and all(verdicts)


@pytest.mark.parametrize(("shape", "kind"), [((4, 8), "pointwise"), ((2, 8, 3, 3), "by_channel")])
def test_a_batch_norm_is_pointwise_only_where_the_channel_is_the_last_axis(shape, kind):
    assert last_steps(F.batch_norm, torch.randn(shape), torch.zeros(8), torch.ones(8)) == [kind]


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (lambda x: x > 0.1, torch.bfloat16),
        (lambda x: F.hardshrink(x, 0.1), torch.bfloat16),
        (torch.isinf, torch.float16),
        (lambda x: x == x.amax(-1, True), torch.float32),
    ],
)
def test_a_condition_that_rounding_could_decide_is_left_to_torch(code, dtype):
    assert last_steps(code, rows(2).to(dtype))[-1] == "call"
