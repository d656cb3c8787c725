"""Plays many random models against their eager twins, and reports the failures in groups."""

import argparse
import contextlib
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.differential.case import Case
from tests.differential.comparing import Difference
from tests.differential.histories import random_case
from tests.differential.shrinking import culprits, shrink
from tests.differential.worker import Worker


@dataclass(frozen=True)
class Failure:
    seed: int
    case: Case
    difference: Difference


class Campaign:
    """The first `max_shrunk` failures are shrunk, which takes some seconds each."""

    def __init__(self, lean, max_shrunk, log=lambda line: None):
        self.counts = Counter()
        self.groups = defaultdict(list)  # failures, by their aspect and what is left of their cases
        self._lean, self._max_shrunk, self._log, self._lock = lean, max_shrunk, log, threading.Lock()

    def run(self, seeds, jobs=1):
        self._seeds = iter(seeds)
        with ThreadPoolExecutor(jobs) as pool:
            try:
                for job in [pool.submit(self._work) for _ in range(jobs)]:
                    job.result()
            finally:
                self._seeds = iter(())
        return self

    def share(self, part, whole="modules"):
        return self.counts[part] / max(self.counts[whole], 1)

    def report(self):
        lines = []
        for title, failures in sorted(self.groups.items()):
            shortest = min(failures, key=lambda failure: len(failure.case.script()))
            seeds = " ".join(map(str, sorted(failure.seed for failure in failures)[:10]))
            lines += [f"# ==== {title}: {len(failures)} failed, seeds {seeds}"]
            lines += [f"# seed {shortest.seed}: {shortest.difference}", shortest.case.script()]
        return "\n".join(
            [
                *lines,
                f"{self.counts['modules']} modules and {self.counts['calls']} calls; "
                f"{self.counts['failures']} modules failed, in {len(self.groups)} groups",
                f"modules served at least once: {self.share('root modules'):.1%} at the root, "
                f"{self.share('region modules'):.1%} in any region",
                f"calls served: {self.share('root', 'calls'):.1%} at the root, "
                f"{self.share('region', 'calls'):.1%} in any region",
            ]
        )

    def _work(self):
        with contextlib.closing(Worker()) as worker:
            while (seed := next(self._seeds, None)) is not None:
                self._try(seed, worker)

    def _try(self, seed, worker):
        case = random_case(seed, self._lean)
        verdict = worker.check(case)
        tally, difference = verdict.tally, verdict.difference
        with self._lock:
            self.counts.update(tally, modules=1, failures=difference is not None)
            self.counts.update({"root modules": tally["root"] > 0, "region modules": tally["region"] > 0})
            modules, shrinks = self.counts["modules"], self.counts["failures"] <= self._max_shrunk
        if modules % 250 == 0:
            self._log(f"{modules} modules, {self.counts['failures']} failed")
        if difference is None:
            return
        if shrinks:
            case, difference = shrink(case, difference, worker.check)
        title = f"{difference.aspect} ({'; '.join(culprits(case)) if shrinks else 'not shrunk'})"
        self._log(f"seed {seed}: {title}: {difference.detail.strip().splitlines()[-1]}")
        with self._lock:
            self.groups[title].append(Failure(seed, case, difference))


def seed_range(text):
    start, stop = text.split(":")
    return range(int(start), int(stop))


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:5000", metavar="A:B", help="from A to before B")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--shrink", type=int, default=50, metavar="N", help="shrink the first N failures")
    parser.add_argument("--lean", action="store_true", help="programs that share a few kernels, as in the quick test")
    parser.add_argument("--show", action="store_true", help="print each case as a script, and run none")
    arguments = parser.parse_args()
    if arguments.show:
        print(*(random_case(seed, arguments.lean).script() for seed in arguments.seeds), sep="\n")
        return 0
    campaign = Campaign(arguments.lean, arguments.shrink, lambda line: print(line, file=sys.stderr, flush=True))
    with contextlib.suppress(KeyboardInterrupt):  # what was found so far is still reported
        campaign.run(arguments.seeds, arguments.jobs)
    print(campaign.report())
    return 1 if campaign.groups or campaign.counts["modules"] < len(arguments.seeds) else 0


if __name__ == "__main__":
    sys.exit(main())
