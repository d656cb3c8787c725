import dataclasses

import hydra
import pytest
import torch
from omegaconf import OmegaConf

from kexp import ops
from kexp.errors import KexpError
from kexp.gates import GATES
from kexp.workflows.config.conversion import typed
from kexp.workflows.config.defaults import CONF, configure
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.config.workloads import sized_for_a_gpu, workloads
from kexp.workflows.plan import plan_of

BUILT_IN = sorted({path.stem for path in (CONF / "op").glob("*.yaml")} - {"file", "fused"})


def plan(*overrides):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose("optimize", ["device=cpu", *overrides])
    config = typed(OptimizeConfig, OmegaConf.to_container(composed, resolve=True))
    return plan_of(dataclasses.replace(config, given=frozenset(each.partition("=")[0] for each in overrides)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_op_has_a_default_workload_with_counts(name):
    (workload,) = plan(f"op={name}").workloads
    counts = ops.counts(workload)
    assert ops.load(workload.op).name == name
    assert counts.flops > 0
    assert counts.elements_moved > 0


@pytest.mark.parametrize(("asked", "rows"), [((), 16384), (("shape=2048x768",), 2048), (("op.shape=64x768",), 64)])
def test_a_gpu_gets_a_larger_batch_unless_a_shape_is_given(monkeypatch, asked, rows):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert plan("device=cuda", *asked).workloads[0].shape == (rows, 768)


@pytest.mark.parametrize("name", ["linear_int8", "linear_bfloat16"])
def test_an_op_that_rounds_its_arguments_does_not_train(name):
    with pytest.raises(KexpError, match="does not take backward=true"):
        plan(f"op={name}", "backward=true")


@pytest.mark.parametrize("name", GATES)
def test_every_gate_takes_the_shared_keys(name):
    gate = plan(f"gate={name}", "gate.threshold=0.05").gate
    assert (gate.name, gate.threshold) == (name, 0.05)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("128x768", [(128, 768)]),
        ("128X768", [(128, 768)]),
        ("768", [(768,)]),
        ("[128,768]", [(128, 768)]),
        ("[1x768,2x8x768,1x768]", [(1, 768), (2, 8, 768)]),
    ],
)
def test_shapes_are_read_as_people_write_them(text, shapes):
    assert [workload.shape for workload in plan(f"shape={text}").workloads] == shapes


def test_auto_takes_the_families_that_fit_the_device():
    assert list(plan().families) == ["cpp", "torch", "compile"]
    assert plan("family=cpp", "family.budget=3").families == {"cpp": 3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+gate.alpah=0.1", "Unknown key gate.alpah. Did you mean gate.alpha?"),
        ("+shpe=1x2", "Did you mean shape?"),
        ("op=softmax +op.eps=1", "Unknown key op.eps"),
        ("+device.speed=1", "Unknown key device.speed"),
        ("+hypothesis.why=x", "Unknown key hypothesis.why"),
        ("threads=many", "threads is 'many', but must be of type int"),
        ("threads=0", "threads is 0"),
        ("shape=0x768", "sizes above 0"),
        ("shape=12by4", "such as 2048x768"),
        ("shape=9999999x9999999", "GiB of memory"),
        ("op=linear shape=8x8", "MxNxK"),
        ("dtype=int8", "float32, bfloat16, float16"),
        ("op.eps=-1", "op.eps is -1"),
        ("cache=warm", "hot or cold"),
        ("baselines=[onnxruntime]", "eager, compile"),
        ("hypothesis.kind=luck", "compute, memory, dispatch, fusion"),
    ],
)
def test_bad_configuration_is_refused_by_name(overrides, message):
    with pytest.raises(KexpError) as refused:
        plan(*overrides.split())
    assert message in str(refused.value)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_cuda_without_a_gpu_never_falls_back():
    with pytest.raises(KexpError, match="device=cuda needs a GPU"):
        plan("device=cuda")


@pytest.mark.parametrize(
    ("op", "dtype", "batch"),
    [("layernorm", "float32", 16384), ("layernorm", "float16", 32768), ("linear", "float32", 2048)],
)
def test_a_default_shape_grows_until_a_gpu_takes_longer_than_a_launch(op, dtype, batch):
    [workload] = workloads(configure(OptimizeConfig, {"op": op, "dtype": dtype, "device": "cpu"}))
    assert sized_for_a_gpu(workload, tf32=False).shape == (batch, *workload.shape[1:])


@pytest.mark.parametrize("keys", [["shape=1x1x2000000x8"], ["shape=1x1x200000x8", "op.keys=2000000"]])
def test_attention_whose_scores_would_not_fit_in_memory_is_refused(keys):
    with pytest.raises(KexpError, match="Choose a smaller shape"):
        plan("op=attention", *keys)


def test_a_baseline_may_be_a_file_with_one_kernel(tmp_path):
    (tmp_path / "rival.py").write_text("def kernel(x, block=1): ...\ndef other(x): ...")
    [rivals] = plan("op=gelu", f"baselines=[eager,{tmp_path}/rival.py,{tmp_path}/rival.py:other]").rivals.values()
    assert [rival.name for rival in rivals] == ["rival.py", "rival.py:other"]
    (tmp_path / "rival.py").write_text("KEXP = {'grid': {'block': [1, 2]}}\ndef kernel(x, block): ...")
    with pytest.raises(KexpError, match="has 2 candidates"):
        plan("op=gelu", f"baselines=[{tmp_path}/rival.py]")


@pytest.mark.parametrize(("keys", "budget"), [((), 4), (("op.budget=2",), 2), (("family.budget=30",), 30)])
def test_a_problem_gets_few_cpp_candidates_unless_more_are_asked_for(keys, budget):
    path = CONF.parent / "scripts/benchmarks/problems/level1/5_selu.py"
    found = plan("op=file", f"op.path='{path}'", "+op.sizes={batch_size:1}", "family=cpp", *keys)
    assert found.families == {"cpp": budget}
