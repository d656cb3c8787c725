"""Two ways to run Triton without a GPU: its interpreter in a worker, and its compiler behind a stand-in driver."""

import re
import subprocess
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kexp import ops
from kexp.bench.bench import Bench
from kexp.bench.worker import Limits, Zygote
from kexp.kernels import triton as family
from kexp.kernels.family import Request
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime.kernel import import_entry
from kexp.workflows.config.defaults import read_option

triton = pytest.importorskip("triton")

SHARED_BYTES = {80: 166_912, 90: 232_448}  # the most that one program may use


def store(root, candidate):
    folder = root / candidate.sha256
    for name, text in candidate.sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def propose():
    """What a search on a GPU would be offered."""
    return lambda workload, budget=8, tf32=False: family.propose(
        Request(workload, DeviceSpec("cuda", tf32=tf32), budget)
    )


@pytest.fixture
def workload_of():
    """An op with the options of its own config file, and those given."""

    def make(name, shape, dtype="float32", **options):
        defaults = {
            key: value for key, value in read_option("op", name).items() if key in ops.load(OpSpec(name)).options
        }
        return Workload(OpSpec(name, defaults | options), shape, dtype)

    return make


def validating(spec, root, preload=()):
    with closing(Zygote(spec.kind, preload)) as zygote, Bench(spec, Limits(), zygote) as bench:
        bench.attach(root, root / "workers.log")

        def validate(workload, candidate):
            store(root, candidate)
            return bench.validate(workload, candidate, 0)

        yield validate


@pytest.fixture(scope="session")
def interpreter(tmp_path_factory):
    """Triton reads the variable as it is imported, so only a worker may see it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        bench = validating(DeviceSpec(), tmp_path_factory.mktemp("interpreted"), ["tests.interpreter"])
        validate = next(bench)
    yield validate
    bench.close()


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    yield from validating(DeviceSpec("cuda"), tmp_path_factory.mktemp("gpu"))


@dataclass
class Compiled:
    ptx: str
    cubin: Path

    @property
    def spilled_bytes(self):
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", self.cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))

    def access_bytes(self, kind):
        """The sizes of its loads (`ld`) or stores (`st`) of global memory."""
        found = re.findall(rf"{kind}\.global\S*?(?:\.v(\d))?\.[bf](\d+)", self.ptx)
        copies = re.findall(r"cp\.async\S*\.global .*?\], (\w+)", self.ptx) if kind == "ld" else []  # to shared memory
        return {int(count or 1) * int(bits) // 8 for count, bits in found} | {int(size, 0) for size in copies}


@dataclass
class Driver:
    """Lets Triton specialise and compile as it would for a card, and records each launch in place of making it."""

    capability: int
    folder: Path
    compiled: list = field(default_factory=list)
    launches: list = field(default_factory=list)

    def __post_init__(self):
        self.utils = SimpleNamespace(load_binary=lambda name, *_: (name, name, 0, 0, 1024))

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return -1

    def get_current_stream(self, device):
        return 7

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)

    def load(self, candidate):
        return import_entry(store(self.folder, candidate), candidate.entry)

    def compile(self, workload, candidate):
        """The kernels that a call at the timed shape launches."""
        self.compiled.clear()
        assert self.load(candidate)(*ops.sample_arguments(workload, ops.timed_case(workload))) is not NotImplemented
        return list(self.compiled)

    def compile_every_case(self, workload, candidate):
        """Triton compiles anew for sizes of 1, for odd ones and for unaligned pointers, and each can fail alone."""
        kernel = self.load(candidate)
        for case in ops.all_cases(workload):
            kernel(*ops.place_arguments(ops.sample_arguments(workload, case), case.layout, torch.device("cpu")))
        return self.compiled

    def loaded(self, module, function, name, files, digest):
        paths = {Path(path).suffix: Path(path) for path in files.values()}
        self.compiled.append(Compiled(paths[".ptx"].read_text(), paths[".cubin"]))


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def driver(request, tmp_path, monkeypatch):
    stand_in = Driver(request.param, tmp_path)
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: SHARED_BYTES[request.param])
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_end_hook", stand_in.loaded)
    monkeypatch.setattr(torch.cuda, "current_device", stand_in.get_current_device)  # a CPU tensor's `get_device`
    return stand_in
