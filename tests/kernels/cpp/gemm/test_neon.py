"""The same sources, cross-compiled for Arm and run in an emulator on tensors that pass through a pipe."""

import dataclasses
import shutil
import subprocess

import pytest
import torch

from kexp import ops
from kexp.records import OpSpec

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs an Arm toolchain"),
]

MAIN = """
#include <initializer_list>
#include <stdio.h>
template <class E> E* receive(long count) {{
    E* data = new E[count];
    if (fread(data, sizeof(E), count, stdin) != size_t(count)) abort();
    return data;
}}
int main() {{ {} }}
"""
LINEAR = """
T *x = receive<T>(13 * 601), *w = receive<T>(37 * 601), *bias = receive<T>(37), *out = new T[13 * 37];
char* panels = static_cast<char*>(aligned_alloc(64, 1 << 20));
pack_weight(panels, w, 37, 601, 601, 1, 1, storage_of(w, 37, 601, 601, 1, 1));
run_linear(x, panels, 13, 37, 601, 0, 0, 96, 512, false, 1, bias, out);
fwrite(out, sizeof(T), 13 * 37, stdout);
"""
INT8 = """
T *x = receive<T>(13 * 601), *w = receive<T>(37 * 601), *smoothing = receive<T>(601), *out = new T[13 * 37];
char* panels = static_cast<char*>(aligned_alloc(64, 1 << 20));
pack_weight(panels, w, 37, 601, 601, 1, 1, smoothing);
run_linear(x, panels, 13, 37, 601, 0, 0, 96, 512, false, 1, nullptr, out);
fwrite(out, sizeof(T), 13 * 37, stdout);
"""
BFLOAT16 = """
T* x = receive<T>(13 * 601);
W* w = receive<W>(37 * 601);
T* out = new T[13 * 37];
char* panels = static_cast<char*>(aligned_alloc(64, 1 << 20));
pack_weight(panels, w, 37, 601, 601, 1, 1, OWN_TYPE);
run_linear(x, panels, 13, 37, 601, 0, 0, 96, 512, false, 1, nullptr, out);
fwrite(out, sizeof(T), 13 * 37, stdout);
"""
# Two heads that share their keys and values: all 21 queries under a causal mask, a boolean one, and one query alone.
ATTENTION = """
T *q = receive<T>(2 * 21 * 19), *k = receive<T>(70 * 19), *v = receive<T>(70 * 19), *out = new T[2 * 21 * 19];
bool* mask = receive<bool>(21 * 70);
for (int turn = 0; turn < 3; turn++) {
    long queries = turn == 2 ? 1 : 21;
    run_attention(q, 0, 21 * 19, 19, k, 0, 0, 19, v, 0, 0, 19, out, 0, queries * 19, 19, turn ? mask : nullptr, true,
                  0, 0, 70, 1, 2, 2, queries, 70, 19, 19, turn == 0, 0.25f, 32, 1);
    fwrite(out, sizeof(T), 2 * queries * 19, stdout);
}
"""
BOTH = '#include "convolve.cpp"\n#include "conv.cpp"\n'
# 9x10 pixels to 20 filters: with a stride and channels first, and then with neither, which suits Winograd's method.
CONV = """
T *x = receive<T>(channels * 90), *w = receive<T>(20 * channels / groups * 9);
T *bias = receive<T>(20), *out = new T[20 * 90];
for (long stride : {2, 1}) {
    const Geometry geometry{channels, 20, groups, {{1, 1, 0, 1}, {3, stride, 1, 1}, {3, stride, 1, 1}}};
    char* packed = static_cast<char*>(malloc(packed_size(&geometry)));
    pack_weight(packed, w, &geometry, 1);
    const long height = 8 / stride + 1, width = 9 / stride + 1;
    run_conv(convolve, packed, 20, bias, x, 1, 1, 9, 10, 0, 90, 0, 10, 1,
             out, 1, height, width, stride == 2, 512, 128, 1);
    fwrite(out, sizeof(T), 20 * height * width, stdout);
}
"""


def emulate(folder, source, body, architecture, tensors):
    (folder / "main.cpp").write_text(f'#include "{source}"\n' + MAIN.format(body))
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", f"-march={architecture}", "-static"]
    subprocess.run([COMPILER, *flags, "main.cpp", "-o", "main"], cwd=folder, check=True)
    sent = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors)
    done = subprocess.run([EMULATOR, "-cpu", "max", folder / "main"], input=sent, capture_output=True, check=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=tensors[0].dtype).double()


@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [("float32", "armv8-a"), ("float16", "armv8-a"), ("bfloat16", "armv8-a"), ("bfloat16", "armv8.6-a")],
)
@pytest.mark.parametrize("name", ["linear", "attention"])
def test_neon_agrees_with_float64(name, dtype, architecture, workload, propose, write):
    torch.manual_seed(0)
    [candidate], baseline = propose(workload(name, dtype)), ops.load(workload(name).op).baseline
    shapes = [(13, 601), (37, 601), (37,)] if name == "linear" else [(1, 2, 21, 19), (1, 1, 70, 19), (1, 1, 70, 19)]
    tensors = [torch.randn(shape).to(ops.DTYPES[dtype]) for shape in shapes]
    exact = [tensor.double() for tensor in tensors]
    if name == "linear":
        body, wanted = LINEAR, baseline(*exact).flatten()
    else:
        (q, k, v), mask = exact, torch.rand(21, 70) < 0.7
        calls = [(q, k, v, None, True), (q, k, v, mask, False), (q[:, :, :1], k, v, mask[:1], False)]
        body, wanted = ATTENTION, torch.cat([baseline(*call, 0.25).flatten() for call in calls])
        tensors.append(mask)
    got = emulate(write(candidate.sources), candidate.native_sources[0], body, architecture, tensors)
    ulps = 16 if dtype == "float32" else 1
    torch.testing.assert_close(got, wanted, rtol=0, atol=ulps * torch.finfo(tensors[0].dtype).eps * wanted.abs().max())


@pytest.mark.parametrize(("channels", "groups"), [(18, 1), (3, 1), (20, 20)], ids=["deep", "shallow", "depthwise"])
def test_convolutions_on_neon_agree_with_float64(channels, groups, workload, propose, write):
    torch.manual_seed(0)
    plain_conv = workload("conv")
    options = plain_conv.op.options | ({"out_channels": 32, "groups": 32} if groups > 1 else {})
    [candidate] = propose(dataclasses.replace(plain_conv, op=OpSpec("conv", options)))
    tensors = [torch.randn(1, channels, 9, 10), torch.randn(20, channels // groups, 3, 3), torch.randn(20)]
    strided, plain = (torch.conv2d(*(x.double() for x in tensors), stride, 1, 1, groups) for stride in (2, 1))
    body = f"const long channels = {channels}, groups = {groups};{CONV}"
    got = emulate(write(candidate.sources | {"both.cpp": BOTH}), "both.cpp", body, "armv8-a", tensors)
    torch.testing.assert_close(got, torch.cat([strided.flatten(), plain.movedim(1, -1).flatten()]), rtol=0, atol=5e-5)


@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_int8_gives_the_same_bits_on_arm_as_here(architecture, workload, propose, write, load):
    torch.manual_seed(0)
    [candidate] = propose(workload("linear_int8"))
    x, weight, smoothing = torch.randn(13, 601), torch.randn(37, 601), torch.rand(601) + 0.5
    got = emulate(write(candidate.sources), "gemm.cpp", INT8, architecture, [x, weight, smoothing])
    assert got.equal(load(candidate)(x, weight, None, smoothing).double().flatten())


def test_float32_is_rounded_for_the_bfloat16_dot_product(workload, propose, write):
    torch.manual_seed(0)
    [candidate] = propose(workload("linear_bfloat16"))
    x, weight = torch.randn(13, 601), torch.randn(37, 601).bfloat16()
    got = emulate(write(candidate.sources), "gemm.cpp", BFLOAT16, "armv8.6-a", [x, weight])
    torch.testing.assert_close(got, (x.bfloat16().double() @ weight.double().T).flatten(), rtol=0, atol=2e-4)
