"""Jobs that watch the original model's linear layers on real inputs: their smoothing, and what rounding each costs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kexp.bench.jobs import WorkerContext
from kexp.compiler.passes.precision import Mix
from kexp.models.precision.losses import reads_all
from kexp.models.precision.measuring import loss_of
from kexp.models.precision.real_inputs import Accuracy, mask_of, splits
from kexp.models.scenario import copied
from kexp.models.sources.loading import load
from kexp.ops.linear_bfloat16 import linear_bfloat16
from kexp.ops.linear_int8 import MAX_DEPTH, linear_int8
from kexp.runtime.precision import MIDDLE, STEPS, checksum, smoothing_factors

Layer = tuple[str, ...]  # the names of the weights that one GEMM merges
Listener = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor | None]

FAINTEST = 1e-3  # of a layer's median peak. A channel that calibration found silent may speak later
RANKING_INPUTS = 4  # for each layer; they only order the layers


def calibrate(context: WorkerContext, accuracy: Accuracy, layers: Sequence[Layer]) -> Mix:
    """A mix with no layer lowered yet. Only layers that real inputs reach and the loss sees have smoothing."""
    device = context.device.torch_device
    eager, real = load(accuracy.scenario.model, device).module, splits(accuracy, device)
    weights = dict(eager.named_parameters(remove_duplicate=False))
    x_peaks: dict[int, torch.Tensor] = {}
    matrices: dict[int, torch.Tensor] = {}
    both_ways: set[int] = set()

    def listen(address: int, x: torch.Tensor, matrix: torch.Tensor) -> None:
        if matrices.setdefault(address, matrix).stride() != matrix.stride():  # it is also used transposed
            both_ways.add(address)
            return
        peaks = x.abs().nan_to_num(0, 0).reshape(-1, x.shape[-1]).amax(0).float()
        x_peaks[address] = torch.maximum(x_peaks.get(address, peaks), peaks)

    with _listening([weights[name] for layer in layers for name in layer if name in weights], listen):
        for number, call in enumerate(real.calibrate, 1):
            context.mark(f"calibration input {number}")
            real.scenario.play(eager, copied(call))
    usable = {address for address in x_peaks.keys() - both_ways if len(x_peaks[address]) <= MAX_DEPTH}
    smoothing, is_judged = dict[str, str](), _judged_by_loss(accuracy, device)
    for layer in layers:
        context.mark(f"calibrating {layer[0]}")
        addresses = [weights[name].data_ptr() if name in weights else 0 for name in layer]
        if usable.issuperset(addresses) and all(is_judged(weights[name]) for name in layer):
            x_peak = torch.stack([x_peaks[address] for address in addresses]).amax(0)
            weight_peak = torch.stack([matrices[address].abs().amax(0).float() for address in addresses]).amax(0)
            smoothing |= dict.fromkeys(layer, _smoothing(x_peak, weight_peak))
    return Mix({}, smoothing, {name: checksum(weight) for name, weight in weights.items()})


def _judged_by_loss(accuracy: Accuracy, device: torch.device) -> Callable[[torch.Tensor], bool]:
    """Tells whether spoiling a weight's products changes the loss. A head whose output it ignores must stay exact."""
    eager, real = load(accuracy.scenario.model, device).module, splits(accuracy, device)
    loss, call = loss_of(accuracy, device), real.calibrate[0]
    with _listening([], lambda *_: None):
        wanted = real.scenario.play(eager, copied(call))
    unspoilt = loss.measure(wanted, wanted, mask_of(call))[0]

    def is_judged(weight: torch.Tensor) -> bool:
        with _listening([weight], lambda _, x, matrix: -x @ matrix.t()):
            got = real.scenario.play(eager, copied(call))
        return loss.measure(got, wanted, mask_of(call))[0] != unspoilt

    return (lambda _: True) if reads_all(loss, wanted) else is_judged


def _smoothing(x_peak: torch.Tensor, weight_peak: torch.Tensor) -> str:
    """The square root of their ratio gives x and the weight the same peak in each channel."""
    x_peak, weight_peak = (peak.clamp(min=FAINTEST * float(peak.median()) + 1e-30) for peak in (x_peak, weight_peak))
    octaves = ((weight_peak.log2() - x_peak.log2()) / 2).nan_to_num(0, 0, 0)
    return bytes(((octaves - octaves.median()) * STEPS + MIDDLE).round().clamp(0, 255).int().tolist()).hex()


def costs(
    context: WorkerContext, accuracy: Accuracy, layers: Sequence[Layer], mix: Mix, precision: str
) -> dict[Layer, float]:
    """The model's loss with each layer alone in this precision, over the layer's size. It is simulated in torch."""
    device = context.device.torch_device
    eager, real = load(accuracy.scenario.model, device).module, splits(accuracy, device)
    weights, loss = dict(eager.named_parameters(remove_duplicate=False)), loss_of(accuracy, device)
    found = dict.fromkeys(layers, 0.0)
    for call in real.calibrate[:RANKING_INPUTS]:
        with _listening([], lambda *_: None):
            wanted = real.scenario.play(eager, copied(call))
        for layer in layers:
            context.mark(f"{layer[0]} in {precision}")
            own = [weights[name] for name in layer]
            with _listening(own, _rounding(precision, mix.smoothing[layer[0]])):
                got = real.scenario.play(eager, copied(call))
            found[layer] += loss.measure(got, wanted, mask_of(call))[0] / sum(weight.numel() for weight in own)
    return found


def _rounding(precision: str, smoothing: str) -> Listener:
    if precision == "int8":
        return lambda _, x, matrix: linear_int8(x, matrix, None, smoothing_factors(smoothing))
    return lambda _, x, matrix: linear_bfloat16(x, matrix, None)


@contextmanager
def _listening(weights: Sequence[torch.Tensor], listener: Listener) -> Iterator[None]:
    """torch's fused encoder layer would hide its GEMMs."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _Gemms({weight.data_ptr(): weight.numel() for weight in weights}, listener):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _Gemms(TorchDispatchMode):
    """Shows the listener each product with one of the weights: its address, x, and the weight as NxK.

    What the listener returns, if anything, is used as the product.
    """

    def __init__(self, sizes: Mapping[int, int], listener: Listener) -> None:
        super().__init__()
        self._sizes, self._listener = sizes, listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm") and not kwargs:
            *bias, x, right = args
            matrix = right.t() if right.dim() == 2 else right[0].t()
            is_ours = x.numel() and self._sizes.get(matrix.data_ptr()) == matrix.numel()
            if is_ours and (product := self._listener(matrix.data_ptr(), x, matrix)) is not None:
                return product + bias[0] if bias else product
        return func(*args, **kwargs or {})
