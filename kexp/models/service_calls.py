"""Small calls of the kinds that a service makes besides the tuned ones. Each is traced, and verified."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from kexp.errors import KexpError
from kexp.models import inputs
from kexp.models.scenario import (
    GREEDY,
    ModelCall,
    Scenario,
    caching_configs,
    copied,
    map_leaves,
    named_leaves,
    tensors_in,
)
from kexp.models.sources.hub import HubSource
from kexp.models.sources.loading import load
from kexp.models.sources.python import is_plain
from kexp.models.sources.source import Source

OPTIONAL_INPUTS = ("attention_mask", "token_type_ids")
STATIC_CACHE = {"cache_implementation": "static", "disable_compile": True}


def service_calls(scenario: Scenario, device: torch.device, seed: int) -> Iterator[tuple[str, Scenario, ModelCall]]:
    """With their names. Their sizes follow from the seed.

    Those that the model itself cannot run are left out, as where its length is fixed.
    """
    source = load(scenario.model, device)
    forward = Scenario(scenario.model, 2 + seed, 9 + 4 * seed)
    kinds = (
        _like_recorded(scenario, forward, device, seed) if scenario.phase == "run" else _usual(forward, device, seed)
    )
    for kind, sized, call in kinds:
        try:
            sized.play(source.module, copied(call))
        except Exception:
            continue
        yield dataclasses.replace(sized, shape=tensors_in(call)[0].shape).name + kind, sized, call


def _like_recorded(
    run: Scenario, forward: Scenario, device: torch.device, seed: int
) -> Iterator[tuple[str, Scenario, ModelCall]]:
    """A module's first call with padding and without, since the next request may have either."""
    seen = set()
    for _, alone, call in inputs.examples(run, device, seed):
        if alone.submodule not in seen and is_plain(call) and any(_is_mask(*leaf) for leaf in named_leaves(call)):
            seen.add(alone.submodule)
            small = inputs.resized(call, forward.batch or 1, forward.seq)
            full = map_leaves(lambda name, x: torch.ones_like(x) if _is_mask(name, x) else x, small)
            yield "", alone, full
            yield ", padded", alone, _padded(full, left=False)


def _usual(forward: Scenario, device: torch.device, seed: int) -> Iterator[tuple[str, Scenario, ModelCall]]:
    source = load(forward.model, device)
    decode = dataclasses.replace(forward, phase="decode", new_tokens=2 + 6 * seed)
    for sized in (forward, decode) if source.generates else (forward,):
        if (call := _sampled(sized, device, seed)) is None:
            continue
        if "attention_mask" not in call.kwargs:
            kinds = {"": call}
        else:
            kinds = _forwards(source, call) if sized is forward else _generations(source, call)
        yield from ((kind, sized, each) for kind, each in kinds.items())
        if isinstance(source, HubSource) and not source.generates and caching_configs(source.module):
            embedding = dataclasses.replace(sized, cache_off=True)  # as sentence-transformers loads and calls it
            yield from ((f"{kind}, cache off", embedding, kinds[kind]) for kind in kinds if kind.endswith("as a dict"))


def _sampled(scenario: Scenario, device: torch.device, seed: int) -> ModelCall | None:
    for batch, seq in ((scenario.batch, scenario.seq), (scenario.batch, None), (None, scenario.seq)):
        with suppress(KexpError):  # a file may have only one of the two sizes
            return inputs.sample(dataclasses.replace(scenario, batch=batch, seq=seq), device, seed)
    return None


def _forwards(source: Source, call: ModelCall) -> dict[str, ModelCall]:
    """The tracer adds, for each of these, the same call with its first argument by position."""
    call = source.as_tokenized(call) if isinstance(source, HubSource) else call
    takes, mask = inspect.signature(source.module.forward).parameters, call.kwargs["attention_mask"]
    kinds = {"": call, ", padded": _padded(call, left=False)}
    kinds |= {f"{kind}, as a dict": _with(each, return_dict=True) for kind, each in kinds.items()}
    kinds[", no mask"] = ModelCall(call.args, {key: x for key, x in call.kwargs.items() if key not in OPTIONAL_INPUTS})
    if source.generates and "use_cache" in takes:
        kinds |= {", no cache": _with(call, use_cache=False), ", with a cache": _with(call, use_cache=True)}
    if isinstance(source, HubSource):
        if "position_ids" in takes:
            kinds[", with positions"] = _with(call, position_ids=mask.cumsum(1) - 1)
        if len(leading := list(itertools.takewhile(call.kwargs.__contains__, takes))[:2]) == 2:
            kinds[", by position"] = ModelCall(tuple(call.kwargs[name] for name in leading), {})
    return kinds


def _generations(source: Source, call: ModelCall) -> dict[str, ModelCall]:
    kinds = {"": call, ", padded": _padded(call, source.pads_prompts_left)}
    if isinstance(source, HubSource) and not source.config.is_encoder_decoder:
        with suppress(Exception):  # the model keeps no cache of this kind
            kinds[", second turn"] = _second_turn(source, call)
        kinds |= {f"{kind}, static cache": _with(kinds[kind], **STATIC_CACHE) for kind in ("", ", padded")}
    return kinds


def _second_turn(source: HubSource, call: ModelCall) -> ModelCall:
    """The chat so far, some more tokens, and the cache that the first turn left."""
    first = source.module.generate(**call.kwargs, **GREEDY, max_new_tokens=1, return_dict_in_generate=True)
    tokens = torch.cat([first.sequences, call.kwargs["input_ids"][:, :3]], 1)
    return _with(call, input_ids=tokens, attention_mask=torch.ones_like(tokens), past_key_values=first.past_key_values)


def _with(call: ModelCall, **more: Any) -> ModelCall:
    return ModelCall(call.args, call.kwargs | more)


def _is_mask(name: str, value: Any) -> bool:
    return name.endswith("['attention_mask']") and isinstance(value, torch.Tensor) and value.dim() == 2


def _padded(call: ModelCall, left: bool) -> ModelCall:
    def hidden(mask: torch.Tensor) -> torch.Tensor:
        mask = mask.clone()
        mask[1:2, -3:], mask[-1, len(mask[0]) // 2 :] = 0, 0
        return mask.flip(1) if left else mask

    return map_leaves(lambda name, x: hidden(x) if _is_mask(name, x) else x, call)
