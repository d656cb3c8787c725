"""The stress cases of verification: perturbed weights, small and large values, and small and large sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kexp.errors import KexpError
from kexp.models import inputs
from kexp.models.accuracy.compare import named_values
from kexp.models.accuracy.perturbation import perturbed
from kexp.models.scenario import ModelCall, Scenario, copied, map_leaves, named_leaves, tensors_in
from kexp.models.sources.loading import load, twin
from kexp.models.sources.python import is_plain
from kexp.models.sources.source import one_line
from kexp.records import shape_text
from kexp.user.problem.variations import is_continuous

FACTORS = (1e-5, 30.0, 1000.0)  # where a norm's eps outweighs its variance; past a clamp at 10; where exp overflows
BATCH, SEQ, NEW_TOKENS = 2, 11, 2  # for the cases that do not test size
LONG = 515  # minimum length: past a kernel's first blocks of rows and keys, and a multiple of no block size
MOST_BEYOND = 2048  # tokens past the longest tuned input, since attention's cost grows with the square


class Skipped(Exception):
    """Eager gives no usable reference for this case."""


@dataclass(frozen=True)
class StressCase:
    name: str
    scenario: Scenario
    call: ModelCall
    is_perturbed: bool
    weight_scale: float = 1.0

    def play(self, module: nn.Module) -> Any:
        """The output, or in generation each step's logits. Every model is fed the same tokens, whatever it picks."""
        call = copied(self.call)
        if self.scenario.phase == "forward":
            return self.scenario.play(module, call)
        return step_logits(self.scenario, module, call, _fixed_token)

    def eager_answer(self, eager: nn.Module) -> Any:
        """Raises `Skipped`."""
        try:
            output = self.play(eager)
        except Exception as error:
            raise Skipped(f"eager raises {one_line(error)}") from None
        floats = [x for _, x in named_values(output) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if floats and not any(x.isfinite().any() for x in floats):
            raise Skipped("none of eager's values is finite")
        return output


def step_logits(
    scenario: Scenario,
    module: nn.Module,
    call: ModelCall,
    pick: Callable[[int, torch.Tensor], torch.Tensor] = lambda step, scores: scores,
) -> list[torch.Tensor]:
    """Collect logits where `generate` picks each token, since it may never call the model's own `forward`.

    `pick` gives the scores that the step's token is chosen by.
    """
    logits: list[torch.Tensor] = []

    def keep(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores.clone())
        return pick(len(logits) - 1, scores)

    scenario.play(module, copied(ModelCall(call.args, call.kwargs | {"logits_processor": [keep]})))
    return logits


def _fixed_token(step: int, scores: torch.Tensor) -> torch.Tensor:
    places = torch.arange(scores.shape[-1], device=scores.device)
    return (places == len(places) // (step + 2)).to(scores).expand_as(scores).clone()


def stress_cases(
    scenarios: Sequence[Scenario], device: torch.device, seed: int, is_handled: Callable[[StressCase], bool]
) -> list[StressCase]:
    """Build the cases. They perturb the weights to expose bugs behind closed gates, unless eager then fails."""
    source, forward = load(scenarios[0].model, device), Scenario(scenarios[0].model)
    eager = twin(source.module)  # so that the loaded model caches nothing from these calls
    tuned = [StressCase(*example, False) for each in scenarios for example in inputs.examples(each, device, seed)]
    resizable = [case for case in tuned if is_plain(case.call)] or tuned
    smallest = min(resizable, key=lambda case: math.prod(case.scenario.shape))
    # A small call is cheaper than a tuned one, but shows nothing if it falls back.
    is_run = scenarios[0].phase == "run"
    trials = [_resized(smallest, "cut", BATCH, SEQ, device, seed)] if is_run else _small_cases(forward, device, seed)
    small = next((case for case in trials if _runs(case, eager) and is_handled(case)), smallest)
    with perturbed(eager):
        usual = replace(small, is_perturbed=_runs(small, eager))
    by_name = {case.name: case for case in (small, *tuned)}
    cases = [replace(case, name=f"{name}, perturbed weights", is_perturbed=True) for name, case in by_name.items()]

    decode = replace(forward, batch=BATCH, seq=SEQ, phase="decode", new_tokens=NEW_TOKENS)
    if source.generates and (call := _sampled(decode, device, seed)):
        cases.append(StressCase(f"{_name(call)} decode, perturbed weights", decode, call, True))

    sized = {_shapes(usual.call): usual}
    for kind, batch, seq in (("one row", 1, 1), ("batch 1", 1, SEQ), ("length 1", BATCH, 1)):
        case = _resized(usual, kind, batch, seq, device, seed)
        sized.setdefault(_shapes(case.call), case)
    if long := _long_case(usual, [case.scenario for case in tuned], eager, device, seed):
        sized.setdefault(_shapes(long.call), long)
    cases += list(sized.values())[1:]

    if any(_is_signal(name, value) for name, value in named_leaves(usual.call)):
        for factor in FACTORS:
            cases.append(replace(usual, name=f"{usual.name}, inputs x{factor:g}", call=_times(usual.call, factor)))
    for factor in FACTORS:
        name = f"{usual.name}, activations x{factor:g}"
        cases.append(replace(usual, name=name, call=_times(usual.call, factor), weight_scale=factor))
    return cases


def _small_cases(forward: Scenario, device: torch.device, seed: int) -> Iterator[StressCase]:
    for batch, seq in ((BATCH, SEQ), (BATCH, None), (None, SEQ)):
        scenario = replace(forward, batch=batch, seq=seq)
        if call := _sampled(scenario, device, seed):
            yield StressCase(_name(call), scenario, call, False)


def _long_case(
    usual: StressCase, scenarios: Sequence[Scenario], eager: nn.Module, device: torch.device, seed: int
) -> StressCase | None:
    """Build a case with a long sequence, within the model's limit. For a plain float matrix, the rows grow."""
    lead, positions = tensors_in(usual.call)[0], load(usual.scenario.model, device).positions
    by_rows = lead.dim() <= 2 and lead.is_floating_point() and usual.scenario.seq is None
    axis = 0 if by_rows else 1
    is_sound = lead.dim() == 2 and lead.is_floating_point() and not by_rows
    samples = max(lead.shape[1] // (usual.scenario.seq or 1), 1) if is_sound else 1  # that one unit of `seq` stands for
    tuned = max((None if by_rows else each.seq) or (*each.shape, 1)[axis] // samples for each in scenarios)
    length = max(LONG, min(2 * tuned + 3, tuned + MOST_BEYOND))
    if positions:
        length = min(length, positions - 2)  # some models keep two positions for padding
    elif device.type != "cpu":  # where an index past a table's end is fatal to the process
        tables = [module.num_embeddings for module in eager.modules() if isinstance(module, nn.Embedding)]
        length = min([length, *(size - 2 for size in tables if size >= tuned)])
    while length > tuned:
        batch, seq = (length, None) if by_rows else (1, length)
        case = _resized(usual, "long", batch, seq, device, seed)
        if not any(length <= size for shape in _shapes(case.call) for size in shape):
            return None
        if positions or _runs(case, eager):
            return case
        length //= 2
    return None


def _resized(usual: StressCase, kind: str, batch: int, seq: int | None, device: torch.device, seed: int) -> StressCase:
    """Inputs that cannot be sampled at another size, such as saved ones, are cut or repeated."""
    scenario = replace(usual.scenario, batch=batch, seq=seq)
    call = None if inputs.holds_tensors(scenario.inputs) else _sampled(scenario, device, seed)
    call = call or inputs.resized(usual.call, batch, seq)
    return replace(usual, name=f"{_name(call)}, {kind}", scenario=scenario, call=call)


def _sampled(scenario: Scenario, device: torch.device, seed: int) -> ModelCall | None:
    with suppress(KexpError):  # a file may lack one of the two sizes
        return inputs.sample(scenario, device, seed)
    return None


def _runs(case: StressCase, eager: nn.Module) -> bool:
    with suppress(Skipped):
        case.eager_answer(eager)
        return True
    return False


def _is_signal(name: str, value: Any) -> bool:
    return "mask" not in name and is_continuous(value)


def _times(call: ModelCall, factor: float) -> ModelCall:
    return map_leaves(lambda name, value: value * factor if _is_signal(name, value) else value, call)


def _shapes(call: ModelCall) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_in(call))


def _name(call: ModelCall) -> str:
    return shape_text(tuple(_shapes(call)[0]) or (1,))
