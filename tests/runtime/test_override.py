"""Copies and pickles of an applied model are plain models."""

import copy
import functools
import io
import pickle
import subprocess
import sys
import types

import cloudpickle
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kexp.runtime import BundleError, apply
from kexp.runtime.override import Override, can_override
from tests.runtime.block import Block, X, assert_like, make


def saved(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def attributes(model):
    return [list(vars(module)) for module in model.modules()]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: pickle.loads(cloudpickle.dumps(model)),
    ],
)
def test_a_deep_copy_has_no_trace_of_the_bundle(any_bundle, duplicate):
    handle = apply(model := make(), any_bundle)
    model(X)
    twin = duplicate(model)
    assert attributes(twin) == attributes(make())
    assert torch.equal(twin(X), make()(X))
    assert_like(model, twin)
    assert handle.calls == {"": 2}


def test_a_shallow_copy_has_attributes_of_its_own_and_shares_the_inner_regions(generated):
    handle = apply(model := make(), generated)
    twin, eager = copy.copy(model), make()
    vars(twin)["out"] = eager.out = nn.Identity()
    assert_like(twin, eager)
    assert set(handle.calls) == {"norm", "query", "key", "value"}
    assert_like(model, make())
    assert handle.calls[""] == 1


def test_a_replica_uses_the_weights_that_it_is_given(generated):
    handle = apply(model := make(), generated)
    replica = model.out._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(64), None
    assert torch.equal(replica(X), X)
    model.out(X)
    assert handle.calls == {"out": 1}


def test_a_pickle_of_a_local_class_with_a_wrapped_forward_loads_without_kexp():
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    model = Local(2, 2)
    Override(model, lambda args, kwargs: "served")
    model.forward = functools.partial(model.forward)
    assert model(X) == "served"
    script = """if True:
        import pickle, sys
        sys.modules["kexp"] = None
        model, x, wanted = pickle.load(sys.stdin.buffer)
        print(model(x).equal(wanted))
    """
    stored = cloudpickle.dumps((model, x := torch.ones(2), Local.forward(model, x).detach()))
    done = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    assert done.stdout == b"True\n", done.stderr


class OwnState(nn.Identity):
    def __getstate__(self):
        return (copy.deepcopy(vars(self)),)

    def __setstate__(self, state):
        vars(self).update(state[0])


class OwnDeepCopy(nn.Identity):
    def __deepcopy__(self, memo):
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


@pytest.mark.parametrize("cls", [OwnState, OwnDeepCopy])
def test_a_class_may_copy_itself_in_its_own_way(cls):
    Override(model := cls(), lambda args, kwargs: "served")
    twins = copy.copy(model), copy.deepcopy(model), saved(model), copy.copy(copy.deepcopy(model))
    assert [module(1) for module in (model, *twins)] == ["served", 1, 1, 1, 1]


@pytest.mark.parametrize("member", [{"__copy__": id}, {"__del__": lambda self: None}, {"__slots__": ["scale"]}])
def test_a_class_whose_copies_could_not_be_kept_plain_keeps_its_forward(member):
    assert can_override(type("Plain", (nn.Identity,), {})())
    assert not can_override(type("Special", (nn.Identity,), member)())


def test_undo_restores_every_attribute(generated):
    model = make()
    model.out.forward = model.out.forward
    model.out.later = 1
    before = [list(vars(module).items()) for module in model.modules()]
    with apply(model, generated) as handle:
        model.out(X)
    assert [list(vars(module).items()) for module in model.modules()] == before
    assert handle.calls == {"out": 1}


def test_a_wrapper_around_the_forward_outlives_undo(generated):
    handle = apply(model := make(), generated)
    inner = model.forward
    model.forward = types.MethodType(functools.wraps(inner)(lambda self, x: 2 * inner(x)), model)
    with pytest.raises(BundleError, match="already"):
        apply(model, generated)
    handle.undo()
    assert torch.equal(model(X), 2 * make()(X))
    assert not handle.calls


def test_a_class_that_is_patched_later_is_followed_by_the_model_and_its_copies(generated, monkeypatch):
    handle = apply(model := make(), generated)
    model(X)
    monkeypatch.setattr(Block, "forward", lambda self, x: x)
    assert all(one(X) is X for one in (model, copy.copy(model), copy.deepcopy(model)))
    assert handle.calls == {"": 1}


@pytest.mark.full
@pytest.mark.parametrize("serialization_format", ["pickle", "pt2"])
def test_mlflow_saves_and_loads_an_applied_model(generated, tmp_path, serialization_format):
    import mlflow.pytorch

    handle = apply(model := make(), generated)
    model(X)
    options = {"serialization_format": serialization_format, "pip_requirements": [], "input_example": X.numpy()}
    mlflow.pytorch.save_model(model, tmp_path / "model", **options)
    assert_close(mlflow.pytorch.load_model(str(tmp_path / "model"))(X), model(X))
    assert handle.calls[""] >= 2
