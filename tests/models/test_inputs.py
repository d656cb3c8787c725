import pytest
import torch

from kexp.bench.tolerance import Wrong
from kexp.errors import KexpError
from kexp.models import inputs
from kexp.models.accuracy import verify
from kexp.models.scenario import ModelSpec, Scenario
from kexp.models.sources.loading import load, twin

CPU = torch.device("cpu")
TINY = ModelSpec("tiny", {"layers": 1, "width": 32})
MODULE = """
import torch

batch_size, width = 4, 8
shape = (batch_size, width)

class Model(torch.nn.Linear):
    pass

def get_inputs():
    return [torch.randn(shape)]

def get_init_inputs():
    return [width, 3]
"""


def from_file(tmp_path, text=MODULE):
    (tmp_path / "model.py").write_text(text)
    return ModelSpec("file", {"path": str(tmp_path / "model.py"), "sizes": {}})


def test_requests_are_padded_on_the_right_and_prompts_on_the_left(tmp_path):
    (tmp_path / "requests.txt").write_text("ab\nabcdefgh\n")
    for phase, short in (("forward", [1, 1, 0, 0]), ("prefill", [0, 0, 1, 1])):
        call = inputs.sample(Scenario(TINY, 2, 4, phase, inputs=str(tmp_path / "requests.txt")), CPU)
        assert sorted(call.kwargs["attention_mask"].tolist()) == [short, [1, 1, 1, 1]]


@pytest.mark.parametrize("count", [1, 4, 6, 20])
def test_verification_gets_no_request_that_was_tuned_on(tmp_path, count):
    (tmp_path / "requests.txt").write_text("".join(f"request{number}\n" for number in range(count)))
    scenario = Scenario(TINY, 4, inputs=str(tmp_path / "requests.txt"))
    tuned, unseen = (inputs.sample(scenario, CPU, seed).kwargs["input_ids"].tolist() for seed in (0, 1))
    assert len(unseen) == 4
    assert not {bytes(row).rstrip(b"\0") for row in tuned} & {bytes(row).rstrip(b"\0") for row in unseen}


def test_saved_tensors_are_tuned_on_as_they_are_and_varied_for_verification(tmp_path):
    saved = {"input_ids": torch.arange(6).view(2, 3), "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    torch.save(saved, tmp_path / "call.pt")
    scenario = Scenario(TINY, inputs=str(tmp_path / "call.pt"))
    tuned, unseen = inputs.sample(scenario, CPU).kwargs, inputs.sample(scenario, CPU, seed=1).kwargs
    assert tuned["input_ids"].equal(saved["input_ids"]) and not unseen["input_ids"].equal(saved["input_ids"])
    assert unseen["attention_mask"].equal(saved["attention_mask"])

    torch.save({"tokens": saved["input_ids"]}, tmp_path / "call.pt")
    with pytest.raises(KexpError, match="'tokens', which the model does not take"):
        inputs.sample(scenario, CPU)


def test_batch_sets_a_files_own_size_and_what_follows_from_it(context, tmp_path):
    model = from_file(tmp_path)
    assert [each.shape for each in inputs.resolve(context, [Scenario(model), Scenario(model, 2)])] == [(4, 8), (2, 8)]
    with pytest.raises(KexpError, match="seq= sets the file's seq_len"):
        inputs.resolve(context, [Scenario(model, 2, 16)])
    with pytest.raises(KexpError, match="needs a model that has `generate`"):
        inputs.resolve(context, [Scenario(model, phase="prefill")])


def with_forward(tmp_path, body):
    return from_file(tmp_path, MODULE.replace("    pass", f"    def forward(self, x):\n        {body}"))


def test_other_sizes_of_a_file_build_no_second_model(context, tmp_path):
    model = from_file(tmp_path, MODULE.replace("return [width, 3]", "return [width, 3] if batch_size == 4 else None"))
    assert inputs.resolve(context, [Scenario(model, 2)])[0].shape == (2, 8)


def test_sizes_that_only_a_later_input_shows_are_told_apart(context, tmp_path):
    text = MODULE.replace("[torch.randn(shape)]", "[torch.randn(8), torch.randn(shape)]")
    model = from_file(tmp_path, text.replace("    pass", "    def forward(self, a, b):\n        return a + b"))
    assert [each.shape for each in inputs.resolve(context, [Scenario(model, 1), Scenario(model, 2)])] == [
        (1, 8),
        (2, 8),
    ]


@pytest.mark.parametrize("body", ["return x + torch.rand(8)", "return x.mul_(2)"])
def test_a_model_that_draws_numbers_or_edits_its_input_gives_the_same_in_every_run(context, tmp_path, body):
    [scenario] = inputs.resolve(context, [Scenario(with_forward(tmp_path, body))])
    module, call = load(scenario.model, CPU).module, inputs.sample(scenario, CPU)
    first, second = (scenario.timed(module, call, context.device)[1].clone() for _ in range(2))
    assert first.equal(second)


def test_a_model_that_keeps_state_is_blamed_and_not_its_kernels(context, tmp_path):
    scenarios = inputs.resolve(context, [Scenario(with_forward(tmp_path, "return self.bias.add_(1) * 1"))])
    with pytest.raises(Wrong, match="kept state between calls"):
        verify.verify(context, None, scenarios, verify.ModelSettings(1e-5, pack=True))


def test_a_fault_in_the_file_is_named(context, tmp_path):
    with pytest.raises(KexpError, match="has no get_inputs"):
        inputs.resolve(context, [Scenario(from_file(tmp_path, MODULE.replace("get_inputs", "inputs")))])


def test_a_length_that_the_model_cannot_take_is_refused(context):
    with pytest.raises(KexpError, match=r"The model fails at 1x1025 .* It has 1024 positions"):
        inputs.resolve(context, [Scenario(TINY, 1, 1025)])


def test_a_twin_shares_its_weights_and_nothing_else():
    model = load(TINY, CPU).module
    other = twin(model)
    assert other.head.weight is model.head.weight and other.head is not model.head


def test_the_tiny_model_decodes_from_its_cache_as_it_would_without(context):
    model, prompt = load(TINY, CPU).module, inputs.sample(Scenario(TINY, 2, 5), CPU).kwargs
    tokens = model.generate(**prompt, max_new_tokens=4)
    assert model(tokens, torch.ones_like(tokens))["logits"][:, 4:-1].argmax(-1).equal(tokens[:, 5:])
