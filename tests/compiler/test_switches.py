"""A boolean setting that the workload flips has forwards for both of its values."""

import types

import torch
from torch import nn
from torch.testing import assert_close


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.config = nn.Linear(8, 8), config

    def forward(self, x):
        if self.config.flips is None:
            return self.linear(x).roll(1)
        return self.linear(x).flip(-1) if self.config.flips else self.linear(x)


def test_each_value_gets_its_own_forward_in_inner_regions_too(accelerate):
    model, x = nn.Sequential(Block(config := types.SimpleNamespace(flips=True))), torch.randn(2, 8)

    def with_flips(value):
        return lambda model: (setattr(config, "flips", value), model(x), model[0](x))[1:]

    wanted = {value: with_flips(value)(model) for value in (True, False, 1)}
    traced = [lambda model, value=value: (setattr(config, "flips", value), model(x)) for value in (True, False)]
    handle = accelerate(model, *traced)
    for value in (True, False, True, 1):
        assert_close(with_flips(value)(model), wanted[value])
    assert handle.calls == {"": 3, "0": 3, "0.linear": 2}
    model[0].config = types.SimpleNamespace(flips=False)
    assert_close(model(x), wanted[False][0])
    assert handle.calls[""] == 4


def test_a_setting_that_was_also_something_else_stays_guarded(accelerate):
    model, x = Block(config := types.SimpleNamespace(flips=True)), torch.randn(2, 8)
    values = (True, False, None)
    calls = [lambda model, value=value: (setattr(config, "flips", value), model(x))[1] for value in values]
    wanted, handle = [call(model) for call in calls], accelerate(model, *calls)
    assert_close([call(model) for call in calls], wanted)
    assert handle.calls[""] == 1
