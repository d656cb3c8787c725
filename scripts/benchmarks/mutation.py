"""The share of automatic mutants of correct kernels that the validator kills, and the survivors."""

import argparse

from benchmarks.tables import heading, row

from kexp import ops
from tests.mutation.campaign import killed_share, verdicts
from tests.mutation.subjects import SUBJECTS

OUTCOMES = ("quick", "full", "survived", "equivalent")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=list(ops.DTYPES), choices=list(ops.DTYPES))
    parser.add_argument("--ops", nargs="+", default=[subject.__name__ for subject in SUBJECTS])
    parser.add_argument("--seed", type=int, default=0, help="of the branches")
    asked = parser.parse_args()
    chosen = [subject for subject in SUBJECTS if subject.__name__ in asked.ops]
    found = [each for subject in chosen for dtype in asked.dtypes for each in verdicts(subject, dtype, asked.seed)]

    print("\n## Mutants of correct kernels\n")
    heading(
        "change", "killed by `quick`", "only by `full`", "survived", "change no result", "`quick` kills", "`full` kills"
    )
    for kind in (*sorted({verdict.mutant.kind for verdict in found}), "all"):
        some = [verdict for verdict in found if kind in (verdict.mutant.kind, "all")]
        shares = (f"{killed_share(some, OUTCOMES[:levels]):.1%}" for levels in (1, 2))
        row(kind, *(sum(each.outcome == name for each in some) for name in OUTCOMES), *shares)
    print()
    for verdict in (verdict for verdict in found if verdict.outcome == "survived"):
        print(f"- {verdict.op}, {verdict.dtype}, {verdict.mutant.change}")
