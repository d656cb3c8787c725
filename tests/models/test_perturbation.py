import pytest
import torch
from torch import nn

from kexp.models.accuracy.perturbation import perturbed, scaled


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": nn.Embedding(9, 8, 0), "linear": nn.Linear(8, 9), "norm": nn.BatchNorm1d(8)})
    model.head = nn.Linear(8, 9)
    model.head.weight = model.table.weight
    model.gate, model.layer_scale = nn.Parameter(torch.zeros(())), nn.Parameter(torch.full((8,), 1e-6))
    model.adapter, model.transposed = nn.Parameter(torch.zeros(8, 4)), nn.Parameter(torch.randn(8, 4).T)
    model.part = nn.Parameter(model.linear.weight.detach()[1])  # shares its memory
    model.register_buffer("causal", torch.ones(4, 4).tril())
    model.register_buffer("additive", torch.full((4, 4), -torch.inf).triu(1))
    with torch.no_grad():
        yield model


def bits(model):
    return {name: weight.numpy().tobytes() for name, weight in model.state_dict().items()}


def test_every_weight_changes_and_no_mask_does(model):
    before = bits(model)
    with perturbed(model):
        same = {name for name, now in bits(model).items() if now == before[name]}
    assert same == {"causal", "additive", "norm.num_batches_tracked"}


def test_closed_gates_open_and_variances_stay_positive(model):
    with perturbed(model):
        assert min(model.gate, model.layer_scale.min(), model.norm.bias.min(), model.norm.running_var.min()) > 0.2
        assert model.adapter.norm() > 1


def test_scaling_reaches_what_feeds_a_layer_and_leaves_its_matrix(model):
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with scaled(model, 4.0):
        now = model.state_dict()
        for name, factor in {"table.weight": 4, "norm.weight": 4, "norm.running_var": 16, "transposed": 1}.items():
            assert now[name].equal(factor * before[name])


def test_the_weights_come_back_bit_for_bit_even_after_a_failure(model):
    before = bits(model)
    with pytest.raises(ZeroDivisionError), perturbed(model), scaled(model, 1e-5):
        raise ZeroDivisionError
    assert bits(model) == before
