import pytest
import torch

from kexp.bench.validate import Validator
from kexp.devices.cpu import Cpu
from kexp.kernels import cpp
from kexp.kernels.family import Request
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime.kernel import import_entry

PLAIN_ATTENTION = {"is_causal": False, "scale": None, "mask_kind": None, "keys": None, "group": 1}
PLAIN_CONV = {"out_channels": 64, "kernel": 3, "stride": 1, "padding": 1, "dilation": 1, "groups": 1}
PLAIN_CONV |= {"has_bias": True, "channels_last": False}
SMALL = {
    "conv": (PLAIN_CONV, (2, 32, 13, 14)),
    "conv_transpose": (PLAIN_CONV | {"stride": 2, "output_padding": 1}, (2, 32, 7, 6)),
    "linear": ({"has_bias": True}, (130, 200, 600)),
    "linear_int8": ({"has_bias": True}, (130, 200, 600)),
    "linear_bfloat16": ({"has_bias": True}, (130, 200, 600)),
    "matmul": ({}, (40, 200, 600)),
    "gated_mlp": ({}, (20, 96, 64)),
    "attention": (PLAIN_ATTENTION, (1, 2, 300, 32)),
}


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that share a core spin for whole time slices. The tests about threads ask for more."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def workload():
    return lambda name, dtype="float32": Workload(OpSpec(name, SMALL[name][0]), SMALL[name][1], dtype)


@pytest.fixture
def write(tmp_path_factory):
    def write_sources(sources):
        folder = tmp_path_factory.mktemp("kernel")
        for name, text in sources.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        return folder

    return write_sources


@pytest.fixture
def propose():
    return lambda workload, budget=1: cpp.propose(Request(workload, DeviceSpec(threads=2), budget))


@pytest.fixture
def load(write):
    return lambda candidate: import_entry(write(candidate.sources), candidate.entry)


@pytest.fixture
def kernel_for(workload, propose, load):
    return lambda name, dtype="float32": load(propose(workload(name, dtype))[0])


@pytest.fixture
def validator():
    return lambda workload: Validator(workload, Cpu(DeviceSpec()))
