"""Pooling, norms over channels, reductions, running sums and batched matmul against eager, at their own shapes."""

from benchmarks.searching import arguments, best_generated, open_bench, over_the_fastest, workload_of
from benchmarks.tables import heading, row

from kexp.workflows.config.defaults import read_option

OPS = ("pool", "group_norm", "instance_norm", "batch_norm", "reduce", "argmax", "logsumexp", "cumsum", "bmm")

if __name__ == "__main__":
    asked = arguments(__doc__, OPS, ())
    with open_bench(f"Layers, {asked.dtype}: speedup over eager", asked.device) as bench:
        heading("op", "shape", "contiguous", "channels last")
        for op in asked.ops:
            defaults = read_option("op", op)
            layouts = [{}, {"channels_last": True}] if "channels_last" in defaults else [{}]
            for shape in asked.shapes or [defaults["shape"]]:
                workloads = (workload_of(op, shape, asked.dtype, **layout) for layout in layouts)
                figures = [over_the_fastest(best_generated(bench, x, ["eager"], asked.budget)[0]) for x in workloads]
                row(op, shape, *figures, *[""] * (2 - len(figures)))
