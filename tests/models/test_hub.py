import dataclasses
import json

import pytest
import torch

import kexp.runtime
from kexp import compiler
from kexp.bench.tolerance import Wrong
from kexp.errors import KexpError
from kexp.models import inputs, variants
from kexp.models.accuracy import stress, verify
from kexp.models.provenance import provenance
from kexp.models.scenario import ModelSpec, Scenario
from kexp.models.service_calls import service_calls
from kexp.models.sources.loading import load, twin

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
TEXT = ["input_ids", "attention_mask"]


def spec(id, **options):
    return ModelSpec("hf", {"id": str(id), "revision": None, "loader": None, "trust_remote_code": False} | options)


@pytest.mark.parametrize(
    ("kind", "config", "names", "shapes", "generates"),
    [
        ("BertModel", SMALL | {"vocab_size": 99}, [*TEXT, "token_type_ids"], [(2, 5), (2, 7)], False),
        ("LlamaForCausalLM", SMALL | {"vocab_size": 99}, TEXT, [(2, 5), (2, 7)], True),
        ("T5ForConditionalGeneration", T5, [*TEXT, "decoder_input_ids"], [(2, 5), (2, 7)], True),
        ("ViTModel", SMALL | {"image_size": 32}, ["pixel_values"], [(2, 3, 32, 32)], False),
        ("VideoMAEModel", SMALL | {"image_size": 32, "num_frames": 4}, ["pixel_values"], [(2, 4, 3, 32, 32)], False),
        ("ASTModel", SMALL | {"max_length": 32, "num_mel_bins": 16}, ["input_values"], [(2, 32, 16)], False),
    ],
)
def test_each_kind_of_model_gets_the_inputs_that_it_takes(context, tmp_path, kind, config, names, shapes, generates):
    made = getattr(transformers, kind)
    made(made.config_class(**config)).save_pretrained(tmp_path / "model")
    scenarios = inputs.resolve(context, [Scenario(spec(tmp_path / "model"), 2, seq) for seq in (5, 7)])
    assert [scenario.shape for scenario in scenarios] == shapes
    assert list(inputs.sample(scenarios[0], torch.device("cpu")).kwargs) == names
    served = [name for name, *_ in service_calls(scenarios[0], torch.device("cpu"), seed=1)]
    assert ("3x13 decode, padded" in served) == generates


def test_the_long_case_of_a_sound_is_counted_in_frames(context, tmp_path):
    sizes = {"conv_dim": (4,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **sizes)).save_pretrained(tmp_path)
    scenarios = inputs.resolve(context, [Scenario(spec(tmp_path))])
    cases = stress.stress_cases(scenarios, torch.device("cpu"), 1, lambda case: True)
    assert [case.name for case in cases if case.name.endswith("long")] == [f"1x{stress.LONG * 320}, long"]


def test_token_types_are_passed_where_the_tokenizer_returns_them(context, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=9, dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    calls = {name: call for name, _, call in service_calls(Scenario(spec(tmp_path)), torch.device("cpu"), seed=0)}
    assert "token_type_ids" in calls["2x9, padded"].kwargs and len(calls["2x9, by position"].args) == 2


def test_another_dtype_than_the_checkpoints_is_noted_and_the_printed_line_loads_it(context, tmp_path):
    transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=9)).bfloat16().save_pretrained(tmp_path)
    params, [note] = provenance(context, spec(tmp_path))
    assert "checkpoint is bfloat16" in note and params["transformers_version"] == transformers.__version__
    exec(params["load_with"], names := {"torch": torch, "transformers": transformers})
    assert (type(names["model"]), names["model"].dtype) == (transformers.BertModel, torch.float32)


def test_the_models_commit_is_read_from_the_hubs_cache(context, tmp_path, monkeypatch):
    commit, repository = "ab" * 20, tmp_path / "models--me--bert"
    model = transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=9))
    model.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    params, _ = provenance(context, dataclasses.replace(spec("me/bert"), cached=True))
    assert (params["model_id"], params["model_commit"]) == ("me/bert", commit)


@pytest.mark.full
def test_the_usual_ways_to_call_and_to_generate_use_the_outermost_forward(context, tmp_path):
    config = transformers.LlamaConfig(**SMALL, vocab_size=99, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    scenarios, cpu = tuple(inputs.resolve(context, [Scenario(spec(tmp_path / "model"), 1, 8)])), torch.device("cpu")
    candidate = compiler.generate(variants.traced(scenarios, cpu), compiler.Kernels(defaults_on=None))
    compiler.write_bundle(tmp_path / "bundle", candidate, {})
    assert not variants.graph_breaks(context, scenarios)
    eager, missed = load(scenarios[0].model, cpu).module, {}
    for name, scenario, call in service_calls(scenarios[0], cpu, seed=1):
        with kexp.runtime.apply(changed := twin(eager), tmp_path / "bundle") as handle:
            verify._compare(scenario, changed, eager, call, 1e-5)
        missed[name.partition(", ")[2]] = bool(handle.fallbacks) or set(handle.calls) != {""}
    assert {"by position", "with positions", "with a cache", "second turn", "static cache"} <= missed.keys()
    assert {kind for kind in missed if missed[kind]} == set()


@pytest.mark.full
@pytest.mark.filterwarnings("error:.*cannot use the bundle")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_backbones_bundle_is_served_at_the_top_inside_a_sentence_transformer(context, tmp_path, name):
    library, words = pytest.importorskip("sentence_transformers"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    config = transformers.AutoConfig.for_model(name, **SMALL, vocab_size=len(words))
    transformers.AutoModel.from_config(config).save_pretrained(folder := tmp_path / "model")
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    scenarios, cpu = tuple(inputs.resolve(context, [Scenario(spec(folder), 1, 8)])), torch.device("cpu")
    candidate = compiler.generate(variants.traced(scenarios, cpu), compiler.Kernels(defaults_on=None))
    compiler.write_bundle(tmp_path / "bundle", candidate, {})
    encoder, requests = library.SentenceTransformer(str(folder), device="cpu").eval(), (["a a"], ["a a a", "a"])
    wanted = list(map(encoder.encode, requests))
    with kexp.runtime.apply(encoder, tmp_path / "bundle", strict=True) as handle:
        torch.testing.assert_close(list(map(encoder.encode, requests)), wanted)
    assert list(handle.calls.values()) == [2]
    assert load(scenarios[0].model, cpu).module.config.use_cache


def test_the_usual_length_is_cut_to_the_models_positions(context, tmp_path):
    config = transformers.BertConfig(**SMALL, vocab_size=99, max_position_embeddings=77)
    transformers.BertModel(config).save_pretrained(tmp_path / "model")
    assert inputs.resolve(context, [Scenario(spec(tmp_path / "model"))])[0].shape == (1, 77)


def test_logits_are_compared_where_generate_goes_round_the_models_forward(context, tmp_path):
    text = SMALL | {"vocab_size": 99, "encoder_hidden_size": 32, "bos_token_id": 1, "sep_token_id": 2}
    config = transformers.BlipConfig(text_config=text, vision_config=SMALL | {"image_size": 32})
    transformers.BlipForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    [scenario] = inputs.resolve(context, [Scenario(spec(tmp_path / "model"), phase="decode", new_tokens=2)])
    eager, call = load(scenario.model, torch.device("cpu")).module, inputs.sample(scenario, torch.device("cpu"))
    changed = twin(eager)
    assert verify._compare(scenario, changed, eager, call, 1e-5) == (0, "the same", None)
    changed.text_decoder.cls.register_forward_hook(lambda module, args, logits: logits * 1.001)
    with pytest.raises(Wrong, match="among the steps' logits"):
        verify._compare(scenario, changed, eager, call, 1e-5)


def test_a_models_own_code_does_not_run_unless_it_is_allowed(context, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(KexpError, match=r"model\.trust_remote_code=true"):
        inputs.resolve(context, [Scenario(spec(tmp_path))])
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_no_model_is_refused(context, tmp_path):
    with pytest.raises(KexpError, match="folder made by save_pretrained"):
        inputs.resolve(context, [Scenario(spec(tmp_path))])


def test_a_loader_that_makes_no_model_is_refused(context, tmp_path):
    with pytest.raises(KexpError, match="give a model class"):
        inputs.resolve(context, [Scenario(spec(tmp_path, loader="AutoConfig"))])


@pytest.mark.full
def test_real_requests_go_through_the_models_tokenizer(context, tmp_path):
    (tmp_path / "requests.txt").write_text("Hello\nA rather longer request\n")
    scenario = Scenario(spec("sentence-transformers/all-MiniLM-L6-v2"), 2, inputs=str(tmp_path / "requests.txt"))
    assert sorted(inputs.sample(scenario, torch.device("cpu")).kwargs["attention_mask"].sum(1).tolist()) == [3, 6]
