"""Converts models for the peers, with each peer's own tools and default settings."""

import ctypes
import os
from pathlib import Path

import numpy as np
from benchmarks.engines import MOST_TOKENS, encoder_inputs

os.environ.update(CI="true", NNCF_CI="1")  # these turn off the telemetry of OpenVINO and NNCF


def for_onnx(path: Path, loader: str, model_id: str, example: np.ndarray) -> Path:
    """A model of one input, `x`, whose batch may vary, as may the length of a sound."""
    import torch
    import transformers

    if not path.exists():
        model = getattr(transformers, loader).from_pretrained(model_id, dtype=torch.float32).eval()
        axes = {"x": {0: "batch"} | ({1: "samples"} if example.ndim == 2 else {})}
        torch.onnx.export(model, (torch.from_numpy(example),), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return path


def for_openvino(folder: Path, calibration: list[np.ndarray]) -> dict[str, Path]:
    """MiniLM's usual ONNX export, and that in int8 by NNCF."""
    import nncf
    import openvino
    from huggingface_hub import hf_hub_download

    paths = {name: folder / f"minilm-{name}.xml" for name in ("float32", "int8")}
    if not paths["int8"].exists():
        model = openvino.Core().read_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        openvino.save_model(model, paths["float32"], compress_to_fp16=False)
        samples = nncf.Dataset([encoder_inputs(tokens[None]) for tokens in calibration])
        quantised = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))
        openvino.save_model(quantised, paths["int8"], compress_to_fp16=False)
    return paths


def for_llama_cpp(folder: Path, model_id: str) -> dict[str, Path]:
    import llama_cpp

    paths, whole = {name: folder / f"{name}.gguf" for name in ("BF16", "Q8_0")}, folder / "F32.gguf"
    if not all(map(Path.exists, paths.values())):
        _write_gguf(whole, model_id)
        for name, path in paths.items():
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not write {path}")
        whole.unlink()
    return paths


def _write_gguf(path: Path, model_id: str) -> None:
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    settings = {
        "context_length": MOST_TOKENS,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "no_vocab",
    }
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbours, and not a head's two halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
