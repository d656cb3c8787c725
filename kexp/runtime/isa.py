"""The instruction-set levels that kernels are built for, and which of them this CPU runs."""

import functools
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Level(NamedTuple):
    name: str  # part of a bundle's file names, so it never changes or needs more features
    features: frozenset[str]  # all that the compiler may use with these flags, as /proc/cpuinfo names them
    flags: tuple[str, ...] = ()
    only_for: str = ""  # what a source must name to gain from this level


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}

BASELINE = Level("baseline", frozenset())  # the compiler's default: SSE2 on x86-64, NEON on Arm
AVX2 = Level("avx2", _AVX2, ("-march=haswell",))
AVX512 = Level("avx512", _AVX512, ("-march=skylake-avx512",))
AVX512_BF16 = Level("avx512_bf16", _AVX512 | {"avx512_bf16"}, (*AVX512.flags, "-mavx512bf16"), "bfloat16")
NEON_BF16 = Level("neon_bf16", frozenset({"asimd", "bf16"}), ("-march=armv8.2-a+bf16",), "bfloat16")
AVX512_VNNI = Level("avx512_vnni", _AVX512 | {"avx512_vnni"}, (*AVX512.flags, "-mavx512vnni"), "gemm_int8.h")
AVX_VNNI = Level("avx_vnni", _AVX2 | {"avx_vnni"}, (*AVX2.flags, "-mavxvnni"), "gemm_int8.h")
NEON_DOT = Level("neon_dot", frozenset({"asimd", "asimddp"}), ("-march=armv8.2-a+dotprod",), "gemm_int8.h")

LEVELS = (AVX512_VNNI, AVX512_BF16, AVX512, AVX_VNNI, AVX2, NEON_DOT, NEON_BF16, BASELINE)  # the best first
# In every bundle, for the sources that gain from them.
PORTABLE = (AVX512_VNNI, AVX512, AVX2) if platform.machine() == "x86_64" else (NEON_DOT, BASELINE)


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction sets that the system reports, such as `avx2`, `avx512f` or `asimd`."""
    if sys.platform == "darwin":
        listing = subprocess.run(["sysctl", "hw.optional"], capture_output=True, text=True).stdout
        return frozenset(line[:-3].rpartition(".")[2] for line in listing.splitlines() if line.endswith(": 1"))
    with Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features", "isa"))), "")
    return frozenset(listed.partition(":")[2].split())


def levels_for(source: Path, features: frozenset[str]) -> list[Level]:
    """The levels at which a CPU with these features runs the source, the best first."""
    text = source.read_bytes()
    return [level for level in LEVELS if level.features <= features and level.only_for.encode() in text]
