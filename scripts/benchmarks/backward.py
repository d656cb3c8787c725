"""Generated row kernels, forward and backward together, against the faster of eager and torch.compile."""

import dataclasses
from statistics import geometric_mean

from benchmarks.searching import arguments, best_generated, open_bench, over_the_fastest, workload_of
from benchmarks.tables import heading, row

from kexp.notation import duration
from kexp.workflows.config.defaults import read_option

OPS = ("layernorm", "rmsnorm", "softmax", "swiglu", "cross_entropy")
ARMS = ("candidate", "eager", "compile")

if __name__ == "__main__":
    asked = arguments(f"{__doc__} Each op has its own default shape.", OPS, ())
    with open_bench(f"Row ops, {asked.dtype}, forward and backward", asked.device) as bench:
        heading("op", "shape", "kexp", "eager", "`torch.compile`", "speedup", "MiB saved for backward, in that order")
        speedups = []
        for op in asked.ops:
            for shape in asked.shapes or [read_option("op", op)["shape"]]:
                workload = dataclasses.replace(workload_of(op, shape, asked.dtype), backward=True)
                result, _ = best_generated(bench, workload, ARMS[1:], asked.budget)
                speedups.append(over_the_fastest(result))
                saved = ", ".join(f"{result.saved_bytes[arm] / 2**20:.1f}" for arm in ARMS)
                row(op, shape, *(duration(result.time_ns[arm]) for arm in ARMS), speedups[-1], saved)
        print(f"\nGeometric mean: {geometric_mean(speedups):.2f}x")
