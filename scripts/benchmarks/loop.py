"""The default `optimize` command: its cost, and its verdict on a real model's tensors."""

import argparse
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from benchmarks.commands import Finished, run
from benchmarks.tables import heading, row

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "A kernel is promoted only when fresh, interleaved timings show that it is faster than the one in place. " * 8


def _show(name: str, finished: Finished) -> None:
    speedups = [_interval(finished.result["speedup"][baseline]) for baseline in ("eager", "compile")]
    cost = (f"{finished.elapsed_s:.0f} s", f"{finished.peak_bytes / 2**30:.2f} GiB")
    row(name, finished.result["decision"], *speedups, *cost)


def _interval(speedup: dict[str, float]) -> str:
    return "{estimate:.2f} [{low:.2f}, {high:.2f}]".format(**speedup)


def save_layernorm_inputs(path: Path) -> None:
    """What the model's last LayerNorm gets for 16 sequences of 128 tokens."""
    from transformers import AutoModel, AutoTokenizer

    def save(norm: torch.nn.LayerNorm, args: tuple[torch.Tensor]) -> None:
        tensors = {"x": args[0], "weight": norm.weight, "bias": norm.bias}
        safetensors.torch.save_file(tensors | {"eps": torch.tensor(norm.eps, dtype=torch.float64)}, path)

    model, tokenizer = AutoModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    [*_, last] = (module for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
    last.register_forward_pre_hook(save)
    with torch.no_grad():
        model(**tokenizer([TEXT[shift:] for shift in range(16)], truncation=True, max_length=128, return_tensors="pt"))


def main(folder: Path) -> None:
    print("\n## `optimize op=layernorm device=cpu`\n")
    heading("run", "decision", "over eager", "over torch.compile", "time", "memory")
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(folder))
    for name in ("cold", "warm"):
        _show(name, run(folder, "optimize", "device=cpu", **caches))
    save_layernorm_inputs(folder / "minilm.safetensors")
    _show("MiniLM's tensors and eps", run(folder, "optimize", "device=cpu", "op.inputs=minilm.safetensors", **caches))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
