"""Whole models in float32. The arms of each row are measured side by side, in one run of `tune` or `reintegrate`."""

import argparse
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.commands import run
from benchmarks.tables import heading, row

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
DECODERS = ("distilgpt2", "smollm2")
SHARED_SHAPES = ("1x128", "8x128")
BASELINES = {"eager": "eager", "compile": "torch.compile with freezing", "onnxruntime": "ONNX Runtime"}
REQUESTS = Path(__file__).with_name("requests.txt")
OTHERS = ("facebook/dinov2-small", "google-t5/t5-small")
SEARCHES = "mlruns/runs/*-optimize-*/result.json"
PARTS = (*MODELS, "padded", "decoding", "others")


@dataclass
class Benchmark:
    folder: Path
    tiny: bool
    overrides: list[str]
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)  # the result of `tune`, by model

    def model(self, name: str) -> list[str]:
        chosen = ["model=tiny"] if self.tiny else ["model=hf", f"model.id={MODELS.get(name, name)}"]
        return [*chosen, "device=cpu", *self.overrides]

    def tune(self, name: str) -> None:
        shapes = ("1x16", *SHARED_SHAPES) if name == "minilm" else SHARED_SHAPES
        baselines = list(BASELINES) if name == "minilm" else ["eager", "compile"]
        sizes, arms = f"shape=[{','.join(shapes)}]", f"baselines=[{','.join(baselines)}]"
        earlier = set(self.folder.glob(SEARCHES))
        finished = run(self.folder, "tune", *self.model(name), sizes, arms)
        self.tuned[name] = finished.result
        print(f"\n## {'The tiny model' if self.tiny else MODELS[name]}\n")
        _show(finished.result, baselines)
        _show_searches([json.loads(path.read_text()) for path in sorted(set(self.folder.glob(SEARCHES)) - earlier)])
        tuned = [kernel["label"] for kernel in finished.result["kernels"] if kernel["tuned"]]
        print(f"Tuned kernels in the bundle: {'; '.join(tuned) or 'none'}.")
        print(f"`tune` took {finished.elapsed_s:.0f} s, its baselines included.", flush=True)

    def padded(self) -> None:
        """With the kernels that were tuned on unpadded batches, if that part ran."""
        earlier = [f"run={self.tuned['minilm']['run_id']}"] if "minilm" in self.tuned else []
        requests = (f"inputs='{REQUESTS}'", "batch=16", "seq=128")
        result = run(self.folder, "reintegrate", *self.model("minilm"), *earlier, *requests).result
        print("\n## MiniLM on a padded batch of 16 sentences of mixed lengths\n")
        _show(result, ["eager", "compile"])
        for check in result["checks"][:1]:
            print(f"The batch made {sum(check['kernel_calls'].values())} kernel calls", end=" ")
            print(f"and {sum(check['fallbacks'].values())} fallbacks.", flush=True)

    def decoding(self) -> None:
        print("\n## Greedy decoding of 16 tokens by `generate`, after a prompt of 32, with default kernels\n")
        heading("model", "decision", "tokens/s", "eager", "over eager", "of the memory ceiling", "tokens", "error")
        for name in DECODERS:
            work = (*self.model(name), "workload=generate", "seq=32", "new_tokens=16")
            result = run(self.folder, "reintegrate", *work, "baselines=[eager]").result
            decode = result["shapes"][-1]
            if not decode["speedup"]:
                row(name, result["summary"])
                continue
            rates = (f"{1e9 / decode['time_ns'][arm]:.1f}" for arm in ("candidate", "eager"))
            reached = f"{self.memory_floor_ns(work) / decode['time_ns']['candidate']:.0%}"
            tokens = "; ".join(sorted({check["tokens"] for check in result["checks"] if check["tokens"]}))
            row(name, decode["decision"], *rates, _ratio(decode, "eager"), reached, tokens, f"{result['error']:.1e}")

    def others(self) -> None:
        print("\n## Other families of model, at their default size, with default kernels\n")
        heading("model", "input", "decision", "over eager", "error")
        for name in OTHERS:
            result = run(self.folder, "reintegrate", *self.model(name), "baselines=[eager]").result
            error = "" if result["error"] is None else f"{result['error']:.1e}"
            row(name, result["shapes"][0]["shape"], result["decision"], _ratio(result["shapes"][0], "eager"), error)

    def memory_floor_ns(self, work: tuple[str, ...]) -> float:
        """The time that one step's weights and cache take to be read, at a bandwidth that is measured now."""
        run(self.folder, "roofline", "device=cpu", "refresh=true", *self.overrides)
        targets = run(self.folder, "profile", *work).result["shapes"][-1]["targets"]
        return sum(each["time_ns"] * each["ceiling_fraction"] for each in targets if each["limit"] == "memory")

    def summary(self) -> None:
        """A mean is given only over all of its cells."""
        shapes = {name: result["shapes"] for name, result in self.tuned.items()}
        shared = [shape for name in shapes for shape in shapes[name] if shape["shape"] in SHARED_SHAPES]
        means = [("MiniLM at 1x16, 1x128 and 8x128", "onnxruntime", shapes["minilm"])] if "minilm" in shapes else []
        if len(shapes) == len(MODELS):
            means += [("three models at 1x128 and 8x128", baseline, shared) for baseline in ("eager", "compile")]
        if means:
            print("\n## Geometric means\n")
            heading("work", "over", "mean", "lowest")
        for work, baseline, cells in means:
            ratios = [(shape["speedup"] or {}).get(baseline, {}).get("estimate") for shape in cells]
            row(work, BASELINES[baseline], *((geometric_mean(ratios), min(ratios)) if all(ratios) else ("missing", "")))


def _ratio(shape: dict[str, Any], baseline: str) -> str:
    interval = (shape["speedup"] or {}).get(baseline)
    return "{estimate:.2f} [{low:.2f}, {high:.2f}]".format(**interval) if interval else "did not run"


def _show(result: dict[str, Any], baselines: list[str]) -> None:
    heading("batch x tokens", "decision", "p50 ms", *(f"over {BASELINES[name]}" for name in baselines))
    for shape in result["shapes"]:
        time_ms = shape["time_ns"]["candidate"] / 1e6 if shape["time_ns"] else ""
        row(shape["shape"], shape["decision"], time_ms, *(_ratio(shape, name) for name in baselines))
    print(f"\n{result['summary']}", *(f"- {note}" for note in result["notes"]), "", sep="\n")
    if result["checks"]:
        print(f"The largest relative error over {len(result['checks'])} unseen inputs is {result['error']:.1e}.")


def _show_searches(results: list[dict[str, Any]]) -> None:
    heading("searched shape", "decision", "over the default kernel")
    for shape in (result["shapes"][0] for result in results):
        row(shape["shape"], shape["decision"], _ratio(shape, "default") if shape["speedup"] else shape["reason"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="try the script on the built-in model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(folder, arguments.tiny, [f"threads={arguments.threads}"] if arguments.threads else [])
        for part in (part for part in PARTS if part in (arguments.parts or PARTS)):
            benchmark.tune(part) if part in MODELS else getattr(benchmark, part)()
        benchmark.summary()


if __name__ == "__main__":
    main()
