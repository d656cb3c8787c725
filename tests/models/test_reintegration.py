"""The method, in this process, on hand-written candidates and a scripted clock."""

import dataclasses
from contextlib import nullcontext
from functools import partial

import pytest

from kexp import compiler
from kexp.bench.tolerance import Wrong
from kexp.bench.worker import JobFailed
from kexp.gates import SequentialGate
from kexp.kernels.spec import Gemm
from kexp.models import inputs, timing, variants
from kexp.models.accuracy.verify import verify
from kexp.models.baselines import baseline
from kexp.models.plan import ModelPlan, Searched
from kexp.models.reintegration import Reintegration
from kexp.models.scenario import ModelSpec, Scenario
from kexp.models.selection import NOTHING_TO_REPLACE
from kexp.records import Candidate, FinalVerdict, Note, Proposed, Replicate, ShapeResult, Timing
from kexp.search.outcome import result_fields
from kexp.search.repeat import recomputed_final_verdict
from kexp.search.study import Study
from kexp.workflows.summary import summary

TINY = ModelSpec("tiny", {"layers": 1, "width": 32})
TERMS = timing.ModelSettings(1e-5, pack=True)
GATE = SequentialGate(0.01, 1, 0.5, alpha=0.001, give_up=0.03, max_replicates=150)
LINEAR, OTHER = Gemm("float32", 8, 4, True), Gemm("float32", 4, 8, True)
TUNED = Searched(LINEAR, {"1x8": 0.5}, Candidate("cpp", "tuned", {}), speedup=2)

SOURCE = """# {name}
from types import SimpleNamespace


def kernel(model, pack):
    handle = SimpleNamespace(calls={{"": 0}}, fallbacks={{}}, packed_bytes=4, scratch_bytes=3, undo=tuple)
    handle.kernel_calls = handle.calls

    def change(module, args, kwargs, output):
        handle.calls[""] += {counts}
        output["logits"] *= 1 + 1e-3 * bool({wrong_when})

    model.register_forward_hook(change, with_kwargs=True)
    return handle
"""


def candidate(name="right", wrong_when="False", counts=1):
    return Candidate("file", name, {"kernel.py": SOURCE.format(name=name, wrong_when=wrong_when, counts=counts)})


def stored(context, made):
    (context.sources / made.sha256).mkdir(parents=True, exist_ok=True)
    for name, text in made.sources.items():
        (context.sources / made.sha256 / name).write_text(text)
    return made


class ScriptedBench:
    """Runs every job for real, except that it writes the variants by `make` and takes their times from `pace`."""

    def __init__(self, context, make, pace):
        self.context, self.device, self.make, self.pace = context, context.device.spec, make, pace

    def run(self, job, *arguments):
        if job is variants.generate:
            return variants.Compiled(arguments[1], self.make(arguments[1]), {}, {}, ())
        try:
            return job(self.context, *arguments)
        except Wrong as fault:
            raise JobFailed("wrong", fault.message, "") from None

    def warm_replicate(self, subject, arms, seed):
        return Replicate(0, {name: Timing((self.pace(arm.name, subject.scenario),), 1) for name, arm in arms.items()})

    def replicates(self, subject, arms, rng, interleaved=True):
        while True:
            yield self.warm_replicate(subject, arms, 0)

    def lasting(self, seconds):
        return nullcontext()

    def build(self, candidates):
        pass

    def retire(self):
        pass


@pytest.fixture
def reintegrate(context):
    def run(pace, make=lambda variant: candidate(variant.name), sizes=(8,), **options):
        scenarios = tuple(inputs.resolve(context, [Scenario(TINY, 1, seq) for seq in sizes]))
        plan = dataclasses.replace(ModelPlan(scenarios, [], GATE, TERMS), **options)
        reintegration, records = Reintegration(plan, ScriptedBench(context, make, pace), Study()), []
        for record in reintegration.run():
            if isinstance(record, Proposed):
                stored(context, record.candidate)
            records.append(record)
        return reintegration.choice, records, [record for record in records if isinstance(record, ShapeResult)]

    return run


@pytest.mark.parametrize(
    "wrong_when",
    [
        "True",
        "kwargs['input_ids'].shape[0] > 1",
        "not kwargs['attention_mask'].all()",
        "kwargs.get('past_key_values')",
        "kwargs['attention_mask'].mul_(2).sum() < 0",
    ],
)
def test_verification_finds_a_fault_that_only_some_kind_of_call_shows(context, wrong_when):
    scenarios = inputs.resolve(context, [Scenario(TINY, 1, 8)])
    checks = verify(context, stored(context, candidate()), scenarios, TERMS)
    assert {check.tokens for check in checks} == {None, "the same"} and all(check.fast_calls for check in checks)
    with pytest.raises(Wrong):
        verify(context, stored(context, candidate(wrong_when=wrong_when)), scenarios, TERMS)


@pytest.mark.parametrize(
    "wrong_when", ["kwargs['attention_mask'].shape == (1, 1)", "kwargs['input_ids'].shape[1] > 512"]
)
def test_verification_finds_a_fault_that_only_an_extreme_size_shows(context, wrong_when):
    scenarios = inputs.resolve(context, [Scenario(TINY, 1, 8)])
    with pytest.raises(Wrong, match="against float64"):
        verify(context, stored(context, candidate(wrong_when=wrong_when)), scenarios, TERMS)


def test_timed_outputs_are_checked(context):
    [scenario] = inputs.resolve(context, [Scenario(TINY, 1, 8)])
    arms = {"candidate": stored(context, candidate()), "incumbent": baseline("eager")}
    timings = timing.ModelSubject(scenario, TERMS).replicate(context, arms, 0, True).timings
    assert len(timings["candidate"].samples_ns) == len(timings["incumbent"].samples_ns) > 0
    arms["candidate"] = stored(context, candidate(wrong_when="handle.calls[''] > 1"))
    with pytest.raises(Wrong, match="relative error"):
        timing.ModelSubject(scenario, TERMS).replicate(context, arms, 0, True)


def test_the_result_is_the_models_measured_speedup_beside_the_projection(reintegrate):
    choice, _, [result] = reintegrate(
        lambda name, _: {"eager": 110, "tuned kernels": 100}.get(name, 105), searched=[TUNED]
    )
    assert (choice.variant.name, choice.variant.rewrites) == ("tuned kernels", compiler.REWRITES[:-1])  # no CUDA graphs
    assert (result.decision, result.speedup["eager"].estimate) == ("promoted", pytest.approx(1.1))
    assert (result.hypothesis.predicted_speedup, result.held) == (pytest.approx(4 / 3), False)
    assert result.peak_bytes["candidate"] > result.peak_bytes["eager"]


def test_a_kernel_that_slows_the_model_is_left_out(reintegrate):
    lost = Searched(OTHER, {}, None)
    choice, *_ = reintegrate(
        lambda name, _: 100 - 10 * name.startswith("default") - 10 * ("no linear 8 to 4" in name),
        searched=[TUNED, lost],
    )
    assert choice.variant.kernels == {OTHER: None}


def test_each_rewrite_is_kept_only_if_the_gate_sees_it_gain(reintegrate):
    useful = compiler.REWRITES[1]
    choice, *_ = reintegrate(
        lambda name, _: 90 if useful in name else 100,
        lambda variant: candidate(" ".join(variant.rewrites)),
        gating="each",
    )
    assert choice.variant.rewrites == (useful,)


def wrong_where(is_wrong):
    """Every variant comes to other code."""
    return lambda variant: candidate(repr(dataclasses.replace(variant, name="", left_out=())), is_wrong(variant))


def pace_of_rewrites(name, scenario):
    return 100 if name == "eager" or "rewrites=()" in name else 90


def notes(records):
    return [record.text for record in records if isinstance(record, Note)]


@pytest.mark.parametrize("faulty", [["drop_no_ops"], ["reuse_buffers"], ["merge_products", "keep_layouts"]])
def test_a_wrong_rewrite_costs_only_itself(reintegrate, faulty):
    make = wrong_where(lambda variant: any(name in variant.rewrites for name in faulty))
    choice, records, [result] = reintegrate(pace_of_rewrites, make)
    sound = tuple(name for name in compiler.REWRITES[:-1] if name not in faulty)
    assert (choice.variant.rewrites, result.decision) == (sound, "promoted")
    assert choice.variant.left_out == tuple(f"the rewrite {name}" for name in faulty)
    left_out, kept = notes(records)
    assert all(name in left_out and name not in kept for name in faulty) and "relative error" in left_out


def test_a_wrong_tuned_kernel_gives_way_to_the_default_one(reintegrate):
    other = dataclasses.replace(TUNED, spec=OTHER)
    make = wrong_where(lambda variant: bool(variant.kernels.get(LINEAR)))
    choice, *_ = reintegrate(pace_of_rewrites, make, searched=[TUNED, other])
    assert (choice.variant.kernels, choice.variant.left_out) == (
        {OTHER: TUNED.kernel},
        ("the tuned kernel for linear 4 to 8",),
    )


def test_a_fault_in_no_part_gives_way_to_smaller_regions_with_their_rewrites(reintegrate):
    choice, *_ = reintegrate(pace_of_rewrites, wrong_where(lambda variant: variant.largest == "model"))
    assert (choice.variant.largest, choice.variant.rewrites) == ("layer", compiler.REWRITES[:-1])


def test_a_model_that_is_wrong_in_every_variant_is_rejected(reintegrate):
    choice, _, [result] = reintegrate(None, wrong_where(lambda variant: True))
    assert (choice, result.decision) == (None, "rejected") and "relative error" in result.reason


def test_a_model_whose_kernels_never_ran_is_not_even_timed(reintegrate):
    choice, _, [result] = reintegrate(None, lambda variant: candidate(counts=0))
    assert (choice, result.decision, result.reason, result.speedup) == (None, "rejected", NOTHING_TO_REPLACE, None)


def test_a_size_at_which_the_model_is_slower_vetoes_the_promotion(reintegrate):
    _, records, results = reintegrate(lambda name, scenario: 10 if name == "eager" else scenario.seq, sizes=(8, 10, 12))
    assert [result.decision for result in results] == ["promoted", "rejected", "rejected"]
    assert records[-1] == FinalVerdict("rejected", ((1, 12),)) == recomputed_final_verdict(GATE, records)
    assert result_fields(records)["decision"] == "rejected" and "slower at 1x12." in summary(records, {})


def test_a_size_that_only_ties_vetoes_nothing(reintegrate):
    _, records, _ = reintegrate(lambda name, scenario: 10 if name == "eager" else scenario.seq, sizes=(8, 10))
    assert records[-1] == FinalVerdict("promoted") == recomputed_final_verdict(GATE, records)


def test_a_baseline_that_cannot_run_says_why(reintegrate, monkeypatch):
    monkeypatch.setattr("kexp.models.baselines.exported.find_spec", lambda name: None)
    _, records, [result] = reintegrate(lambda *_: 100, baselines=["onnxruntime"], gating="none")
    assert list(result.speedup) == ["eager"]
    assert any("kexp[onnx]" in record.text for record in records if isinstance(record, Note))


@pytest.mark.full
@pytest.mark.parametrize("name", ["compile", "onnxruntime"])
def test_a_baseline_gives_eagers_outputs_and_is_timed(context, name, request):
    from torch._inductor import config

    request.addfinalizer(partial(setattr, config, "freezing", config.freezing))
    if name == "onnxruntime":
        pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    [scenario] = inputs.resolve(context, [Scenario(TINY, 1, 8)])
    assert timing.ModelSubject(scenario, TERMS).prepare(context, baseline(name)) is None
    arms = {"candidate": stored(context, candidate()), "eager": baseline("eager"), name: baseline(name)}
    assert min(timing.ModelSubject(scenario, TERMS).replicate(context, arms, 0, True).timings[name].samples_ns) > 0


@pytest.mark.parametrize("disturbances", [(), ("the CPU was throttled",)])
def test_a_models_disturbed_times_are_marked_and_test_no_hypothesis(reintegrate, monkeypatch, disturbances):
    steady = ScriptedBench.warm_replicate

    def replicate(bench, subject, arms, seed):
        is_report = "candidate" in arms and "eager" in arms
        return dataclasses.replace(steady(bench, subject, arms, seed), disturbances=disturbances if is_report else ())

    monkeypatch.setattr(ScriptedBench, "warm_replicate", replicate)
    _, _, [result] = reintegrate(lambda name, scenario: 100.0 if name == "eager" else 50.0)
    assert (result.disturbance, result.held) == ((disturbances[0], None) if disturbances else (None, True))
