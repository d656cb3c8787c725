"""Convolutional models in float32 beside ONNX Runtime and OpenVINO, and ResNet-50's layers against the FMA peak.

OpenVINO is left out unless it is installed: `pip install openvino`.
"""

import argparse
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
import transformers
from benchmarks import conversions, jobs
from benchmarks.commands import run
from benchmarks.engines import OnnxRuntimeNetwork, OpenVinoNetwork, TorchNetwork, in_turns, started
from benchmarks.searching import open_bench, store
from benchmarks.tables import heading, row

from kexp.devices import host
from kexp.kernels import cpp
from kexp.kernels.conv_spec import Conv
from kexp.ops.geometry import Geometry
from kexp.records import Workload, shape_text

IMAGES = ((1, 3, 224, 224), (4, 3, 224, 224))
# The class of transformers, the model, the name of its input, and that input's shapes.
MODELS = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "pixel_values", IMAGES),
    "mobilenet": ("AutoModelForImageClassification", None, "pixel_values", IMAGES),
    "wav2vec2": ("AutoModelForCTC", "facebook/wav2vec2-base-960h", "input_values", ((1, 16000), (1, 64000))),
}
PARTS = (*MODELS, "layers")


def random_mobilenet(folder: Path) -> str:
    """MobileNetV2 with random weights. Its batch norms get real statistics, or its activations would vanish."""
    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(IMAGES[1]))
    model.save_pretrained(folder)
    return str(folder)


def compare(name: str, folder: Path, threads: int) -> None:
    """kexp's bundle is that of `reintegrate`, so it has default kernels."""
    loader, model_id, given, shapes = MODELS[name]
    model_id = model_id or random_mobilenet(folder / name)
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    if not (stored := folder / f"{name}.json").exists():
        np.savez(folder / f"{name}.npz", **{given: inputs[0]})
        keys = ("model=hf", f"model.id={model_id}", f"inputs={name}.npz", "device=cpu", f"threads={threads}")
        stored.write_text(json.dumps(run(folder, "reintegrate", *keys, "baselines=[eager]").result))
    result = json.loads(stored.read_text())
    print(f"\n## {name}\n\n{result['summary']}\n")
    exported = conversions.for_onnx(folder / f"{name}.onnx", loader, model_id, inputs[0])
    recipes = {"eager": (TorchNetwork, loader, model_id, None, threads)}
    recipes |= {"kexp": (TorchNetwork, loader, model_id, result["bundle"], threads)} if result["bundle"] else {}
    peers = {"ONNX Runtime": OnnxRuntimeNetwork} | ({"OpenVINO": OpenVinoNetwork} if find_spec("openvino") else {})
    with started(recipes | {peer: (make, exported, threads) for peer, make in peers.items()}) as engines:
        heading("input", *(f"{each}, ms" for each in engines), "kexp over eager", "over the faster peer", "error")
        for x in inputs:
            times_s, wanted = in_turns(engines, 11, "time_s", x), engines["eager"]("logits", x)
            figures: list[object] = [float(time_s * 1e3) for time_s in times_s.values()]
            if "kexp" in engines:
                figures += [float(min(map(times_s.get, others)) / times_s["kexp"]) for others in (["eager"], peers)]
                figures.append(f"{np.linalg.norm(engines['kexp']('logits', x) - wanted) / np.linalg.norm(wanted):.1e}")
            row(shape_text(x.shape), *figures)


def resnet_layers() -> list[Workload]:
    """Each distinct convolution at batch 1, channels-last and with no epilogue."""
    model, found = transformers.ResNetModel(transformers.ResNetConfig()).eval(), {}

    def note(layer: torch.nn.Conv2d, args: tuple[torch.Tensor]) -> None:
        placement = layer.kernel_size, layer.stride, layer.padding, layer.padding, layer.dilation
        spec = Conv("float32", Geometry(layer.in_channels, layer.out_channels, 1, *placement), has_bias=True)
        found[spec, args[0].shape] = Workload(spec.workload(1).op, tuple(args[0].shape))

    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Conv2d)):
        layer.register_forward_pre_hook(note)
    with torch.no_grad():
        model(torch.zeros(IMAGES[0]))
    return list(found.values())


def layers() -> None:
    """The operations counted are a direct convolution's, so Winograd can pass 100%. The last column is without it."""
    with open_bench("ResNet-50's layers, with default kernels", "cpu", cache="hot") as bench:
        heading("layer", "input", "GFLOP", "share of the FMA peak", "direct")
        shares = []
        for workload in resnet_layers():
            default = cpp.default_kernel(spec := Conv.of(workload))
            direct = cpp.conv.build(spec, cpp.conv.Config(**default.params | {"method": "direct"}))
            measured, flops = {}, spec.geometry.flops(workload.shape)
            for kernel in {each.sha256: each for each in (default, direct)}.values():
                store(bench, kernel)
                measured[kernel.sha256] = bench.run(jobs.share_of_peak, workload, kernel, flops)
            shares.append([measured[kernel.sha256] for kernel in (default, direct)])
            row(
                spec.label,
                shape_text(workload.shape),
                flops / 1e9,
                *(f"{x:.0%}" for x in shares[-1]),
            )
        row("geometric mean", "", "", *(f"{geometric_mean(column):.0%}" for column in zip(*shares, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--threads", type=int, default=host.default_threads(), help="for the models")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there, and use those that it has")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        for part in (part for part in PARTS if part in (arguments.parts or PARTS)):
            compare(part, folder, arguments.threads) if part in MODELS else layers()


if __name__ == "__main__":
    main()
