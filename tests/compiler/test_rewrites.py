import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from kexp import compiler, ops
from kexp.compiler.ir import VIEWS, Step
from kexp.compiler.kernels import Kernels, library_spec
from kexp.compiler.layouts import Layout, viewed
from kexp.compiler.pipeline import lower
from kexp.errors import KexpError
from kexp.kernels import aten as eager_family
from kexp.kernels import cpp
from kexp.kernels.family import Request
from kexp.kernels.spec import Attention, Gemm, Rope, RowKernel, spec_of
from kexp.records import Candidate, DeviceSpec, OpSpec, Workload
from tests.compiler.specs import op_of, specs_in

WIDTH, HEADS, SIZE = 32, 4, 8


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x)


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, WIDTH) / 6), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, WIDTH), self.weight).view(x.shape)


def turned(x, cos, sin):
    return x * cos + torch.cat((-x[..., SIZE // 2 :], x[..., : SIZE // 2]), dim=-1) * sin


def repeated(x):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, size).reshape(batch, HEADS, length, size)


class Block(nn.Module):
    """Everything is spelled out."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.last = Norm(), nn.Dropout(0.5), Transposed()
        self.q, self.out, self.gate, self.up = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.k, self.v = (nn.Linear(WIDTH, WIDTH // 2) for _ in range(2))

    def forward(self, x, cos, sin, mask):
        normed = self.norm(x)
        q, k, v = (part(normed).view(*x.shape[:2], -1, SIZE).transpose(1, 2) for part in (self.q, self.k, self.v))
        scores = turned(q, cos, sin) @ repeated(turned(k, cos, sin)).transpose(-1, -2) / math.sqrt(SIZE) + mask
        x = x + self.out((self.dropout(scores.softmax(-1)) @ repeated(v)).transpose(1, 2).flatten(2))
        y = self.last(F.silu(self.gate(x)) * self.up(x))
        return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, *rest):
        for block in self.blocks:
            x = block(x, *rest)
        return x


def call(batch, length, tables=1, dtype=torch.float32):
    angles = torch.randn(tables, 1, length, SIZE)
    tensors = torch.randn(batch, length, WIDTH), angles.cos(), angles.sin(), torch.randn(batch, 1, 1, length)
    return tuple(tensor.to(dtype) for tensor in tensors)


@pytest.fixture(scope="module")
def found():
    torch.manual_seed(0)
    return compiler.find_regions(Block().eval(), [(call(2, 5), {})])


def steps(found, *rewrites):
    graph = lower(found.regions[0].traces[0].graph.copy(), Kernels(), rewrites)
    return [step for step in graph.steps if step.kind not in (*VIEWS, "python", "weight", "check", "output")]


def specs(found, *rewrites):
    return [type(step.detail) for step in steps(found, *rewrites)]


def products(found, *rewrites):
    """Each GEMM's spec, by the modules whose weights it reads."""
    gemms = [step for step in steps(found, *rewrites) if isinstance(step.detail, Gemm)]
    return {" ".join(weight.detail[0] for weight in step.args[1]): step.detail for step in gemms}


def test_a_block_comes_out_as_kernel_calls_alone(found):
    assert specs(found, *compiler.REWRITES) == [RowKernel, Gemm, Rope, Rope, Attention, *[Gemm] * 4]


def test_no_ops_are_dropped(found):
    assert "same" in [step.kind for step in steps(found)]
    assert "same" not in [step.kind for step in steps(found, "drop_no_ops")]


def test_products_of_one_input_are_merged(found):
    assert len(products(found, "drop_no_ops")) == 7
    assert products(found, "drop_no_ops", "merge_products")["q k v"].n == 2 * WIDTH


def test_residuals_gates_and_activations_are_folded_into_products(found):
    folded = {name: one.epilogue.names for name, one in products(found, "fold_epilogues").items() if one.epilogue}
    assert folded == {"out": ("add",), "gate": ("silu", "mul"), "last": ("mul", "pow", "add", "tanh")}


def test_a_value_that_is_needed_elsewhere_is_not_folded_away():
    class Twice(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return y, y * 2

    found = compiler.find_regions(Twice(8, 8).eval(), [((torch.randn(2, 8),), {})])
    assert [one.epilogue.names for one in products(found, "fold_epilogues").values()] == [("tanh",)]


def test_row_programs_of_neighbouring_modules_are_fused():
    found = compiler.find_regions(nn.Sequential(nn.GELU(), Norm()).eval(), [((torch.randn(2, WIDTH),), {})])
    assert specs(found, "drop_no_ops") == [RowKernel, RowKernel]
    assert specs(found, "drop_no_ops", "fuse_rows") == [RowKernel]


def test_a_transposed_residual_stream_is_copied_once_and_then_served(accelerate):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.norm(x + self.linear(self.norm(x)))

    eager, x = copy.deepcopy(model := Residual()), torch.randn(2, WIDTH, 5).mT
    found = compiler.find_regions(model.eval(), [((x,), {})])
    assert specs(found, "fold_epilogues") == [RowKernel, Gemm, RowKernel]
    accelerate(model, (x,))
    assert_close(model(x), eager(x))


def test_a_head_that_is_cut_by_the_width_of_a_rotary_table_keeps_its_kernels():
    class Partly(nn.Module):
        rates = torch.ones(4)

        def forward(self, x, positions):
            angles = positions[:, None] * self.rates
            x, width = x.unflatten(-1, (HEADS, SIZE)).transpose(1, 2), angles.cos().shape[-1]
            x = torch.cat([x[..., :width] * angles.sin(), x[..., width:]], -1)
            return F.scaled_dot_product_attention(x, x, x)

    found = compiler.find_regions(Partly().eval(), [((torch.randn(1, 5, WIDTH), torch.ones(5)), {})])
    assert specs(found)[-1] is Attention


def test_attention_reads_the_shared_heads_where_the_projections_left_them(found):
    [attention] = [step for step in steps(found, "drop_no_ops") if isinstance(step.detail, Attention)]
    assert attention.args[1].shape[1] == HEADS // 2
    kept, copied = (forward_text(found, rewrites) for rewrites in (compiler.REWRITES, ["drop_no_ops"]))
    assert ".permute(" not in kept
    assert ".permute(" in copied


class Filled(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def forward(self, x, hidden):
        x = x.unflatten(-1, (HEADS, SIZE)).transpose(1, 2)
        return self.code(x @ x.mT, hidden).softmax(-1) @ x


@pytest.mark.parametrize(
    ("code", "is_attention"),
    [
        (lambda scores, hidden: (scores / 3).masked_fill(hidden, -math.inf), True),
        (lambda scores, hidden: scores.masked_fill_(hidden, -math.inf) / 3, True),
        (lambda scores, hidden: scores.masked_fill(hidden, -1.0), False),
    ],
)
def test_scores_that_are_filled_with_minus_infinity_are_masked(accelerate, code, is_attention):
    def causal(batch, length):
        return torch.randn(batch, length, WIDTH), torch.ones(length, length).triu(1).bool()

    handle = accelerate(model := Filled(code), causal(2, 5))
    assert_close(model(*(args := causal(3, 7))), Filled(code)(*args))
    assert any("attention" in label for label in handle.kernel_calls) == is_attention


def forward_text(found, rewrites):
    return compiler.generate(found, rewrites=rewrites).sources["forwards/00_model.py"]


def test_a_stack_takes_no_more_buffers_than_its_first_blocks():
    found = compiler.find_regions(Stack().eval(), [(call(2, 5), {})])
    text = forward_text(found, compiler.REWRITES)
    assert text.count("torch.empty") == 1
    assert text.count("scratch.address") < 8
    assert "scratch.address" not in forward_text(found, ["drop_no_ops"])


@pytest.mark.parametrize("without", [None, "merge_products", "keep_layouts", "reuse_buffers"])
def test_the_rewritten_stack_computes_the_same_at_other_sizes(accelerate, without):
    model = Stack()
    eager = copy.deepcopy(model).eval()
    handle = accelerate(model, call(2, 5), rewrites=set(compiler.REWRITES) - {without})
    for args in (call(2, 5), call(1, 1), call(3, 37)):
        assert_close(model(*args), eager(*args), rtol=1e-4, atol=1e-4)
    assert handle.calls == {"": 3}


def test_each_sequence_may_have_positions_of_its_own(accelerate):
    model = Block()
    eager = copy.deepcopy(model).eval()
    handle = accelerate(model, call(1, 5))
    for args in (call(3, 4, tables=3), call(3, 4)):
        assert_close(model(*args), eager(*args))
    assert handle.calls == {"": 2}


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_less_exact_than_eager(accelerate, dtype):
    model, args = Block().eval().to(dtype), call(3, 9, dtype=dtype)
    exact, eager = copy.deepcopy(model).float()(*(x.float() for x in args)), model(*args)
    handle = accelerate(model, call(2, 5, dtype=dtype))
    assert model(*args).dtype is dtype
    assert (model(*args) - exact).norm() < 1.5 * (eager - exact).norm()
    assert handle.calls == {"": 2}


@pytest.mark.parametrize(("largest", "served"), [("layer", "blocks.2"), ("leaf", "blocks.2.norm")])
def test_the_size_of_regions_can_be_limited(accelerate, largest, served):
    model = Stack()
    handle = accelerate(model, call(2, 5), largest=largest)
    model(*call(1, 3))
    assert served in handle.calls


def test_alike_layers_share_one_forward():
    sources = compiler.generate(compiler.find_regions(Stack().eval(), [(call(2, 5), {})])).sources
    assert [name for name in sources if "blocks_0" in name]
    assert not [name for name in sources if "blocks_1" in name]


def test_the_targets_are_the_kernels_that_ship(found):
    targets = {target.label: target for target in compiler.targets(found.examples) if target.spec}
    bundle = compiler.generate(found, kernels := Kernels())
    assert {target.spec for target in targets.values()} <= kernels.used.keys()  # inner regions have more
    assert targets.keys() == {
        *("rmsnorm 32, eps 1e-05", "linear 32 to 64", "rope, 4 heads of 8", "rope, 2 heads of 8"),
        *("masked attention, 4 heads of 8", "linear 32 to 32, then add", "linear 32 to 32"),
        *("linear 32 to 32, then silu+mul", "linear 32 to 32, then mul+pow+add+tanh"),
    }
    assert (list(targets["linear 32 to 32"].sites), targets["linear 32 to 32"].shapes) == (
        ["up"],
        {0: {(10, 32, 32): 1}},
    )
    for target in targets.values():
        op, [(shape, arguments)] = ops.load(op_of(target.spec)), target.arguments.items()
        assert op.shape_of(*arguments) == shape and op.baseline(*arguments).isfinite().all()
        assert spec_of(target.spec.workload(7))[0] == target.spec
        kernel = kernels.used[target.spec]
        assert all(
            bundle.sources[f"kernels/{kernel.sha256[:16]}/{name}"] == text for name, text in kernel.sources.items()
        )


def test_a_profiled_time_goes_to_the_kernel_that_replaces_its_call(found):
    profile = {("q", "linear"): 1, ("v", "linear"): 2, ("gate", "linear"): 10, ("", "silu"): 20, ("last", "addmm"): 400}
    times = {target.label: target.eager_ns[0] for target in compiler.targets(found.examples, {0: profile})}
    assert {label: time for label, time in times.items() if time} == {
        "linear 32 to 64": 3,
        "linear 32 to 32, then silu+mul": 30,
        "linear 32 to 32, then mul+pow+add+tanh": pytest.approx(400, abs=1),
    }


def test_a_formula_that_only_resembles_an_op_is_not_taken_for_it():
    class Outside(Norm):
        def forward(self, x):
            return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-5)

    [target] = compiler.targets(compiler.find_regions(Outside().eval(), [((torch.randn(2, WIDTH),), {})]).examples)
    assert library_spec(target.spec) is None


def test_what_a_search_builds_is_what_the_model_calls(accelerate, found):
    specs = [target.spec for target in compiler.targets(found.examples) if target.spec]
    proposed = {spec: cpp.propose(Request(spec.workload(10), DeviceSpec(threads=2), 2)) for spec in specs}
    tuned = {spec: next(each for each in proposed[spec] if each != cpp.default_kernel(spec)) for spec in specs}
    sources = compiler.generate(found, kernels := Kernels(tuned)).sources
    assert kernels.used == kernels.used | tuned and all(map(kernels.takes_addresses, specs))
    assert all(f"kernels/{kernel.sha256[:16]}/" in sources["regions.json"] for kernel in tuned.values())
    eager = copy.deepcopy(model := Block().eval())
    handle = accelerate(model, call(2, 5), kernels=lambda _: tuned)
    assert_close(model(*(args := call(3, 7))), eager(*args), rtol=1e-4, atol=1e-4)
    assert handle.calls == {"": 1}


@pytest.mark.parametrize("rewrites", [compiler.REWRITES, ["drop_no_ops"]], ids=["fused", "unfused"])
@pytest.mark.parametrize("tables", [1, 3])
def test_promoted_kernels_of_other_families_are_called_with_tensors(accelerate, rewrites, tables):
    def all_eager(found):
        return {
            spec: eager_family.baseline(Workload(op_of(spec), ())) for spec in specs_in(found.examples[0].trace.graph)
        }

    eager = copy.deepcopy(model := Stack().eval())
    handle = accelerate(model, call(2, 5), kernels=all_eager, rewrites=rewrites)
    assert_close(model(*(args := call(3, 7, tables))), eager(*args), rtol=1e-4, atol=1e-4)
    assert handle.calls == {"": 1}
    assert {"linear 32 to 16", "swiglu 32", "rmsnorm 32, eps 1e-05", "rope, 4 heads of 8"} < set(handle.kernel_calls)
    assert bool(handle.packed_bytes) == ("merge_products" in rewrites)  # the joined weights of Q, K and V


def test_a_promoted_rope_kernel_is_really_called(accelerate):
    zeros = Candidate("triton", "zeros", {"kernel.py": "def kernel(x, cos, sin): return x * 0"})

    class Turned(nn.Module):
        def forward(self, x, cos, sin, mask):
            return turned(x.unflatten(-1, (HEADS, SIZE)).transpose(1, 2), cos, sin)

    accelerate(model := Turned(), call(2, 5), kernels={"rope, 4 heads of 8": zeros})
    assert not model(*call(3, 7)).any()


def test_a_kernel_that_cannot_be_fused_keeps_its_layers_out_of_epilogues_and_merges(accelerate):
    kernel = eager_family.baseline(Workload(OpSpec("linear"), ()))
    handle = accelerate(model := Block(), call(2, 5), kernels={"linear 32 to 32": kernel})
    model(*call(2, 5))
    assert handle.kernel_calls["linear 32 to 32"] == 5 and "swiglu 32" in handle.kernel_calls


def test_a_promoted_kernel_may_give_two_results_or_decline(accelerate):
    class Residual(Norm):
        def forward(self, x, y):
            return (total := x + y), super().forward(total)

    source = """def kernel(x, y, weight, eps):
        return NotImplemented if len(x) > 2 else (weight.expand_as(x), x * 0)"""
    model, x = Residual(), torch.randn(2, WIDTH)
    kernels = {"add_rmsnorm 32, eps 1e-05": Candidate("file", "marked", {"kernel.py": source})}
    accelerate(model, (x, x + 1), kernels=kernels)
    assert_close(model(x, x + 1), (x * 0, model.weight.expand_as(x)))
    assert_close(model(x := torch.randn(3, WIDTH), x + 1)[0], 2 * x + 1)


def test_torch_keeps_every_op_where_it_won(accelerate, found):
    eager, kernels, every_spec = copy.deepcopy(model := Block().eval()), Kernels(), set()
    while compiler.generate(found, kernels) and kernels.used:  # what an epilogue leaves may become a row kernel
        kernels = Kernels(dict.fromkeys(every_spec := every_spec | kernels.used.keys()))
    handle = accelerate(model, call(2, 5), kernels=lambda _: dict.fromkeys(every_spec))
    assert_close(model(*(args := call(3, 7))), eager(*args))
    assert (handle.calls, handle.kernel_calls) == ({"": 1}, {})


def test_an_unknown_rewrite_is_named(found):
    with pytest.raises(KexpError, match="no rewrite named 'fold'"):
        compiler.generate(found, rewrites=["fold"])


def test_on_another_device_the_forward_is_a_list_of_torch_calls(accelerate):
    model, args = Stack().to("meta"), tuple(x.to("meta") for x in call(2, 5))
    handle = accelerate(model, args)
    assert model(*(x.to("meta") for x in call(3, 7))).shape == (3, 7, WIDTH)
    assert (handle.calls, handle.kernel_calls) == ({"": 1}, {})


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_reshape_is_a_view_where_torch_says_so(shape, random):
    tensor = torch.arange(math.prod(shape)).view(shape).permute(random.sample(range(len(shape)), len(shape)))
    cut = random.randint(0, len(shape))
    wanted = (math.prod(tensor.shape[:cut]), *random.sample(tensor.shape[cut:], len(shape) - cut))
    view = Step("reshape", args=(Step("call", shape=tuple(tensor.shape)),), shape=wanted)
    layout, expected = viewed(view, Layout("t", tensor.stride())), tensor.reshape(wanted)
    assert (layout is not None) == (expected.data_ptr() == tensor.data_ptr())
    assert layout is None or torch.equal(tensor.as_strided(wanted, layout.strides), expected)
