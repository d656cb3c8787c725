import dataclasses
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kexp import devices
from kexp.bench import ncu, stability
from kexp.bench.roofline import beats_the_roof, ceilings_now, ceilings_of, measure, probes, roof_of
from kexp.bench.roofline.work import FUNCTIONS, work_of
from kexp.devices.device import Conditions
from kexp.errors import KexpError
from kexp.kernels.cpp import sources
from kexp.records import Ceilings, DeviceSpec, OpSpec, Workload
from kexp.runtime import isa
from kexp.search.context import cost_model
from kexp.workflows.config.defaults import configure
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.config.workloads import workloads

CEILINGS = Ceilings(
    (1 << 10, 1 << 20, 1 << 30), (50e9, 100e9, 8e9), (40e9, 80e9, 10e9), {"float32": 1e11}, 500, "native"
)


@pytest.mark.parametrize(
    ("op", "shape", "cache", "limit", "floor_ns"),
    [
        ("gelu", (1, 8), "hot", "dispatch", 500),
        ("gelu", (100, 1000), "hot", "memory", 10_000),  # a copy, at what a larger working set reached
        ("sum", (200, 999), "hot", "memory", 8000),  # it hardly writes
        ("swiglu", (100, 1000), "hot", "memory", 12_000),  # its second input is read while the first is copied
        ("gelu", (100, 1000), "cold", "memory", 80_000),
        ("gelu", (1000, 200_000), "hot", "memory", 160e6),
        ("matmul", (500, 500, 500), "hot", "compute", 2.5e6),
    ],
)
def test_the_floor_is_set_by_the_slowest_ceiling(op, shape, cache, limit, floor_ns):
    roof = roof_of(Workload(OpSpec(op), shape), CEILINGS, cache)
    assert (roof.limit, roof.floor_ns) == (limit, pytest.approx(floor_ns))
    assert (beats_the_roof(roof, 1.1), beats_the_roof(roof, 2.0)) == (False, limit != "dispatch")


@pytest.mark.parametrize(
    ("op", "stored", "weight_bytes"),
    [
        ("linear", torch.float32, 4),
        ("linear", torch.bfloat16, 2),
        ("linear", torch.float16, 2),
        ("linear_int8", torch.float16, 1),
    ],
)
def test_a_weight_is_counted_at_the_size_in_which_it_is_packed(tmp_path, op, stored, weight_bytes):
    weight = torch.randn(64, 32).to(stored).float()
    torch.save({"x": torch.randn(1, 32), "weight": weight, "smoothing": torch.ones(32)}, tmp_path / "call.pt")
    keys = {"op": op, "op.inputs": str(tmp_path / "call.pt"), "op.has_bias": False, "device": "cpu"}
    [workload] = workloads(configure(OptimizeConfig, keys))
    assert roof_of(workload, CEILINGS, "hot").bytes_moved == 4 * (32 + 64) + weight_bytes * 64 * 32


@pytest.mark.parametrize("cache", ["hot", "cold"])
@pytest.mark.parametrize(("op", "shape"), [("gelu", (1, 8)), ("gelu", (100, 1000)), ("matmul", (500, 500, 500))])
def test_the_limiting_ceiling_is_taken_from_the_machine_as_it_is_now(monkeypatch, op, shape, cache):
    rates = {"read": 50e9, "copies": (40e9, 10e9), "in_registers": 5e10, "waking_ns": 0, "function": 7e9}
    for name, rate in (rates | {"cycles": 6e9, "tile": 4e10}).items():
        monkeypatch.setattr(probes.NativeProbes, name, lambda *arguments, rate=rate: rate)
    monkeypatch.setattr(measure, "dispatch_ns", lambda device: 1000)
    cached = Ceilings((1 << 20,), (100e9,), (80e9,), {"float32": 1e11}, 500, "native")
    workload, context = Workload(OpSpec(op), shape), SimpleNamespace(device=devices.make(DeviceSpec(cache=cache)))
    ceilings = ceilings_now(context, cost_model(SimpleNamespace(device=context.device.spec), workload, cached), 1)
    assert (ceilings.streaming_speedup, ceilings.cycles_per_s) == (0.25, 6e9)
    own_code = ({"normal_cdf": 7e9}, None) if op == "gelu" else ({}, 4e10)
    assert (ceilings.function_per_s, ceilings.tile_flops_per_s) == own_code
    now = roof_of(workload, ceilings, cache)
    assert now.floor_ns == pytest.approx(2 * roof_of(workload, cached, cache).floor_ns)


@pytest.mark.parametrize(
    ("op", "dtype", "loop", "flops_per_s"),
    [
        ("linear", "float32", "tile_float32", 1e9),
        ("linear", "bfloat16", "tile_bfloat16", 2e9),  # its FLOPs are counted in full, and two share a lane
        ("linear_bfloat16", "float32", "tile_bfloat16", 1e9),
        ("linear_int8", "float32", "tile_int8", 1e9),
    ],
)
def test_a_gemm_is_priced_at_the_tile_of_its_own_precision(monkeypatch, op, dtype, loop, flops_per_s):
    native = probes.NativeProbes(devices.make(DeviceSpec(threads=1)), 1024)
    precision = work_of(Workload(OpSpec(op, {"has_bias": False}), (8, 64, 64), dtype)).precision
    assert native.tile(precision, dtype) > 0
    monkeypatch.setattr(native, "_repeat_ns", lambda name, library: {loop: library.flops_per_tile()}[name])
    assert native.tile(precision, dtype) == flops_per_s


@pytest.mark.parametrize(
    ("precision", "cpu", "level"),
    [
        ("int8", (isa.AVX512_VNNI, isa.AVX512_BF16), isa.AVX512_VNNI),
        ("bfloat16", (isa.AVX512_VNNI, isa.AVX512_BF16), isa.AVX512_BF16),
        ("int8", (isa.AVX_VNNI,), isa.AVX_VNNI),
        ("int8", (isa.NEON_DOT, isa.NEON_BF16), isa.NEON_DOT),
        ("bfloat16", (isa.NEON_DOT, isa.NEON_BF16), isa.NEON_BF16),
    ],
)
def test_a_tile_is_probed_with_the_dot_product_that_its_kernels_use(precision, cpu, level):
    features = frozenset().union(*(each.features for each in cpu))
    assert isa.levels_for(probes.TILE_SOURCES[precision], features)[0] == level


def test_a_probe_is_built_anew_when_a_header_of_the_kernels_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "INCLUDE", shutil.copytree(sources.INCLUDE, tmp_path / "include"))
    assert not hasattr(probes.load_probe(probes.TILE_SOURCES["float32"]), "edited")
    with (sources.INCLUDE / "tile.h").open("a") as header:
        header.write('extern "C" int edited() { return 7; }\n')
    assert probes.load_probe(probes.TILE_SOURCES["float32"]).edited() == 7


def test_waking_is_what_a_launch_takes_beyond_its_reading_and_an_idle_launch(monkeypatch):
    def calls_ns(device, launch, arguments, count):
        launch(*arguments)
        return count * {(0, 1): 3000, (4096, 2): 20_000}[arguments]

    native = probes.NativeProbes(devices.make(DeviceSpec(threads=2)), 4096)
    monkeypatch.setattr(probes, "_calls_ns", calls_ns)
    monkeypatch.setattr(native, "_repeat_ns", lambda *arguments: 12_000)
    assert native.waking_ns(4096) == 5000


def test_the_fastest_trial_counts_and_a_fixed_cost_is_spread_thin():
    delays = iter([0, 0, 0, 0, 8e6, 0, 8e6, 8e6, 8e6])
    assert probes.fastest_ns(lambda repeats: 5000 + 100 * repeats + next(delays)) == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("kind", ["native", "torch"])
def test_every_ceiling_is_measured_with_or_without_a_compiler(monkeypatch, tmp_path, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # an earlier build would hide a source that no longer compiles
    monkeypatch.setattr(measure, "LARGEST_BYTES", (1 << 17, 1 << 17))
    monkeypatch.setattr(probes, "PRODUCT_SIZES", (32,))
    if kind == "torch":
        monkeypatch.setenv("CXX", "no-such-compiler")
    found = measure.measure(devices.make(DeviceSpec()), 1)
    assert (found.probes, found.working_set_bytes) == (kind, (1 << 15, 1 << 16, 1 << 17))
    assert min(*found.read_bytes_per_s, *found.copy_bytes_per_s, *found.flops_per_s.values(), found.call_ns) > 0


@pytest.mark.parametrize("loop", ["copy_cached", "copy_streaming"])
def test_the_native_copies_move_every_byte(loop):
    native = probes.NativeProbes(devices.make(DeviceSpec(threads=3)), 1 << 15)
    source, target = native.buffer.uniform_().chunk(2)
    native._repeat_ns(loop, source.data_ptr(), target.data_ptr(), source.nbytes)
    assert target.equal(source)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_timed_function_is_computed_on_every_element(name):
    native = probes.NativeProbes(devices.make(DeviceSpec(threads=3)), 1 << 15)
    source, target = native.buffer.uniform_(0.5, 2).chunk(2)
    native._repeat_ns(f"apply_{name}", source.data_ptr(), target.data_ptr(), source.nbytes, trials=1)
    wanted = {"div": lambda x: 1.3 / x, "normal_cdf": torch.special.ndtr}.get(name) or getattr(torch, name)
    torch.testing.assert_close(target, wanted(source))


def test_the_cost_of_a_call_leaves_out_a_growing_heap_and_is_the_usual_one():
    made, usual = [], iter([1400, 1400, 1400, 900, 1400, 1400, 1400, 1400])

    def time_block(function, calls, count):
        made.append(count)
        return SimpleNamespace(call_ns=7000 if sum(made[:-1]) < 1000 else next(usual))

    assert probes.dispatch_ns(SimpleNamespace(torch_device="cpu", time_block=time_block)) == 1400


def test_only_undisturbed_ceilings_are_cached_and_only_for_their_own_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = [dataclasses.replace(CEILINGS, call_ns=number, contended=number == 0) for number in range(5)]
    fresh = iter(found)
    monkeypatch.setattr(measure, "measure", lambda device, limit: next(fresh))
    one, two = (SimpleNamespace(device=devices.make(DeviceSpec(threads=threads))) for threads in (1, 2))
    assert [ceilings_of(one, 1) for _ in range(3)] == [found[0], found[1], found[1]]
    assert [ceilings_of(two, 1), ceilings_of(one, 1, refresh=True), ceilings_of(one, 1)] == [
        found[2],
        found[3],
        found[3],
    ]
    for path in tmp_path.rglob("*.json"):
        path.write_text("[]")
    assert ceilings_of(one, 1) == found[4]


@pytest.mark.parametrize("burst", [range(2, 7), range(2, 99)])
def test_a_disturbed_probe_is_repeated_and_never_returned_or_cached(monkeypatch, tmp_path, burst):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    device, shares = devices.make(DeviceSpec()), []

    def watch():
        shares.append(0.5 if len(shares) in burst else 0.0)
        return nullcontext(Conditions(shares[-1]))

    def rate(*arguments):
        return 1e9 if shares[-1] else 9e9

    monkeypatch.setattr(stability, "PAUSE_S", 0)
    monkeypatch.setattr(device, "watch", watch)
    monkeypatch.setattr(measure, "_one_call_ns", rate)
    monkeypatch.setattr(
        measure, "_probes", lambda *_: SimpleNamespace(read=rate, copy=rate, flops=rate, waking_ns=rate, name="native")
    )
    if len(burst) < 12:
        found = ceilings_of(SimpleNamespace(device=device), 0.15)
        assert {*found.read_bytes_per_s, *found.copy_bytes_per_s} == {9e9} and not found.contended
    else:
        with pytest.raises(stability.Disturbed, match="a core was contended"):
            ceilings_of(SimpleNamespace(device=device), 0.15)
    assert len(list(tmp_path.rglob("*.json"))) == (len(burst) < 12)


def profile_with(script, tmp_path, monkeypatch):
    """A stand-in for the tool, which prints what Nsight Compute does."""
    (tool := tmp_path / "ncu").write_text(f"#!/bin/sh\ncat <<'END'\n{script}\nEND\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    workload = Workload(OpSpec("sum"), (2, 2))
    return ncu.profile(DeviceSpec("cuda"), workload, tmp_path, "kernel.py:kernel", tmp_path / "log.txt", 60)


def test_counters_are_read_for_each_launch(tmp_path, monkeypatch):
    printed = """==PROF== Connected to process 12
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","sum_kernel","dram__bytes_read.sum","byte","1,048,576"
"0","sum_kernel","lts__t_sector_hit_rate.pct","%","n/a"
"1","sum_kernel","launch__registers_per_thread","register/thread","32"
"""
    counters = profile_with(printed, tmp_path, monkeypatch)
    assert counters == {"0 sum_kernel": {"bytes_read": 1048576}, "1 sum_kernel": {"registers": 32}}


@pytest.mark.parametrize(
    ("printed", "message"),
    [("==ERROR== ERR_NVGPUCTRPERM - no permission", "Run as root"), ("==ERROR== LibraryNotLoaded", "LibraryNotLoaded")],
)
def test_a_profiler_that_fails_says_why(tmp_path, monkeypatch, printed, message):
    with pytest.raises(KexpError, match=message):
        profile_with(printed, tmp_path, monkeypatch)


def test_a_missing_profiler_is_named(tmp_path, monkeypatch):
    for variable in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(KexpError, match="CUDA toolkit"):
        ncu.find()
