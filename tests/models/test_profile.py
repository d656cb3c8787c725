import json
from contextlib import contextmanager

import pytest
import torch

from kexp.bench import stability
from kexp.devices.device import Conditions
from kexp.models import inputs, profile
from kexp.models.scenario import ModelSpec, Scenario
from kexp.records import Ceilings

TINY = ModelSpec("tiny", {"layers": 2, "width": 64})
FLOPS_PER_S = 1e11
ONE_LAYER = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.{layer}

    def forward(self, x):
        return {step}

get_inputs, get_init_inputs = lambda: [torch.randn(2, 3, 16)], list
"""


@pytest.fixture(autouse=True)
def given_ceilings(monkeypatch):
    ceilings = Ceilings((1 << 15, 1 << 28), (1e13, 1e12), (1e13, 1e12), {"float32": FLOPS_PER_S}, 500, "torch")
    monkeypatch.setattr(profile, "ceilings_of", lambda context, limit: ceilings)
    monkeypatch.setattr(profile, "BUDGET_S", 0)


def hotspots(context, scenario):
    [resolved] = inputs.resolve(context, [scenario])
    return {hotspot.label: hotspot for hotspot in profile.profile(context, resolved, 1)[0].hotspots}


def test_targets_are_named_as_the_author_would_and_their_shares_add_up(context):
    found = hotspots(context, Scenario(TINY, 2, 8))
    assert sum(hotspot.share for hotspot in found.values()) == pytest.approx(1)
    assert profile.OVERHEAD in found
    up = found["linear 64 to 256"]
    assert (up.calls, up.sites) == (3, ("layers.0.up", "layers.1.up", "head"))
    assert up.tensors[0] == "float32 2x8x64 strides [512, 64, 1]"
    assert 1 <= up.projected_speedup <= 1 / (1 - up.share)
    assert found["Norm: pow, mean, add, rsqrt, mul"].calls == 5
    assert found["attention, 2 heads of 32"].calls == 2


def test_a_decode_is_counted_for_each_step_and_without_its_prefill(context):
    query = hotspots(context, Scenario(TINY, 1, 8, "decode", 3))["linear 64 to 64"]
    assert query.calls == 8 and query.tensors[0].startswith("float32 1x1x64 ")


@pytest.mark.parametrize(
    ("layer", "step", "label", "flops"),
    [
        ("Linear(16, 8)", "torch.einsum('btk,nk->btn', x, self.layer.weight)", "Model: einsum", 2 * 6 * 16 * 8),
        ("LSTM(16, 8)", "self.layer(x)", "LSTM: lstm", 2 * 6 * 32 * (16 + 8)),
        ("ConvTranspose1d(3, 4, 5)", "self.layer(x)", "ConvTranspose1d: conv_transpose1d", 2 * 96 * 4 * 5),
    ],
)
def test_a_product_in_any_spelling_is_held_to_the_compute_ceiling(context, tmp_path, layer, step, label, flops):
    (tmp_path / "model.py").write_text(ONE_LAYER.format(layer=layer, step=step))
    model = ModelSpec("file", {"path": str(tmp_path / "model.py"), "sizes": {}})
    found = hotspots(context, Scenario(model))[label]
    assert found.limit == "compute"
    assert found.ceiling_fraction * found.time_ns == pytest.approx(flops / FLOPS_PER_S * 1e9)


def test_a_weight_from_a_16_bit_checkpoint_has_half_the_memory_floor(context, tmp_path, monkeypatch):
    ceilings = Ceilings((1 << 15,), (1e9,), (1e9,), {"float32": 1e15}, 500, "native")
    monkeypatch.setattr(profile, "ceilings_of", lambda context, limit: ceilings)
    floors_ns = []
    for name, cast in {"full": "", "narrow": ".bfloat16().float()"}.items():
        (tmp_path / f"{name}.py").write_text(
            ONE_LAYER.format(layer=f"Linear(16, 8, False){cast}", step="self.layer(x)")
        )
        model = ModelSpec("file", {"path": str(tmp_path / f"{name}.py"), "sizes": {}})
        found = hotspots(context, Scenario(model))["linear 16 to 8"]
        floors_ns.append(found.ceiling_fraction * found.time_ns)
    assert floors_ns == pytest.approx([4 * (96 + 48 + 128), 4 * (96 + 48 + 64)])


def test_the_trace_is_in_chromes_format(context, tmp_path):
    profile.write_trace(context, Scenario(TINY, 1, 8), tmp_path / "trace.json")
    assert "aten::linear" in {
        event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }


def out_of_memory(context, limit):
    raise torch.OutOfMemoryError


def beside_other_work(context, limit):
    return Ceilings((1 << 15,), (1e9,), (1e9,), {"float32": 1e9}, 500, "torch", contended=True)


@pytest.mark.parametrize("ceilings_of", [out_of_memory, beside_other_work])
def test_a_profile_needs_no_ceilings_and_quotes_no_disturbed_ones(context, monkeypatch, ceilings_of):
    monkeypatch.setattr(profile, "ceilings_of", ceilings_of)
    profiled, _ = profile.profile(context, *inputs.resolve(context, [Scenario(TINY, 1, 4)]), 1)
    assert sum(hotspot.share for hotspot in profiled.hotspots) == pytest.approx(1)
    assert len(profiled.hotspots) > 1 and {hotspot.ceiling_fraction for hotspot in profiled.hotspots} == {None}


@pytest.mark.parametrize(("burst", "is_reliable"), [(4, True), (99, False)])
def test_disturbed_passes_are_measured_again_or_called_unreliable(context, monkeypatch, burst, is_reliable):
    shares, walls_ns = iter([0.5] * burst + [0.0] * 3), []

    @contextmanager
    def watch():
        walls_ns.append(812e6 if (share := next(shares)) else 30e6)
        yield Conditions(share)

    [scenario] = inputs.resolve(context, [Scenario(TINY, 1, 4)])
    monkeypatch.setattr(stability, "PAUSE_S", 0)
    monkeypatch.setattr(context.device, "watch", watch)
    monkeypatch.setattr(Scenario, "timed", lambda *arguments: (walls_ns[-1], None))
    profiled, _ = profile.profile(context, scenario, 0.15)
    assert profiled.wall.samples_ns == (30e6 if is_reliable else 812e6,) * 3
    assert (profiled.disturbance is None) == any(each.ceiling_fraction for each in profiled.hotspots) == is_reliable
