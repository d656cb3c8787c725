"""kexp's own suite of problems: on how many generated kernels are promoted over eager, and how long each takes."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean, median

from benchmarks import commands
from benchmarks.tables import heading, row

from kexp.devices import host
from kexp.workflows.config.overrides import quoted

PROBLEMS = Path(__file__).with_name("problems")
KEYS = ("op=file", "device=cpu", "family=cpp", "baselines=[eager]")
LIMIT_S = 30


def summarise(label: str, problems: list[dict]) -> None:
    won = sum(each["status"] == "promoted" and each["best"].startswith("cpp/") for each in problems)
    speedups = [each["speedup"]["eager"]["estimate"] for each in problems if each["speedup"]]
    times_s = [each["elapsed_s"] for each in problems]
    row(
        *(label, f"{won} of {len(problems)} ({won / len(problems):.0%})", geometric_mean(speedups) if speedups else ""),
        *(f"{figure(times_s):.0f}" for figure in (fmean, median, max)),
        sum(time_s >= LIMIT_S for time_s in times_s),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=PROBLEMS, help="another suite, or one level of this one")
    parser.add_argument("--workdir", type=Path, help="keeps the runs and the built kernels; a killed suite resumes")
    parser.add_argument("keys", nargs="*", help="of `optimize`, such as 'baselines=[eager,compile]'")
    asked = parser.parse_args()
    keys = {key.partition("=")[0]: key for key in (*KEYS, quoted("op.path", str(asked.folder.resolve())), *asked.keys)}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (asked.workdir or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        caches = {"XDG_CACHE_HOME": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        result = commands.run(folder, "optimize", *keys.values(), **caches).result

    print(f"\n## The suite\n\n{host.cpu_model()}, {' '.join(key for name, key in keys.items() if name != 'op.path')}\n")
    heading("problem", "status", "best", "eager, ms", *(f"over {name}" for name in result["fast_p"]), "s", "why not")
    levels: dict[str, list[dict]] = {}
    for each in result["problems"]:
        levels.setdefault(each["name"].rpartition("/")[0], []).append(each)
        eager_ms = each["time_ns"]["eager"] / 1e6 if each["time_ns"] else ""
        speedups = (each["speedup"].get(name, {}).get("estimate", "") for name in result["fast_p"])
        why = "" if each["status"] == "promoted" else each["reason"][:160].replace("|", "/")
        row(each["name"], each["status"], each["best"] or "", eager_ms, *speedups, round(each["elapsed_s"]), why)
    print()
    heading(
        *("problems", "generated kernels promoted", "geometric mean over eager, where timed"),
        *("mean s", "median s", "longest s", f"at {LIMIT_S} s or more"),
    )
    for label, problems in {**(levels if len(levels) > 1 else {}), "all": result["problems"]}.items():
        summarise(label, problems)
    print()
    heading("against", *(f"fast_{p}" for p in result["fast_p"]["eager"]))
    for name, shares in result["fast_p"].items():
        row(name, *(f"{share:.0%}" for share in shares.values()))
