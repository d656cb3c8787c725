"""The accuracy gate and the choice of a mix, in this process. Only the clock is scripted."""

import copy
import dataclasses
import random
import warnings
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from kexp import compiler, runtime
from kexp.bench.tolerance import Wrong
from kexp.bench.worker import JobFailed
from kexp.errors import KexpError
from kexp.gates import SequentialGate
from kexp.models import inputs
from kexp.models.plan import ModelPlan
from kexp.models.precision.losses import loss_for
from kexp.models.precision.measuring import criterion
from kexp.models.precision.mixes import NOT_ACCURATE, Mixes
from kexp.models.precision.real_inputs import Accuracy, splits
from kexp.models.scenario import ModelSpec, Scenario
from kexp.models.selection import Choice, Selection
from kexp.models.sources.loading import load
from kexp.models.timing import ModelSettings
from kexp.models.variants import default_variant, generate
from kexp.records import MixMeasured, Proposed, Replicate, Timing, Trial
from kexp.search.study import Study

CPU = torch.device("cpu")
GATE = SequentialGate(0.01, 1, 0.5, alpha=0.001, give_up=0.03, max_replicates=150)
TINY = Scenario(ModelSpec("tiny", {"layers": 1, "width": 32}))
# `probe` takes the difference of two nearly equal sums, which no rounded product survives.
MODEL = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.probe, self.out = nn.Linear(64, 256), nn.Linear(64, 64, False), nn.Linear(256, 32)
        self.probe.weight.data[32:] = self.probe.weight.data[:32] + torch.randn(32, 64) / 4000

    def forward(self, x):
        sums = self.probe(x)
        return self.out(self.wide(x)) + 100 * (sums[:, :32] - sums[:, 32:])


def get_inputs():
    return [torch.randn(4, 64)]


def get_init_inputs():
    return []
"""


class InProcess:
    def __init__(self, context, mix_ns):
        self.context, self.device, self.mix_ns = context, context.device.spec, mix_ns

    def run(self, job, *arguments):
        try:
            return job(self.context, *arguments)
        except Wrong as wrong:
            raise JobFailed(wrong.status, wrong.message, "") from None

    def build(self, candidates):
        pass

    def validate(self, workload, candidate, seed):
        return Trial(workload.shape, candidate.sha256, "valid")

    def lasting(self, seconds):
        return nullcontext()

    def replicates(self, subject, arms, rng, interleaved=True):
        timings = {"incumbent": Timing((100.0,) * 4, 1), "candidate": Timing((50.0,) * 4, 1)}
        return (Replicate(seed, timings, worker=seed) for seed in range(100))

    def warm_replicate(self, subject, arms, seed):
        return Replicate(seed, {"exact": Timing((100.0,) * 4, 1), "mix": Timing((self.mix_ns,) * 4, 1)})


@pytest.fixture
def mixed(context, tmp_path):
    def choose(precision, max_loss=None, mix_ns=50.0, source=MODEL, **more_inputs):
        (tmp_path / "model.py").write_text(source)
        x = torch.randn(160, 64, generator=torch.Generator().manual_seed(0))
        save_file({"x": x, **more_inputs}, tmp_path / "real.safetensors")
        spec = ModelSpec("file", {"path": str(tmp_path / "model.py"), "sizes": {}})
        [scenario], choose.model = inputs.resolve(context, [Scenario(spec)]), load(spec, CPU).module
        accuracy = Accuracy(precision, scenario, "auto", max_loss, str(tmp_path / "real.safetensors"), 0)
        plan = ModelPlan((scenario,), [], GATE, ModelSettings(1e-5, True))
        selection = Selection(plan, InProcess(context, mix_ns), Study())
        exact = Choice(**vars(generate(context, (scenario,), default_variant("cpu"))), checks=[])
        steps, mixes = Mixes(selection, exact, accuracy, criterion(context, accuracy)).run(), []
        try:
            while record := next(steps):
                mixes += [record] if isinstance(record, MixMeasured) else []
                for name, text in record.candidate.sources.items() if isinstance(record, Proposed) else ():
                    (path := context.sources / record.candidate.sha256 / name).parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text)
        except StopIteration as end:
            return end.value, mixes, selection.obstacle

    return choose


def test_the_layer_that_costs_too_much_stays_exact_and_one_mix_is_judged(mixed, tmp_path):
    choice, mixes, _ = mixed("int8")
    assert [(mix.name, mix.split, mix.passed) for mix in mixes] == [
        ("3 int8", "choose", False),
        ("2 int8 and 1 exact", "choose", True),
        ("2 int8 and 1 exact", "judge", True),
    ]
    assert mixes[-1].kept_exact == ("probe.weight",) and len(mixes[-1].losses) == 100 and min(mixes[-1].losses) > 1e-7

    compiler.write_bundle(tmp_path / "bundle", choice.candidate, {})
    model, x = copy.deepcopy(mixed.model), torch.randn(9, 64)
    with warnings.catch_warnings(action="error"), runtime.apply(model, tmp_path / "bundle") as handle:
        before = model(x)
        assert model(x[2:4]).allclose(before[2:4], atol=1e-4) and any("int8" in label for label in handle.kernel_calls)
        handle.offload(tmp_path)
        assert model(x).equal(before) and not handle.fallbacks
        files = (each for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path)))
        [mapped] = [each for each in files if not Path(each.path).exists()]
        assert mapped.size >= sum(layer.weight.nbytes for layer in model.children())
        model.wide.weight[3, 5] += 1
        with pytest.warns(UserWarning, match="wide.weight is not the weight"):
            assert not model(x).equal(before)
    with pytest.warns(UserWarning, match="wide.weight is not the weight"):
        runtime.apply(model, tmp_path / "bundle").undo()


def test_a_limit_that_no_mix_meets_rejects_int8(mixed):
    choice, mixes, obstacle = mixed("int8", max_loss=1e-9)
    assert choice is None and obstacle.startswith(NOT_ACCURATE) and {mix.split for mix in mixes} == {"choose"}


@pytest.mark.full
@pytest.mark.parametrize("keys", [{"max_loss": 1e-12}, {"mix_ns": 120.0}])
def test_auto_stays_exact_where_no_mix_is_both_accurate_and_faster(mixed, keys):
    choice, mixes, _ = mixed("auto", **keys)
    assert not choice.variant.mix.precisions and any("bfloat16" in mix.name for mix in mixes)


ATTENDING = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 32)
        self.qkv.bias.data[64:128] = {offset}

    def forward(self, x):
        q, k, v = self.qkv(x).view({batch}, 1, 24, 8).split(8, 2)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).reshape(-1, 64))


def get_inputs():
    return [torch.randn(4, 64)]


def get_init_inputs():
    return []
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("offset", "batch", "tried"),
    [
        pytest.param(0, "-1", ["2 bfloat16, attention too"], id="accurate"),
        pytest.param(500, "-1", ["2 bfloat16, attention too", "2 bfloat16"], id="keys_that_rounding_ruins"),
        pytest.param(500, "len(x)", ["2 bfloat16"], id="a_forward_that_no_real_input_runs"),
    ],
)
def test_attention_is_lowered_only_where_it_is_shown_to_be_accurate(mixed, offset, batch, tried):
    _, mixes, _ = mixed("bfloat16", source=ATTENDING.format(offset=offset, batch=batch))
    assert [mix.name for mix in mixes] == [*tried, tried[-1]] and mixes[-1].passed


def requests(tmp_path, lines):
    (tmp_path / "requests.txt").write_text("\n".join(lines))
    return Accuracy("int8", TINY, "auto", None, str(tmp_path / "requests.txt"), 0)


def test_no_input_is_in_two_splits(context, tmp_path):
    lines = [f"request {number}" for number in range(120)]
    _, *parts = splits(requests(tmp_path, random.Random(0).sample(lines * 2, 240)), CPU)
    texts = [bytes(call.kwargs["input_ids"][0].tolist()).decode() for part in parts for call in part]
    assert list(map(len, parts)) == [15, 30, 75] and sorted(texts) == sorted(lines)


def test_too_few_real_inputs_are_refused_with_what_to_give(context, tmp_path):
    repeated = requests(tmp_path, ["one", "two"] * 100)
    with pytest.raises(KexpError, match=r"at least 100 .* there are 2\. Give accuracy\.inputs="):
        criterion(context, repeated)
    with pytest.raises(KexpError, match="made-up inputs are no evidence"):
        criterion(context, dataclasses.replace(repeated, inputs=None))


def test_a_first_axis_that_is_a_sequence_is_not_split_into_inputs(context, tmp_path):
    (tmp_path / "model.py").write_text(MODEL.replace("self.probe(x)", "self.probe(x.cumsum(0))"))
    save_file({"x": torch.randn(200, 64)}, tmp_path / "x.safetensors")
    scenario = Scenario(ModelSpec("file", {"path": str(tmp_path / "model.py"), "sizes": {}}))
    with pytest.raises(KexpError, match="there are 1"):
        splits(Accuracy("int8", scenario, "cosine", None, str(tmp_path / "x.safetensors"), 0), CPU)


def test_padding_does_not_count_and_a_lone_logit_does():
    wanted, mask = {"logits": torch.randn(1, 4, 9)}, torch.tensor([[True, True, False, False]])
    got = {"logits": wanted["logits"] * mask[..., None]}
    assert loss_for("auto", wanted, False).measure(got, wanted, mask) == (0, 1)
    score, flipped = {"logits": torch.tensor([[2.0]])}, {"logits": torch.tensor([[-2.0]])}
    assert loss_for("kl", score, False).measure(flipped, score, None) == (pytest.approx(1.523, abs=1e-3), 0)


@pytest.mark.parametrize("output", [torch.ones(1, 3), {"logits": torch.ones(1, 1)}])
def test_an_output_of_unknown_meaning_asks_for_a_loss(output):
    with pytest.raises(KexpError, match=r"Give accuracy\.loss="):
        loss_for("auto", output, False)


def test_a_ruined_last_token_shows_in_the_loss():
    wanted = {"last_hidden_state": torch.ones(1, 128, 16)}
    got = {"last_hidden_state": torch.cat([torch.ones(1, 127, 16), -torch.ones(1, 1, 16)], 1)}
    assert loss_for("auto", wanted, False).measure(got, wanted, None)[0] == pytest.approx(2)


def test_a_head_that_the_loss_ignores_stays_exact(mixed):
    source = MODEL.replace("self.out(self.wide(x)) + 100 * (", "dict(logits=self.out(self.wide(x)), boxes=")
    _, mixes, _ = mixed("int8", source=source)
    assert [mix.name for mix in mixes] == ["2 int8", "2 int8"]


def test_a_layer_that_a_fallback_runs_exact_on_the_real_inputs_is_not_passed(mixed):
    source = MODEL.replace("self.probe(x)", "nn.functional.linear(x, self.probe.weight)")
    choice, _, obstacle = mixed(
        "int8", source=source.replace("self, x)", "self, x, unused=None)"), unused=torch.ones(1)
    )
    assert choice is None and "probe.weight ran in its original precision" in obstacle
