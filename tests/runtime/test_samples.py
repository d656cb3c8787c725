import random

import pytest
import torch

from kexp.runtime.samples import LINES, sample_lines


def share_seen(make, edit, trials=50):
    seen = 0
    for _ in range(trials):
        lines = sample_lines(weight := make())
        before = b"".join(lines)
        edit(weight)
        seen += b"".join(lines) != before
    return seen / trials


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("kexp.runtime.samples._random", random.Random(0))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("layout", [torch.clone, torch.t, lambda weight: weight[:, ::2]])
def test_any_block_of_two_bands_is_seen(layout, axis):
    def edit(weight):
        width = 2 * weight.shape[axis] // LINES
        weight.narrow(axis, int(torch.randint(weight.shape[axis] - width, ())), width).add_(1)

    assert share_seen(lambda: layout(torch.zeros(10 * LINES, 40 * LINES)), edit) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight[1::2].zero_(),
        lambda weight: weight.view(-1, 32, 128)[:, :16].zero_(),
        lambda weight: weight.view(-1, 4)[:, 2:].zero_(),
        lambda weight: weight.add_(torch.randn_like(weight).sign(), alpha=1e-5),
    ],
    ids=["every other row", "half of each head", "two of four", "a step that mostly rounds away"],
)
def test_an_update_that_keeps_many_elements_is_seen(edit):
    assert share_seen(lambda: (torch.randn(192, 128) / 50).bfloat16(), edit) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(300),
        lambda: torch.eye(300) * -1,
        lambda: torch.cat([torch.zeros(299, 64), torch.ones(1, 64)]),
        lambda: torch.eye(1, 5000)[0],
    ],
)
def test_scaling_a_weight_of_mostly_zeros_is_seen(make):
    assert share_seen(make, lambda weight: weight.mul_(2)) == 1


def test_any_edit_of_a_small_tensor_is_seen():
    assert share_seen(lambda: torch.ones(384), lambda bias: bias[int(torch.randint(384, ()))].zero_()) == 1


def test_no_line_reaches_beyond_its_tensor():
    memory = torch.ones(5000)

    def edit(_):
        memory[:3].add_(1), memory[603:].add_(1)

    assert share_seen(lambda: memory[3:603].view(2, 300), edit) == 0


def test_sampling_leaves_the_programs_generators_alone():
    before = random.getstate(), torch.get_rng_state().tolist()
    assert len(sample_lines(torch.eye(100))) > LINES
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
