"""An applied bundle follows its model's weights, and all copies of them are in one cache."""

import copy
import gc
import json
import operator
import os
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kexp.runtime import abi, apply, load, packed
from tests.runtime.block import STORED, X, assert_like, make


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.linspace(-1, 1, weight.numel()).view_as(weight)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def merge_adapter(model):
    model.value.weight.data += torch.linspace(-1, 1, 128).view(64, 2) @ torch.linspace(0, 0.2, 128).view(2, 64)


def swap_on_load(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().float().load_state_dict(make(1).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def free_and_refill(model):
    storage = model.out.weight.untyped_storage()
    storage.resize_(0).resize_(model.out.weight.nbytes)
    model.out.weight.data.copy_(torch.eye(64))


EDITS = {
    "fused_step": fused_step,
    "merge_adapter": merge_adapter,
    "numpy": lambda model: model.out.weight.numpy().fill(0.1),
    "one_part_of_a_merge": lambda model: model.key.weight.data.mul_(5),
    "one_of_the_merged_biases": lambda model: model.value.bias.data[7].add_(3),
    "half_the_rows": lambda model: model.out.weight.data[32:].zero_(),
    "not_a_number": lambda model: model.out.weight.data.fill_(torch.nan),
    "transposed": lambda model: setattr(model.out.weight, "data", model.out.weight.data.t()),
    "transposed_part": lambda model: setattr(model.value.weight, "data", model.value.weight.data.t()),
    "expanded": lambda model: setattr(model.out.bias, "data", model.out.bias.data[:1].expand(64)),
    "swap_tensors": lambda model: torch.utils.swap_tensors(model.value.weight, nn.Parameter(torch.eye(64), False)),
    "swap_on_load": swap_on_load,
    "free_and_refill": free_and_refill,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_uncounted_update_is_followed_on_the_next_call(any_bundle, name):
    handle, eager = apply(model := make(), any_bundle), make()
    before, packed_bytes = model(X), handle.packed_bytes
    EDITS[name](model), EDITS[name](eager)
    assert not torch.allclose(before, eager(X), atol=1e-2)
    assert_like(model, eager)
    assert handle.calls == {"": 2}
    assert 0 < handle.packed_bytes <= packed_bytes + eager.out.bias.nbytes


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_an_update_by_another_process_is_followed(generated):
    handle, eager = apply(model := make().share_memory(), generated), make()
    model(X)
    values = model.out.weight.numpy()
    if not (child := os.fork()):
        values.fill(0.1)
        os._exit(0)
    os.waitpid(child, 0)
    eager.out.weight.fill_(0.1)
    assert_like(model, eager)
    assert handle.calls == {"": 2}


def test_copies_of_strided_weights_are_followed(generated):
    model, eager = make(), make()
    for weight in (model.norm.weight, model.out.weight, model.out.bias):
        weight.data = torch.stack([weight.data] * 2, -1)[..., 0]
    handle = apply(model, generated)
    for name in ("norm.weight", "out.weight", "out.bias"):
        model(X)
        model.get_parameter(name).data.add_(1), eager.get_parameter(name).add_(1)
        assert_like(model, eager)
    assert handle.calls == {"": 6}


def test_one_update_that_is_seen_renews_every_copy(generated):
    handle, eager = apply(model := make(), generated), make()
    model(X)
    for one in (model, eager):
        one.value.weight.data[5, 5] = 9
        one.out.weight.data.mul_(2)
    assert_like(model, eager)
    assert handle.calls == {"": 2}


def test_unchanged_weights_are_packed_once_whatever_the_mode(any_bundle):
    model = make()
    model.key.weight[0] = torch.nan
    handle = apply(model, any_bundle)
    model(X)
    first = packed.report(model.parameters())
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            model.requires_grad_()(X)
    assert packed.report(model.parameters()) == first
    assert handle.calls == {"": 3}


@pytest.mark.parametrize("view", [lambda data: data[:4], lambda data: data.view(torch.int32), torch.flatten])
def test_a_view_at_the_same_address_is_guarded_again(any_bundle, view):
    handle = apply(model := make(), any_bundle)
    model(X)
    whole = model.out.weight.data
    model.out.weight.data = view(whole)
    with pytest.raises(RuntimeError):
        model(X)
    model.out.weight.data = whole
    assert_like(model, make())
    assert handle.calls[""] == 2


def test_a_freed_storage_is_never_read(any_bundle):
    handle = apply(model := make(), any_bundle)
    model(X)
    model.key.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        model(X)
    assert packed.NO_MEMORY in handle.fallbacks


@pytest.mark.parametrize("by_handle", [True, False])
def test_refresh_reaches_every_copy(any_bundle, by_handle):
    handle, eager = apply(model := make(), any_bundle), make()
    model(X)
    assert packed.report(model.parameters()).nbytes == handle.packed_bytes >= 4 * model.out.weight.nbytes
    model.value.weight.data[5, 5] = eager.value.weight[5, 5] = 9
    handle.refresh() if by_handle else packed.refresh(model.parameters())
    assert not handle.packed_bytes
    assert_like(model, eager)
    assert handle.calls == {"": 2}


def test_exempt_weights_are_read_in_place(any_bundle):
    handle, eager = apply(model := make(), any_bundle), make()
    model(X)
    packed.exempt(model.parameters())
    model(X)
    model.value.weight.data[5, 5] = eager.value.weight[5, 5] = 9
    assert_like(model, eager)
    assert not handle.packed_bytes
    assert handle.kernel_calls["linear 64 to 64"] == 12


def test_pack_false_reaches_promoted_kernels(promoted):
    handle = apply(model := make(), promoted, pack=False)
    assert_like(model, make())
    assert (handle.calls, packed.report(model.parameters()).copies) == ({"": 1}, 0)


def test_undoing_one_handle_leaves_another_on_the_same_weights_whole(any_bundle):
    model = make()
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    first, second = apply(model, any_bundle), apply(twin, any_bundle)
    model(X), twin(X)
    nbytes = second.packed_bytes
    assert packed.report(model.parameters()).nbytes == 2 * nbytes > 0
    first.undo()
    assert packed.report(model.parameters()).nbytes == second.packed_bytes == nbytes
    assert_like(twin, make())
    assert second.calls == {"": 2}


def test_copies_are_freed_with_an_abandoned_model(any_bundle):
    apply(model := make(), any_bundle)
    model(X)
    weights = list(model.parameters())
    assert packed.report(weights).copies
    del model
    gc.collect()
    assert not packed.report(weights).copies


@pytest.mark.parametrize("name", ["fused_step", "numpy", "half_the_rows", "transposed", "swap_on_load"])
def test_an_op_bundle_follows_an_uncounted_update(name):
    linear, model = load(STORED / "linear"), make()
    before = linear(X, model.out.weight, model.out.bias)
    EDITS[name](model)
    assert not torch.allclose(before, model.out(X), atol=1e-2)
    assert_close(linear(X, model.out.weight, model.out.bias), model.out(X))
    assert packed.report([model.out.weight]).copies == 1


def test_an_op_bundle_raises_for_a_freed_storage():
    linear, weight = load(STORED / "linear"), nn.Parameter(torch.ones(64, 64), requires_grad=False)
    linear(X, weight, None)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        linear(X, weight, None)


JOINED_FORWARD = """
def forward(bound, arguments, scratch, threads):
    return bound
"""


@pytest.fixture
def joined(generated, tmp_path):
    """A model whose flat forward returns its bound values: Q, K and V's weights, joined on each axis, and biases."""
    folder = shutil.copytree(next(generated.glob("kernels/*")), tmp_path / "joined")
    stored = json.loads((folder / "regions.json").read_text())
    variant = stored["variants"][stored["regions"][""]["variants"][0]]
    variant["bound"] = [
        ("joined", {"paths": [(layer, name) for layer in ("query", "key", "value")], "axis": axis})
        for name, axis in (("weight", 0), ("weight", 1), ("bias", 0))
    ]
    (folder / "regions.json").write_text(json.dumps(stored))
    (folder / variant["file"]).write_text(JOINED_FORWARD)
    with abi.install(model := make(), folder) as handle:
        yield model, handle


@pytest.mark.parametrize("name", ["fused_step", "merge_adapter", "one_of_the_merged_biases", "swap_tensors"])
def test_joined_weights_are_made_once_and_follow_an_update(joined, name):
    model, handle = joined
    assert all(map(operator.is_, model(X), model(X)))
    EDITS[name](model)
    weights, biases = zip(*(layer.parameters() for layer in (model.query, model.key, model.value)), strict=True)
    assert_close(model(X), (torch.cat(weights), torch.cat(weights, 1), torch.cat(biases)), rtol=0, atol=0)
    assert handle.packed_bytes == sum(tensor.nbytes for tensor in model(X))


def test_a_kernel_can_pack_weights_that_were_joined_in_inference_mode(joined):
    (model, handle), cache = joined, packed.PackedWeights(torch.clone)
    with torch.inference_mode():
        weight = model.requires_grad_()(X)[0]
        assert cache.get(weight).equal(weight)
    assert not weight.requires_grad
    handle.refresh()
    assert handle.packed_bytes == 0
