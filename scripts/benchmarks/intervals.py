"""How often the default command's 95% interval covers the median of all its repeats' replicates."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.tables import heading, row

from kexp.gates.statistics import log_speedup
from kexp.records import Measured
from kexp.tracking import Store
from kexp.tracking.lookup import stored_runs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--folder", type=Path, help="where to run; the repeats that are there already count too")
    parser.add_argument("keys", nargs="*", help="for optimize, such as op=softmax")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = asked.folder or Path(scratch)
        for _ in range(asked.repeats):
            command = [sys.executable, "-m", "kexp.optimize", *asked.keys]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        runs = [run for run in stored_runs(Store(folder / "mlruns"), "optimize") if (run.result or {}).get("speedup")]
        speedups = [run.result["speedup"] for run in runs]
        records = [record for run in runs for record in run.records() if isinstance(record, Measured)]

    print(f"\n## Intervals of {len(runs)} repeats of `{' '.join(['optimize', *asked.keys])}`\n")
    heading("over", "pooled median", "intervals that cover it", "median of high / low")
    for baseline in speedups[0]:
        replicates = [each.replicate for each in records if each.stage == "report" and baseline in each.arms]
        pooled = math.exp(median(log_speedup(replicate, baseline) for replicate in replicates))
        ends = [(each[baseline]["low"], each[baseline]["high"]) for each in speedups if baseline in each]
        covering = sum(low <= pooled <= high for low, high in ends)
        row(baseline, pooled, f"{covering} of {len(ends)}", median(high / low for low, high in ends))
