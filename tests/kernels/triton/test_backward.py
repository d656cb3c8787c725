import dataclasses

import pytest

from kexp import ops
from kexp.ops import gradients

pytestmark = pytest.mark.full


def test_kernels_with_a_backward_pass_are_valid(interpreter, propose, workload_of):
    workload = dataclasses.replace(workload_of("rmsnorm", (8, 96), "float16"), backward=True)
    trial = interpreter(workload, propose(workload)[0])
    assert trial.status == "valid", trial.reason


@pytest.mark.parametrize("name", ["layernorm", "cross_entropy"])
def test_both_passes_compile(driver, propose, workload_of, name):
    workload = dataclasses.replace(workload_of(name, (2048, 768), "bfloat16"), backward=True)
    case = ops.timed_case(workload)
    arguments = ops.sample_arguments(workload, case)
    op = ops.load(workload.op)
    step = gradients.training_step(driver.load(propose(workload)[0]), len(arguments), gradients.trained(op, arguments))
    step(*arguments, *gradients.sample_upstreams(case, [op.baseline(*arguments)]))
    assert ["backward" in kernel.ptx for kernel in (driver.compiled[0], driver.compiled[-1])] == [False, True]
