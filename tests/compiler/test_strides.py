"""What leaves a region has eager's strides and aliasing, and what raises on strides in eager raises here too."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler

VIEWS_ONLY = ("drop_no_ops", "merge_products", "keep_layouts", "reuse_buffers")


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.a, self.b, self.code = nn.Linear(8, 8), nn.Linear(8, 8), code

    def forward(self, *args):
        return self.code(self, *args)


def rows(*leading):
    return torch.randn(*leading, 8)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def behaviour(model, *args):
    """The results, their strides, and which of them are, or share memory with, each other or the caller's tensors."""
    try:
        results = model(*args)
    except RuntimeError as error:
        return [], str(error)
    pairs = list(itertools.product(results, [*results, *args, *model.parameters()]))
    shared = [(a is b, a.untyped_storage() is b.untyped_storage()) for a, b in pairs]
    return results, ([(strides(x), x.requires_grad, x.is_inference(), type(x)) for x in results], shared)


def assert_alike(model, eager, *args):
    ours, theirs = behaviour(model, *args), behaviour(eager, *args)
    assert ours[1] == theirs[1]
    assert_close(ours[0], theirs[0])


def rotary(self, x):
    q, table = heads(self.a(x)), heads(x)[:, :1]
    return (q * table.cos() + torch.cat((-q[..., 2:], q[..., :2]), -1) * table.sin(),)


def spelled_attention(self, x):
    q, k = heads(self.a(x)), heads(self.b(x))
    return ((q @ k.mT).softmax(-1) @ k,)


def attention(self, x):
    return F.scaled_dot_product_attention(heads(self.a(x)), k := heads(self.b(x)), k), k


def edited_view(self, x):
    return self.a(x)[..., :4].mul_(2), self.b(x).transpose(0, 1).index_fill_(2, torch.tensor([1]), 0)


OBSERVED = {
    "first_token": lambda self, x: (y := self.a(x), y[:, 0], y[:, -1:]),
    "copy_if_needed": lambda self, x: (y := self.a(x), y.transpose(0, 1).contiguous(), y.transpose(0, 1).flatten(0, 1)),
    "two_copies": lambda self, x: ((y := self.a(x).mT).contiguous(), y.contiguous()),
    "the_same_object": lambda self, x: (y := self.a(x), F.dropout(y, 0.5, False), y.float(), y.detach(), y.view_as(y)),
    "of_a_weight": lambda self, x: (
        self.a(x),
        self.a.weight.detach(),
        self.a.weight.data,
        self.a.weight.T,
        self.a.bias,
    ),
    "of_an_argument": lambda self, x: (self.a(x), x.contiguous(), x[:], x.reshape(-1, 8), x.to(x.dtype), x[:, 0]),
    "pieces": lambda self, x: (*self.a(x).chunk(2, -1), *self.b(x).unflatten(2, (2, 4)).unbind(2)),
    "two_projections": lambda self, x: (heads(self.a(x)), heads(self.b(x))),
    "expanded": lambda self, x: (self.a(x)[:, :, None].expand(-1, -1, 3, -1),),
    "elementwise_on_a_transpose": lambda self, x: (self.a(x).transpose(0, 1) * 2,),
    "the_first_operand_decides": lambda self, x: (self.a(x) + x,),
    "unknown_call": lambda self, x: (heads(self.a(x)).flip(3), torch.cat([heads(self.b(x))] * 2, 2)),
    "channels_last": lambda self, x: (torch.cat([self.a(x).unflatten(2, (2, 4)).permute(0, 3, 1, 2)] * 2),),
    "pooled": lambda self, x: ((x + self.a(x)).mean(1),),
    "inference": torch.inference_mode()(lambda self, x: (y := self.a(x), y[0], x[0])),
    "edited_view": edited_view,
    "rotary": rotary,
    "attention": attention,
    "spelled_attention": spelled_attention,
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", OBSERVED)
def test_results_are_laid_out_and_shared_as_in_eager(accelerate, name, batch):
    eager = copy.deepcopy(model := Around(OBSERVED[name]))
    handle = accelerate(model, (rows(batch, 5),), rewrites=VIEWS_ONLY)
    for x in (rows(1, 5), rows(3, 5), rows(3, 1), rows(4, 3).transpose(0, 1)):
        assert_alike(model, eager, x)
    assert handle.calls == {"": 4}


@pytest.mark.parametrize(
    ("code", "kernel"), [(rotary, "rope"), (attention, "attention"), (spelled_attention, "attention")]
)
def test_a_kernel_still_computes_a_result_whose_strides_are_not_its_own(accelerate, code, kernel):
    eager = copy.deepcopy(model := Around(code))
    handle = accelerate(model, (rows(2, 5),), rewrites=VIEWS_ONLY)
    for x in (rows(1, 4), rows(3, 4)):
        assert model(x)[0].stride() == eager(x)[0].stride()
    assert any(kernel in label for label in handle.kernel_calls)


def test_attention_by_another_backend_has_that_backends_strides(accelerate):
    eager = copy.deepcopy(model := Around(attention))
    handle = accelerate(model, (rows(2, 5),), rewrites=VIEWS_ONLY)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_alike(model, eager, rows(2, 5))
    assert "" not in handle.calls


def test_strides_that_a_result_follows_are_guarded(accelerate):
    eager = copy.deepcopy(model := Around(lambda self, x: (x + self.a(x),)))
    handle = accelerate(model, (rows(2, 5),))
    for x in (rows(3, 4), rows(3, 8)[:, ::2], rows(4, 3).transpose(0, 1), rows(1, 4).expand(3, 4, 8)):
        assert_alike(model, eager, x)
    assert handle.calls == {"": 2, "a": 2}


def test_a_result_that_followed_a_strided_example_follows_any_argument(accelerate):
    eager = copy.deepcopy(model := Around(lambda self, x: (x + self.a(x),)))
    handle = accelerate(model, (rows(5, 2).transpose(0, 1),))
    for x in (rows(3, 4), rows(4, 3).transpose(0, 1)):
        assert_alike(model, eager, x)
    assert handle.calls == {"": 2}


def unused_view(self, x):
    x.view(-1)
    return (self.a(x),)


@pytest.mark.parametrize(
    "code",
    [
        lambda self, x: (self.b(self.a(x).transpose(0, 1).view(-1, 8)),),
        lambda self, x: (self.b(x.view(-1, 8)),),
        lambda self, x: (self.b((x * 2).view(-1, 8)),),
        lambda self, x: (self.b(self.a(x).transpose(0, 1).view_as(x.flatten(0, 1))),),
        lambda self, x: (self.b(self.a(x)[:, 1:].view(-1, 8)),),
        unused_view,
    ],
)
def test_a_view_raises_where_it_does_in_eager(accelerate, code):
    eager = copy.deepcopy(model := Around(code))
    handle, strided = accelerate(model, (rows(1, 5),)), rows(4, 3).transpose(0, 1)
    assert_alike(model, eager, rows(1, 4))
    assert handle.calls == {"": 1}
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(strided)
    assert_alike(model, eager, rows(3, 4))


def test_a_view_that_is_always_valid_costs_nothing():
    model = Around(lambda self, x: self.b(self.a(x.view(*x.shape[:2], 1, 8)).view(-1, 8)))
    sources = compiler.generate(compiler.find_regions(model.eval(), [((rows(2, 5),), {})])).sources
    assert ".view(" not in sources["forwards/00_model.py"]
    assert "is_contiguous" not in sources["forwards/00_model.py"]


@pytest.mark.parametrize(
    ("asks", "other"),
    [
        (lambda self, x: x.is_contiguous(), lambda: rows(4, 3).transpose(0, 1)),
        (lambda self, x: self.a(x).transpose(0, 1).is_contiguous(), lambda: rows(3, 4)),
        (lambda self, x: not x.requires_grad, lambda: rows(1, 4).requires_grad_()),
        (lambda self, x: not x[0].requires_grad, lambda: rows(1, 4).requires_grad_()),
        (lambda self, x: not x.is_inference(), torch.inference_mode()(lambda: rows(1, 4))),
    ],
)
def test_a_property_of_a_tensor_that_was_read_is_guarded(accelerate, asks, other):
    model = Around(lambda self, x: self.b(x) if asks(self, x) else None)
    handle = accelerate(model, (rows(1, 5),))
    assert model(rows(1, 4)) is not None
    assert model(other()) is None
    assert handle.calls[""] == 1


def test_whether_a_weight_is_frozen_is_guarded(accelerate):
    handle = accelerate(model := Around(lambda self, x: self.a(x) if self.a.bias.requires_grad else None), (rows(2),))
    assert model(rows(2)) is not None
    assert model.requires_grad_(False)(rows(2)) is None
    assert handle.calls == {"": 1}


def freed():
    (x := rows(3)).untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda: rows(2).to_sparse(),
        lambda: rows(2).to_mkldnn(),
        lambda: torch._neg_view(rows(2)),
        lambda: torch._efficientzerotensor(2, 8),
        lambda: torch.nested.nested_tensor([rows(), rows()]),
        freed,
    ],
)
def test_a_tensor_that_is_not_stored_as_its_values_reaches_no_kernel(accelerate, make):
    eager = copy.deepcopy(model := Around(lambda self, x: (self.a(x).to_dense(),)))
    handle, x = accelerate(model, (rows(2),)), make()
    ours, theirs = behaviour_without_storage(model, x), behaviour_without_storage(eager, x)
    assert ours == theirs
    assert not handle.calls


def behaviour_without_storage(model, x):
    try:
        return model(x)[0].tolist()
    except RuntimeError as error:
        return str(error)


def test_the_attention_module_of_torch_keeps_the_strides_of_its_fast_path(accelerate):
    eager = copy.deepcopy(model := nn.MultiheadAttention(8, 2, batch_first=True).eval())
    x, y = rows(2, 5), rows(2, 5)
    handle = accelerate(model, (x, x, x), (x, y, y), rewrites=VIEWS_ONLY)
    assert_alike(model, eager, x, x, x)
    assert_alike(model, eager, x, y, y)
    assert handle.calls == {"": 2}
