"""A handle says what falls back and why, `strict` raises there, and a bundle that serves nothing costs little."""

import contextlib
import sys

import pytest
import torch
from torch import nn

from kexp.models.sources import tiny
from kexp.runtime import FallbackError, apply, idle, native
from kexp.runtime.fallbacks import OTHER_ARGUMENTS
from tests.runtime import block
from tests.runtime.block import X
from tests.runtime.decoder import make, tokens


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x, mask=None, scale=1, **others):
        y = self.linear(x.float()) * scale
        return y if mask is None or mask.all() else -y


MASK = torch.ones(2, dtype=torch.bool)
CALLS = {
    "it was given `types`, and was traced without": {"types": 0},
    "it was not given `scale`, as it was when traced": {"scale": ...},
    "`x` has dtype torch.float64, and was traced with torch.float32": {"x": X.double()},
    "`x` has rank 2, and was traced with 3": {"x": X[0]},
    "`x.shape[0]` is 0, which was not traced": {"x": X[:0]},
    "`scale` is 3, and was traced as 2": {"scale": 3},
    "`mask` is None, and was traced as a plain tensor": {"mask": None},
    "`mask.all()` is False, which was not traced": {"mask": ~MASK},
}


def test_the_argument_that_differs_is_named(bundle_of):
    model, traced = Options().eval(), {"x": X, "mask": MASK, "scale": 2}
    bundle = bundle_of(model, lambda model: model(**traced))
    for text, change in CALLS.items():
        call = {name: value for name, value in (traced | change).items() if value is not ...}
        with apply(model, bundle) as handle:
            model(**traced), model(**call), model(**call)
            assert f"the model (2 calls): {text}. Call it as it was called during tuning" in handle.explain()
            assert set(handle.fallbacks) == {OTHER_ARGUMENTS}
        with apply(model, bundle, strict=True) as handle:
            with pytest.raises(FallbackError) as raised:
                model(**call)
            model(**traced)
        assert text in str(raised.value)
        assert handle.calls == {"": 1}


class Positional(Options):
    @torch.no_grad()
    def forward(self, x, scale):
        return self.linear(x) * scale


def test_another_way_of_passing_the_arguments_is_named(bundle_of):
    handle = apply(model := Positional().eval(), bundle_of(model, (X, 2)))
    model(X, scale=2)
    assert "it was given 1 of its arguments by position, and was traced with 0 or 2" in handle.explain()


def test_a_released_bundle_names_the_argument_too(stored):

    handle = apply(model := block.make(), stored)
    model.out(X[0])
    assert "out (1 call): `input` has rank 2, and was traced with 3" in repr(handle)


def test_the_report_lists_modules_with_alike_layers_on_one_line(bundle):
    handle = apply(model := nn.ModuleDict({"decoder": make(), "extra": nn.Linear(2, 2)}).eval(), bundle)
    assert "Ready, but not called yet:\n  decoder\n" in handle.explain()
    model.decoder(*tokens(), None)
    model.decoder(*tokens())
    assert repr(handle).splitlines() == [
        "kexp bundle: 5 calls served, 1 fell back.",
        "Served:",
        "  decoder (1 call)",
        "  decoder.layers.0 and 1 like it (2 calls)",
        "  decoder.norm (1 call)",
        "  decoder.head (1 call)",
        "Not served:",
        "  decoder (1 call): it was not given `past_key_values`, as it was when traced. "
        "Call it as it was called during tuning, or tune again with this call.",
        "Not in the bundle, so run as written:",
        "  extra",
    ]


def test_each_cause_is_reported_once(bundle):
    handle = apply(model := make(), bundle)
    model.layers[1].mlp_norm = nn.Identity().eval()
    model.layers[0].up.register_forward_hook(lambda *_: None)
    model(*tokens(), None)
    causes = handle.explain().partition("Not served:\n")[2].splitlines()
    assert causes[0] == "  the model (1 call): modules inside it have hooks. Remove the hooks."
    assert [cause.partition(",")[0] for cause in causes[1:]] == ["  layers.1 (1 call): mlp_norm is a Identity of []"]


@contextlib.contextmanager
def changed(change, restore):
    change()
    yield
    restore()


CAUSES = {
    "gradients": (lambda model: torch.enable_grad(), "gradients are on.*torch.no_grad"),
    "training mode": (lambda model: changed(model.train, model.eval), r"training mode\. Call model\.eval"),
    "autocast": (lambda model: torch.autocast("cpu"), "autocast is on"),
    "dtype": (lambda model: changed(model.double, model.float), r"weight is a torch.float64.*'cpu', torch\.float32"),
}


def python_calls(function):
    """Count the calls of Python and C functions, which is what a fallback costs."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("name", CAUSES)
def test_a_bundle_that_serves_nothing_warns_once_costs_little_and_recovers(bundle, name):
    (cause, text), model, eager, call = CAUSES[name], make(), make(), (*tokens(), None)
    handle = apply(model, bundle)
    with cause(model), cause(eager):
        with pytest.warns(UserWarning, match=text) as caught:
            model(*call), model(*call), eager(*call)
        assert (len(caught), handle.calls) == (1, {})
        counted = sum(handle.fallbacks.values())
        assert python_calls(lambda: model(*call)) - python_calls(lambda: eager(*call)) <= 12  # for 21 regions
        assert sum(handle.fallbacks.values()) == counted + 1
        assert handle.explain().splitlines()[1:] == ["Not served:", handle.explain().splitlines()[2]]
    model.head(X), model(*call)
    assert handle.calls == {"": 1, "head": 1}


def linear(self, input):
    return input @ self.weight.T + (0 if self.bias is None else self.bias)


def norm(self, x):
    return self.weight * x / x.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("attribute", ["forward", "__code__"])
def test_a_bundle_whose_code_has_changed_costs_little_and_recovers(bundle, monkeypatch, attribute):
    handle, eager, call = apply(model := make(), bundle), make(), (*tokens(), None)
    with monkeypatch.context() as patch:
        for cls, code in ((nn.Linear, linear), (tiny.Norm, norm)):
            owner, value = (cls, code) if attribute == "forward" else (cls.forward, code.__code__)
            patch.setattr(owner, attribute, value)
        model(*call), model(*call), eager(*call)
        assert python_calls(lambda: model(*call)) - python_calls(lambda: eager(*call)) <= 24  # for 21 regions
        assert handle.calls == {}
    model.head(X), model(*call)
    assert handle.calls == {"": 1, "head": 1}


def test_the_regions_that_changed_code_does_not_touch_are_still_served(bundle, monkeypatch):
    handle, call = apply(model := make(), bundle), (*tokens(), None)
    monkeypatch.setattr(tiny.Norm, "forward", norm)
    for _ in range(4):
        torch.testing.assert_close(model(*call), make()(*call))
    assert (handle.calls["head"], handle.calls["layers.1.up"]) == (4, 4)


def test_a_bundle_whose_kernels_cannot_load_warns_once_and_costs_little(bundle, monkeypatch):
    monkeypatch.setattr(native, "cpu_features", lambda: frozenset(["other"]))
    monkeypatch.setenv("CXX", "no-such-compiler")
    model, eager, call = make(), make(), (*tokens(), None)
    with pytest.warns(UserWarning, match="cannot run here") as caught:
        apply(model, bundle), model(*call), model(*call), eager(*call)
    assert len(caught) == 1
    assert python_calls(lambda: model(*call)) - python_calls(lambda: eager(*call)) <= 12


@pytest.mark.parametrize("name", CAUSES)
def test_strict_raises_for_as_long_as_the_cause_lasts(bundle, name):
    (cause, text), model, call = CAUSES[name], make(), (*tokens(), None)
    handle = apply(model, bundle, strict=True)
    with cause(model):
        for _ in range(2):
            with pytest.raises(FallbackError, match=text):
                model(*call)
    model(*call)
    assert handle.calls == {"": 1}


@pytest.mark.filterwarnings("ignore:.*cannot use the bundle")
@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: model.requires_grad_(False),
        lambda model: model._modules.update(make().requires_grad_(False)._modules),
    ],
)
def test_frozen_or_replaced_weights_end_a_fallback_for_gradients(bundle, freeze):
    handle, call = apply(model := make(), bundle), (*tokens(), None)
    with torch.enable_grad():
        model(*call)
        freeze(model)
        model(*call)
    assert handle.calls == {"": 1}


@pytest.mark.filterwarnings("ignore:.*cannot use the bundle")
def test_a_part_is_served_as_soon_as_its_own_cause_is_gone(bundle):
    handle, call = apply(model := make(), bundle), (*tokens(), None)
    with torch.enable_grad():
        model(*call), model(*call)
        model.requires_grad_(False).head.requires_grad_()
        assert model(*call)["logits"].requires_grad
    assert handle.calls == {"layers.0": 1, "layers.1": 1, "norm": 1}


@pytest.mark.filterwarnings("ignore:.*cannot use the bundle")
def test_a_bypassed_part_is_tried_again_now_and_then(bundle, monkeypatch):
    monkeypatch.setattr(idle, "RECHECK_CALLS", 4)
    handle, call = apply(model := make(), bundle), (*tokens(), None)
    model.tokens.requires_grad_(False), model.positions.requires_grad_(False)
    with torch.enable_grad():
        model(*call), model(*call)
        model.layers[0].attention_norm.weight = nn.Parameter(torch.ones(64), requires_grad=False)
        model(*call), model(*call)
    assert "layers.0.attention_norm" in handle.calls


@pytest.mark.filterwarnings("ignore:.*cannot use the bundle")
def test_an_error_or_an_undo_during_an_unserved_call_leaves_the_model_whole(bundle):
    handle, (ids, mask) = apply(model := make().train(), bundle), tokens()
    model(ids, mask)
    with pytest.raises(IndexError):
        model(ids + 999, mask)
    model.eval().head(X)
    assert handle.calls == {"head": 1}
    model.train().norm.register_forward_hook(lambda *_: handle.undo())
    model(ids, mask)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.filterwarnings("ignore:.*cannot use the bundle")
@pytest.mark.parametrize("is_unwrapped", [True, False])
def test_a_forward_that_an_unserved_call_wraps_gets_its_region_back_once_unwrapped(bundle, is_unwrapped):
    handle, call, seen = apply(model := make().train(), bundle), (*tokens(), None), []
    head, ours = model.head, model.head.forward

    def wrap(*_):
        seen.append(plain := head.forward)
        head.forward = lambda x: -plain(x)

    model(*call)
    hooks = [model.norm.register_forward_hook(wrap)]
    hooks += [head.register_forward_hook(lambda *_: setattr(head, "forward", seen[0]))] if is_unwrapped else []
    torch.testing.assert_close(model(*call)["logits"], -make()(*call)["logits"])
    for hook in hooks:
        hook.remove()
    assert seen[0].__func__ is nn.Linear.forward  # the call ran past the region
    assert (head.forward is ours) == is_unwrapped
    torch.testing.assert_close(head.eval()(X), make().head(X) * (1 if is_unwrapped else -1))
    assert handle.calls == ({"head": 1} if is_unwrapped else {})


def test_an_input_that_needs_a_gradient_is_named_and_only_it_falls_back(bundle):
    handle = apply(model := make().requires_grad_(False), bundle)
    with torch.enable_grad(), pytest.warns(UserWarning, match="`input` requires a gradient.*no_grad"):
        assert all(model.head(X.clone().requires_grad_()).requires_grad for _ in range(2))
    model.head(X.clone().requires_grad_())
    assert (handle.calls, handle.fallbacks) == ({"head": 1}, {OTHER_ARGUMENTS: 2})


def test_a_wrong_dtype_at_apply_is_one_warning_in_all(bundle):
    with pytest.warns(UserWarning, match="torch.bfloat16") as caught:
        apply(model := make().bfloat16(), bundle), model(*tokens(), None)
    assert len(caught) == 1


def test_strict_refuses_at_once_what_would_fall_back_and_changes_nothing(bundle):
    with pytest.raises(FallbackError, match=r"torch\.bfloat16"):
        apply(model := make().bfloat16(), bundle, strict=True)
    assert not any("forward" in vars(module) for module in model.modules())
    (model := make()).head.forward = torch.neg
    with pytest.raises(FallbackError, match="head cannot use the bundle: its forward"):
        apply(model, bundle, strict=True)
