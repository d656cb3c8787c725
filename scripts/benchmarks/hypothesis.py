"""The derived hypothesis against the best generated kernel's measured speedup, for each built-in op at three sizes."""

from benchmarks.searching import arguments, best_generated, open_bench, workload_of
from benchmarks.tables import heading, row

from kexp.workflows.config.defaults import options_of, read_option

# Beside each op's own shape: one token, and a short request.
SMALLER = {
    **dict.fromkeys(("linear", "linear_bfloat16", "linear_int8", "matmul", "gated_mlp"), ("1x1536x576", "16x1536x576")),
    **dict.fromkeys(("rope", "rope_interleaved"), ("1x9x1x64", "1x9x128x64")),
    **dict.fromkeys(("conv", "conv_transpose"), ("1x128x7x7", "1x128x14x14")),
    **dict.fromkeys(("pool", "group_norm", "instance_norm", "batch_norm"), ("1x64x7x7", "1x64x28x28")),
    "bmm": ("12x1x256x64", "12x64x64x64"),
    "attention": ("1x12x1x64", "1x12x64x64"),
    "cross_entropy": ("1x4096", "16x49152"),
}
OPS = [name for name in options_of("op") if name not in ("file", "fused")]

if __name__ == "__main__":
    asked = arguments(__doc__, OPS, [])
    with open_bench(f"Hypotheses, {asked.dtype}", asked.device) as bench:
        heading("op", "shape", "limit", "predicted", "measured", "inside")
        held = []
        for op in asked.ops:
            for shape in asked.shapes or [*SMALLER.get(op, ("1x768", "128x768")), read_option("op", op)["shape"]]:
                result, _ = best_generated(bench, workload_of(op, shape, asked.dtype), ["eager"], asked.budget)
                claim = result.hypothesis
                predicted = "{:.2f} to {:.2f}".format(*claim.predicted_range) if claim.predicted_range else "nothing"
                held.append(bool(claim.predicted_range and result.held))  # a disturbed case counts as a miss
                outcome = "doubtful" if result.disturbance else "yes" if held[-1] else "no"
                row(op, shape, claim.limit, predicted, result.speedup["eager"].estimate, outcome)
        print(f"\nInside the predicted range: {sum(held)} of {len(held)} ({sum(held) / len(held):.0%})")
