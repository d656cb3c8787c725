"""Small models with random weights, as their libraries write them."""

import copy

import pytest
import torch
from torch.testing import assert_close

from kexp.runtime import kv_cache

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SMALL | {"intermediate_size": 48}
BOTH_WAYS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
STATIC = {"cache_implementation": "static"}
T5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}


def cached(output, *names):
    [cache] = (value for value in output.values() if isinstance(value, transformers.Cache))
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [getattr(layer, name) for layer in layers for name in names]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def make(kind, name, **settings):
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **settings)).eval()
    for weight in model.parameters():  # biases and norms start at values that would hide a mistake
        weight.add_(torch.randn_like(weight) / 20)
    return model, copy.deepcopy(model)


def tokens(batch, length, padding=slice(0)):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, padding] = 0
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask}


def forward(inputs):
    return lambda model: model(**inputs)


def generation(inputs, count, **options):
    return lambda model: model.generate(
        **inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0, **options
    )


@pytest.mark.parametrize("name", ["bert", full("roberta"), full("mpnet"), full("albert")])
def test_an_encoder_is_one_region_padded_or_not(accelerate, name):
    model, eager = make("AutoModel", name, **WIDE)
    handle = accelerate(model, forward(tokens(1, 6)), forward(tokens(2, 5, slice(3, None))))
    for inputs in (tokens(4, 9), tokens(3, 21, slice(4, None))):
        assert type(model(**inputs)) is type(eager(**inputs))
        assert_close(dict(model(**inputs)), dict(eager(**inputs)))
    assert handle.calls == {"": 4}
    assert sum(count for label, count in handle.kernel_calls.items() if "attention" in label) == 8


def test_hidden_states_are_still_captured(accelerate):
    model, eager = make("AutoModel", "bert", **WIDE)
    handle = accelerate(model, forward(inputs := tokens(2, 6)))
    ours, theirs = (one(**inputs, output_hidden_states=True).hidden_states for one in (model, eager))
    assert_close(ours, theirs)
    assert_close(model(**inputs)[0], eager(**inputs)[0])
    assert handle.kernel_calls["linear 32 to 48"] == 4


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("AutoModelForCausalLM", "llama", WIDE | {"num_key_value_heads": 2}),
        full("AutoModelForCausalLM", "gpt2", SMALL),
        full("AutoModelForCausalLM", "mistral", WIDE | {"num_key_value_heads": 2, "sliding_window": 8}),
        full("AutoModelForSeq2SeqLM", "bart", BOTH_WAYS | {"vocab_size": 100}),
        full("AutoModelForSeq2SeqLM", "t5", SMALL | T5),
    ],
)
def test_generate_gives_the_same_tokens(accelerate, monkeypatch, kind, name, settings):
    monkeypatch.setattr(kv_cache, "MIN_BYTES", 0)
    model, eager = make(kind, name, **settings)
    handle = accelerate(model, generation(tokens(1, 4), 3), generation(tokens(2, 4, slice(2)), 3))
    for run in (
        generation(tokens(3, 3), 4),
        generation(tokens(2, 9, slice(3)), 4),
        generation(tokens(1, 3), 4, num_beams=2),
    ):
        assert torch.equal(run(model), run(eager))
    assert handle.calls[""] >= 8
    ours, theirs = map(generation(tokens(2, 5, slice(2)), 4, return_dict_in_generate=True), (model, eager))
    assert_close(cached(ours, "keys", "values"), cached(theirs, "keys", "values"))
    if "sliding_window" not in settings:  # whose cache keeps a slice of the joined tokens
        assert not any(tensor.is_contiguous() for tensor in cached(ours, "keys", "values"))  # they grew in place
    untraced_cache = generation(tokens(2, 5), 3, **STATIC)
    assert torch.equal(untraced_cache(model), untraced_cache(eager))


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("AutoModelForCausalLM", "llama", WIDE | {"num_key_value_heads": 2}),
        full("AutoModelForCausalLM", "gpt2", SMALL),
        full("AutoModelForCausalLM", "mistral", WIDE | {"num_key_value_heads": 2, "sliding_window": 64}),
        full("AutoModelForSeq2SeqLM", "bart", BOTH_WAYS | {"vocab_size": 100}),
    ],
)
def test_a_static_cache_is_served_at_the_top_and_ends_as_eagers(accelerate, kind, name, settings):
    model, eager = make(kind, name, **settings)
    handle = accelerate(model, generation(tokens(2, 4, slice(2)), 3, **STATIC))
    for inputs in (tokens(3, 9, slice(3)), tokens(2, 5, slice(1))):
        ours, theirs = map(generation(inputs, 4, return_dict_in_generate=True, **STATIC), (model, eager))
        assert torch.equal(ours.sequences, theirs.sequences)
        ours, theirs = (cached(output, "keys", "values", "cumulative_length") for output in (ours, theirs))
        assert_close(ours, theirs)
        assert list(map(vars, ours)) == list(map(vars, theirs))
    assert (handle.calls[""], handle.fallbacks) == (8, {}), handle


@pytest.mark.full
def test_a_static_sliding_window_is_served_as_it_fills_and_rolls(accelerate):
    model, eager = make("AutoModelForCausalLM", "mistral", **WIDE, num_key_value_heads=2, sliding_window=8)
    handle = accelerate(model, *(generation(tokens(2, length, slice(2)), 3, **STATIC) for length in (4, 7, 11)))
    ours, theirs = map(generation(tokens(2, 5, slice(1)), 9, return_dict_in_generate=True, **STATIC), (model, eager))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(cached(ours, "keys", "values"), cached(theirs, "keys", "values"))
    assert handle.calls[""] == 9, handle


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [("vit", WIDE | {"image_size": 32, "patch_size": 8}), ("resnet", {"hidden_sizes": [16, 32], "depths": [1, 2]})],
)
def test_a_vision_model_takes_any_batch(accelerate, name, settings):
    model, eager = make("AutoModel", name, **settings)
    handle = accelerate(model, (torch.randn(1, 3, 32, 32),))
    assert_close(dict(model(images := torch.randn(3, 3, 32, 32))), dict(eager(images)))
    assert handle.calls == {"": 1}
