"""Lower precision beside OpenVINO and llama.cpp, with each engine's loss on the same text: Python's own manual.

A peer that is not installed is left out: `pip install openvino nncf gguf`, and for a native llama.cpp,
`CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python`.
"""

import argparse
import json
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean
from typing import Any

import numpy as np
from benchmarks import conversions
from benchmarks.commands import run
from benchmarks.engines import LlamaCppDecoder, OpenVinoEncoder, TorchDecoder, TorchEncoder, in_turns, started
from benchmarks.models import MODELS
from benchmarks.tables import heading, row
from scipy.special import log_softmax
from transformers import AutoTokenizer

from kexp.devices import host
from kexp.runtime import isa

PARTS = ("minilm", "smollm2", "auto")
SHAPES = ((1, 16), (1, 128), (8, 128))
AUTO = ("distilbert/distilgpt2", "google-bert/bert-base-uncased", "google/flan-t5-small")
GIVEN = 200  # sentences that kexp and NNCF get. Losses are measured on others.
PROMPT, LONG_PROMPT, STEPS = 128, 2048, 32


def sentences() -> list[str]:
    text = " ".join(word for name in sorted(topics) for word in topics[name].split())
    prose = [one for one in dict.fromkeys(text.split(". ")) if sum(map(str.isalpha, one)) > 0.75 * len(one)]
    usual = [one for one in prose if 60 < len(one) < 240]
    return random.Random(0).sample(usual, len(usual))


class Benchmark:
    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self.threads, text = folder, threads, sentences()
        self.given, self.unseen = text[:GIVEN], text[GIVEN:]
        (folder / "given.txt").write_text("\n".join(self.given), encoding="utf-8")

    def result(self, model_id: str, precision: str, *keys: str) -> dict[str, Any]:
        """Of `reintegrate`, so with default kernels. A folder that was kept has it already."""
        stored = self.folder / f"{Path(model_id).name}-{precision}.json"
        if not stored.exists():
            keys += ("model=hf", f"model.id={model_id}", "device=cpu", f"threads={self.threads}", "baselines=[eager]")
            keys += () if precision == "exact" else (f"precision={precision}", "accuracy.inputs=given.txt")
            stored.write_text(json.dumps(run(self.folder, "reintegrate", *keys).result))
        return json.loads(stored.read_text())

    def in_torch(self, make: type, model_id: str, precisions: tuple[str, ...], *keys: str) -> dict[str, Any]:
        recipes = {"eager": (make, model_id, None, self.threads)}
        for precision in precisions:
            result = self.result(model_id, precision, *keys)
            print(f"- kexp {precision}: {result['summary']}")
            if result["bundle"]:
                recipes[f"kexp {precision}"] = (make, model_id, result["bundle"], self.threads)
        print()
        return recipes

    def minilm(self) -> None:
        print("\n## MiniLM-L6\n")
        has_bfloat16 = bool({"avx512_bf16", "bf16"} & isa.cpu_features())  # or both engines would emulate it
        precisions = ("int8", "bfloat16") if has_bfloat16 else ("int8",)
        tokenizer = AutoTokenizer.from_pretrained(MODELS["minilm"])
        given, unseen = ([np.array(ids) for ids in tokenizer(x).input_ids] for x in (self.given, self.unseen[:128]))
        recipes = self.in_torch(TorchEncoder, MODELS["minilm"], precisions, "shape=1x128")
        if find_spec("openvino") and find_spec("nncf"):
            paths = conversions.for_openvino(self.folder, given)
            name, floats = ("bfloat16", "bf16") if has_bfloat16 else ("float32", "f32")
            recipes["OpenVINO int8"] = (OpenVinoEncoder, paths["int8"], "f32", self.threads)
            recipes[f"OpenVINO {name}"] = (OpenVinoEncoder, paths["float32"], floats, self.threads)
        with started(recipes) as engines:
            batches = [np.resize(np.concatenate(unseen), shape) for shape in SHAPES]
            times_s = [in_turns(engines, 11, "time_s", tokens) for tokens in batches]
            embeddings = {name: engine("embed", unseen) for name, engine in engines.items()}
            units = {name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in embeddings.items()}
            heading("engine", *(f"{b}x{s}, ms" for b, s in SHAPES), "1 - cosine", "peak MiB", "MiB at the end")
            for name, engine in engines.items():
                loss = np.square(units[name] - units["eager"]).sum(1).mean() / 2
                row(name, *(float(each[name] * 1e3) for each in times_s), f"{loss:.1e}", *engine.memory_mib())
        for precision in (each for each in precisions if {f"kexp {each}", f"OpenVINO {each}"} <= set(recipes)):
            ratios = [each[f"OpenVINO {precision}"] / each[f"kexp {precision}"] for each in times_s]
            print(f"\nIn {precision}, kexp over OpenVINO: {geometric_mean(ratios):.2f}x as a geometric mean.")

    def smollm2(self) -> None:
        print("\n## SmolLM2-135M\n")
        tokens = AutoTokenizer.from_pretrained(MODELS["smollm2"])(". ".join(self.unseen[:200])).input_ids
        keys = ("workload=generate", "seq=32", "new_tokens=8")
        recipes = self.in_torch(TorchDecoder, MODELS["smollm2"], ("exact", "int8"), *keys)
        if find_spec("llama_cpp") and find_spec("gguf"):
            paths = conversions.for_llama_cpp(self.folder, MODELS["smollm2"])
            recipes |= {f"llama.cpp {name}": (LlamaCppDecoder, path, self.threads) for name, path in paths.items()}
        with started(recipes) as engines:
            short = in_turns(engines, 21, "rates", tokens[:PROMPT], STEPS)
            memory = {name: engine.memory_mib() for name, engine in engines.items()}
            long = in_turns(engines, 3, "rates", tokens[:LONG_PROMPT], STEPS // 2)
            wanted = log_softmax(engines["eager"]("logits", tokens[:512], 0, True).astype(np.float64), -1)
            rates = "prefill, tokens/s", "decode", f"decode at {LONG_PROMPT:,}"
            heading("engine", *rates, "KL", "same top token", "peak MiB", "MiB at the end")
            for name, engine in engines.items():
                got = log_softmax(engine("logits", tokens[:512], 0, True).astype(np.float64), -1)
                divergence, same = (np.exp(wanted) * (wanted - got)).sum(-1), got.argmax(-1) == wanted.argmax(-1)
                speeds = (f"{rate:,.1f}" for rate in (*short[name], long[name][1]))
                row(name, *speeds, f"{divergence.mean():.1e}", f"{same.mean():.1%}", *memory[name])

    def auto(self) -> None:
        print("\n## precision=auto at 1x128\n")
        heading("model", "decision", "layers", "over eager", "over exact", "loss", "95% bound", "same top token")
        for model_id in AUTO:
            result = self.result(model_id, "auto", "shape=1x128")
            if not ((mix := result["accuracy"]["judged"]) and mix["passed"] and result["speedup"]):
                row(model_id, result["summary"])
                continue
            speeds = result["speedup"]["eager"]["estimate"], mix["speedup_over_exact"]
            same = "" if mix["same_top_token"] is None else f"{mix['same_top_token']:.1%}"
            loss = f"{result['accuracy']['kind']} {mix['loss']:.1e}"
            row(model_id, result["decision"], mix["name"], *speeds, loss, f"{mix['bound']:.1e}", same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there, and use those that it has")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(folder, arguments.threads)
        for part in (part for part in PARTS if part in (arguments.parts or PARTS)):
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
