"""A function mode of kexp's computes what eager does, although torch hides some keywords from it."""

import ast
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kexp.models.accuracy.conditioning import _Rounding
from kexp.runtime.modes import DROPPED
from kexp.runtime.problem import OnHost
from kexp.user.problem.reference import Float64Mode


@pytest.mark.parametrize("mode", [Float64Mode, OnHost, lambda: _Rounding(0)])
def test_an_l1_loss_keeps_its_weight_under_nested_modes(mode):
    x, target, weight = torch.tensor([[1.0, 5.0], [0.0, 0.0], [3.0, 1.0]])
    with OnHost(), mode():
        loss = F.l1_loss(x, target, reduction="sum", weight=weight)
    assert_close(loss.item(), 8.0, rtol=1e-6, atol=0)


def dropped_by(definition):
    parameters = {each.arg for each in (*definition.args.args, *definition.args.kwonlyargs)}
    for call in ast.walk(definition):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("handle_torch_function"):
            passed = (node for argument in (*call.args[2:], *call.keywords) for node in ast.walk(argument))
            yield from parameters - {node.id for node in passed if isinstance(node, ast.Name)}


@pytest.mark.parametrize("module", [F, torch.functional])
def test_this_torch_drops_no_other_keyword(module):
    definitions = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.FunctionDef)]
    dropped = {(each.name, name) for each in definitions for name in dropped_by(each)}
    assert dropped <= {(function.__name__, name) for function, name in DROPPED.items()}
