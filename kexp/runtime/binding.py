"""Binds a flat forward's values to one model: its kernels, its weights or their cached copies, its attributes."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kexp.runtime import native, packed, precision, sequence
from kexp.runtime.edits import extents
from kexp.runtime.guards.paths import AttrPath, follow, path_text
from kexp.runtime.panels import layout_of, pack_filters, pack_panels

NO_KERNEL = "a kernel that cannot run here"
OUT_OF_MEMORY = "too little memory for copies of weights"
UNCOPIED = "merged or strided weights that are exempt from packing, or were made in inference mode"


class Unbindable(Exception):
    """A flat forward cannot run on this model in its current state. The message is the fallback reason."""


@dataclass
class Binder:
    """Binds one forward. `copies` must be guarded, and must live as long as their addresses are in use."""

    module: torch.nn.Module
    guarded: Set[int]  # the ids of the tensors that the region guards
    kernels: Mapping[str, Any]
    owner: packed.Owner
    generated: Callable[[str], Callable[..., Any]]  # the functions of the forward's file, by name
    copies: list[packed.Copy] = field(default_factory=list)
    function: Callable[[ctypes.CDLL, str], Callable[..., Any]] = native.function

    def bind(self, kind: str, spec: Any) -> Any:
        if kind == "constant":
            return spec
        if kind == "value":
            return follow(self.module, spec)
        if kind == "address":
            return self._address(self._weights([spec]))
        if kind == "extents":
            return extents(self._weights(spec))
        if kind == "joined":
            return self._joined(self._weights(spec["paths"]), spec["axis"])
        if kind == "class":
            if not isinstance(cls := follow(None, [("class", *spec)]), type):
                raise Unbindable(f"the class {'.'.join(spec)} is not to be found")
            return cls
        library = self.kernels.get(spec if kind == "entry" else spec["file"])
        if library is None:
            raise Unbindable(NO_KERNEL)
        if kind == "entry":
            return functools.partial(self.owner.run, library)
        if kind == "sequence":
            table = sequence.Table()
            recorder = replace(self, function=table.function)
            bound = tuple(recorder.bind(*entry) for entry in spec["bound"])
            return table.record(self.generated(spec["function"]), bound, library)
        if kind == "kernel":
            function = self.function(library, spec["function"])
            return spec["wrapper"](function) if "wrapper" in spec else function  # added by `format1.upgrade`
        return self._conv(library, spec) if kind == "conv" else self._gemm(library, spec)

    def _weights(self, attr_paths: Sequence[AttrPath]) -> list[torch.Tensor]:
        weights = [follow(self.module, attr_path) for attr_path in attr_paths]
        for attr_path, weight in zip(attr_paths, weights, strict=True):
            if id(weight) not in self.guarded:
                raise Unbindable(f"{path_text(attr_path)} was replaced during the call")
        return weights

    def _address(self, tensors: Sequence[torch.Tensor]) -> int:
        """Return a pointer to the tensors' elements, contiguous and concatenated; copy them if needed."""
        if len(tensors) == 1 and tensors[0].is_contiguous():
            return tensors[0].data_ptr()
        return self._copy("contiguous", tensors, lambda *parts: torch.cat([x.reshape(-1) for x in parts])).data_ptr()

    def _joined(self, tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        with torch.inference_mode(False):  # or it would have no version counter, and a kernel could not pack it
            return self._copy(("joined", axis), tensors, lambda *parts: torch.cat(parts, axis))

    def _gemm(self, library: ctypes.CDLL, spec: Mapping[str, Any]) -> Callable[..., None]:
        """Bind a GEMM kernel as `gemm(x, rows, threads, out, *operands)`; tensors are passed as pointers."""
        weights, biases = self._weights(spec["weights"]), self._weights(spec["biases"])
        k_axis = 0 if spec["transposed"] else 1
        n, k = sum(weight.shape[1 - k_axis] for weight in weights), weights[0].shape[k_axis]
        if not (n and k):
            raise Unbindable("an empty weight")
        weight_at, n_stride, k_stride = self._matrix(library, spec, weights)
        bias_at = self._address(biases) if biases else 0
        run, fixed = self.function(library, spec["function"]), (n, k, n_stride, k_stride, *spec["blocking"])

        def gemm(x: int, rows: int, threads: int, *rest: int) -> None:
            if rows:  # the kernel divides by the row count
                run(x, weight_at, rows, *fixed, threads, bias_at, *rest)

        return gemm

    def _conv(self, library: ctypes.CDLL, spec: Mapping[str, Any]) -> Callable[..., None]:
        """Bind a convolution's weight, which is always packed, and its bias."""
        if (sums := self.kernels.get(spec["sums"])) is None:
            raise Unbindable(NO_KERNEL)
        format = ("filters", sums._name, repr(spec["geometry"]), spec["norm_axis"])
        pack = functools.partial(_pack_filters, sums, spec)
        packed_at = self._copy(format, self._weights(spec["weights"]), pack).data_ptr()
        bias_at = self._address(self._weights([spec["bias"]])) if spec["bias"] else 0
        convolve_at = ctypes.cast(sums.convolve, ctypes.c_void_p).value
        return functools.partial(self.function(library, "run_conv"), convolve_at, packed_at, spec["filters"], bias_at)

    def _matrix(self, library: ctypes.CDLL, spec: Mapping[str, Any], weights: list[torch.Tensor]) -> tuple[int, ...]:
        """Return the weight's pointer and its strides along N and K. Zero strides mean that it is packed."""
        pack = functools.partial(_pack, library, spec["transposed"])
        format = ("panels", spec["tile"], layout_of(library), spec["transposed"])  # the stamps have the dtype
        if "precision" in spec:
            pack = functools.partial(_pack_rounded, library, spec, self.kernels[precision.FILE])
            return self._copy((*format, spec["precision"], *spec["names"]), weights, pack).data_ptr(), 0, 0
        strides = weights[0].stride()
        if len(weights) > 1 or 1 not in strides:
            return self._copy(format, weights, pack).data_ptr(), 0, 0
        if self.owner.pack:
            with contextlib.suppress(Unbindable):
                return self._copy(format, weights, pack).data_ptr(), 0, 0
        return weights[0].data_ptr(), *(strides[::-1] if spec["transposed"] else strides)

    def _copy(self, format: Hashable, sources: Sequence[torch.Tensor], pack: Callable[..., Any]) -> torch.Tensor:
        if self.owner.short_of_memory:
            raise Unbindable(OUT_OF_MEMORY)
        try:
            copy = packed.fetch(self.owner, format, sources, pack)
        except packed.ALLOCATION_ERRORS:
            self.owner.short_of_memory = True
            raise Unbindable(OUT_OF_MEMORY) from None
        if copy is None:
            raise Unbindable(UNCOPIED)
        self.copies.append(copy)
        return copy.data


def _pack(library: ctypes.CDLL, transposed: bool, *weights: torch.Tensor) -> torch.Tensor:
    return pack_panels(library, _merged(weights, transposed))


def _pack_filters(library: ctypes.CDLL, spec: Mapping[str, Any], *weights: torch.Tensor) -> torch.Tensor:
    weight = weights[0] if spec["norm_axis"] is None else torch._weight_norm(weights[0], weights[1], spec["norm_axis"])
    stride, padding, dilation, groups, is_transposed = spec["geometry"]
    return pack_filters(library, stride, padding, dilation, groups, is_transposed, weight)


def _pack_rounded(
    library: ctypes.CDLL, spec: Mapping[str, Any], judged: precision.Judged, *weights: torch.Tensor
) -> torch.Tensor:
    judged.warn_if_other(spec["names"], weights)
    smoothing = judged.smoothing(spec["names"][0])
    return pack_panels(library, _merged(weights, spec["transposed"]), spec["precision"], smoothing)


def _merged(weights: Sequence[torch.Tensor], transposed: bool) -> torch.Tensor:
    matrices = [weight.t() if transposed else weight for weight in weights]
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0]
