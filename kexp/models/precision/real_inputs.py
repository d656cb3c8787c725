"""The user's real inputs, one call each, split three ways: to calibrate, to choose a mix, and to judge it."""

import dataclasses
import hashlib
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from kexp.errors import KexpError
from kexp.gates.accuracy import FEWEST_INPUTS
from kexp.models import inputs
from kexp.models.accuracy.compare import named_values
from kexp.models.scenario import GREEDY, ModelCall, Scenario, copied, map_leaves, named_leaves, tensors_in
from kexp.models.sources.loading import load
from kexp.models.sources.python import PythonSource, user_function
from kexp.models.sources.source import Source
from kexp.models.text import read_requests

MOST_INPUTS = 400  # of which 250 are judged: more would tighten the bound by under a seventh of the limit
MAX_BATCH_ERROR = 0.02  # relative: above what half precision rounds differently at another batch size
ANSWER_TOKENS = 8  # that an encoder-decoder is judged on


@dataclass(frozen=True)
class Accuracy:
    """What the accuracy gate is asked to do."""

    precision: str
    scenario: Scenario  # the first of those that are timed
    loss: str  # auto, cosine, kl, or a function of the user's
    max_loss: float | None  # None is the default for the kind of loss
    inputs: str | None  # a file, or for model=python a function; None is the scenario's own
    seed: int


class Splits(NamedTuple):
    scenario: Scenario  # that plays one of the calls
    calibrate: list[ModelCall]
    choose: list[ModelCall]
    judge: list[ModelCall]


@lru_cache(maxsize=1)
def splits(accuracy: Accuracy, device: torch.device) -> Splits:
    """An input that occurs twice counts once, so that no judged input has been seen before."""
    timed, source, path = accuracy.scenario, load(accuracy.scenario.model, device), None
    file, rng = accuracy.inputs or timed.inputs, random.Random(accuracy.seed)
    if isinstance(source, PythonSource):
        path, batches = _made_by_run(source, accuracy.inputs)
        calls = _without_continuations(_distinct(_inputs_in(batches, source, Scenario(timed.model, submodule=path))))
    elif file is None:
        calls = []
    elif inputs.holds_tensors(file):
        saved = inputs.sample(dataclasses.replace(timed, inputs=file), device)
        calls = _distinct(_inputs_in([saved], source, Scenario(timed.model)))
    else:
        requests = list(dict.fromkeys(read_requests(Path(file))))
        requests = rng.sample(requests, min(len(requests), 2 * MOST_INPUTS))
        calls = _distinct(source.encode([request], None, False) for request in requests)
    if len(calls) < FEWEST_INPUTS:
        raise KexpError(_too_few(accuracy, len(calls), isinstance(source, PythonSource)))
    calls = rng.sample(calls, min(len(calls), MOST_INPUTS))
    if path is None and not inputs.holds_tensors(file):
        calls = [_with_own_answer(source, call) for call in calls]
    first, second = len(calls) // 8, 3 * len(calls) // 8
    return Splits(Scenario(timed.model, submodule=path), calls[:first], calls[first:second], calls[second:])


def mask_of(call: ModelCall) -> torch.Tensor | None:
    masks = (x for name, x in named_leaves(call) if name.endswith("['attention_mask']"))
    return next((x.bool() for x in masks if isinstance(x, torch.Tensor) and x.dim() == 2), None)


def _too_few(accuracy: Accuracy, count: int, has_run: bool) -> str:
    advice = (
        "Give accuracy.inputs a function like run, which calls the model on that many."
        if has_run
        else "Give accuracy.inputs= a text file with one request on each line, or saved tensors with one in each row."
    )
    found = f"there are {count}" if count else "made-up inputs are no evidence"
    needs = f"precision={accuracy.precision} needs at least {FEWEST_INPUTS} different real inputs"
    return f"{needs} to judge its accuracy on, and {found}. {advice}"


def _made_by_run(source: PythonSource, function: str | None) -> tuple[str, list[ModelCall]]:
    """The calls of the module that is called first. One that goes on from a cache is no input of its own."""
    made = source.calls_of(user_function(function, "accuracy.inputs") if function else None)
    path = made[0].path if made else ""
    calls = [each.call for each in made if each.path == path]
    return path, [map_leaves(lambda name, x: 0 if name.endswith("['logits_to_keep']") else x, call) for call in calls]


def _inputs_in(calls: list[ModelCall], source: Source, scenario: Scenario) -> list[ModelCall]:
    """Each row is an input if the first axis is a batch. If it is a sequence, for example, each call is one."""
    probe = next((call for call in calls if _row_count(call) > 1), None)
    if probe is None or not _has_independent_rows(probe, source, scenario):
        return calls
    return [_rows(call, row, 1) for call in calls for row in range(_row_count(call))]


def _has_independent_rows(call: ModelCall, source: Source, scenario: Scenario) -> bool:
    """Whether each of two rows gives alone what it gives beside the other."""

    def output(first: int, count: int) -> torch.Tensor:
        values = named_values(scenario.play(source.module, copied(_rows(call, first, count))))
        return (
            next(x for _, x in values if torch.is_tensor(x) and x.dim() and x.is_floating_point()).float().nan_to_num()
        )

    try:
        together, alone = output(0, 2), torch.cat([output(0, 1), output(1, 1)])
        return bool((together - alone).norm() <= MAX_BATCH_ERROR * together.norm())
    except Exception:  # the model takes no such part of a call
        return False


def _row_count(call: ModelCall) -> int:
    return len(first) if (first := tensors_in(call)[0]).dim() > 1 else 1


def _rows(call: ModelCall, first: int, count: int) -> ModelCall:
    if (lead := tensors_in(call)[0]).dim() < 2:
        return call
    return map_leaves(
        lambda _, x: x[first : first + count] if torch.is_tensor(x) and x.shape[:1] == lead.shape[:1] else x, call
    )


def _distinct(calls: Iterable[ModelCall]) -> list[ModelCall]:
    def content(call: ModelCall) -> bytes:
        mask, digest = mask_of(call), hashlib.sha256()
        for x in tensors_in(call):
            digest.update((x[mask] if mask is not None and x.shape[:2] == mask.shape else x).double().numpy().tobytes())
        return digest.digest()

    return list({content(call): call for call in calls}.values())


def _without_continuations(calls: list[ModelCall]) -> list[ModelCall]:
    """A generation with no cache makes a call for each token, but is one input: its prompt."""
    if any(tensors_in(call)[0].is_floating_point() for call in calls):
        return calls
    kept, seen = [], set()
    for call in calls:
        first, mask = tensors_in(call)[0], mask_of(call)
        tokens = tuple((first[mask] if mask is not None and mask.shape == first.shape else first).flatten().tolist())
        kept += [] if tokens[:-1] in seen else [call]
        seen.add(tokens)
    return kept


def _with_own_answer(source: Source, call: ModelCall) -> ModelCall:
    """An encoder-decoder's decoder is fed what the original model answers."""
    if "decoder_input_ids" not in call.kwargs or not source.generates:
        return call
    prompt = {name: x for name, x in call.kwargs.items() if name != "decoder_input_ids"}
    answer = source.module.generate(**prompt, **GREEDY, max_new_tokens=ANSWER_TOKENS)  # type: ignore[operator]
    return ModelCall(call.args, prompt | {"decoder_input_ids": answer[:, :-1]})
