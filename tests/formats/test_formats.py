"""What earlier versions stored must keep opening. Each numbered folder is a store that one format wrote.

Never regenerate a sample to make a test pass. A new format gets a new folder.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from kexp import runtime
from kexp.errors import KexpError
from kexp.records import Decided, ShapeResult
from kexp.runtime import packed
from kexp.runtime.kernel import import_entry
from kexp.search.study import open_study
from kexp.tracking import Store, find_run
from kexp.tracking.integrity import check_sources
from kexp.tracking.report import write_reports

STORES = sorted(runs.parent for runs in Path(__file__).parent.glob("[0-9]*/runs"))
BUNDLES = sorted(Path(__file__).parent.glob("[0-9]*/bundles"))


@pytest.fixture(params=STORES, ids=lambda path: path.name)
def run(request, tmp_path):
    return find_run(Store(shutil.copytree(request.param, tmp_path / "mlruns")), "last")


def test_the_run_folder_and_its_result_open(run):
    records = run.records()
    assert check_sources(run, records) == 3
    (shape,) = (record for record in records if isinstance(record, ShapeResult))
    assert (run.result["run_id"], run.result["decision"]) == (run.id, shape.decision)
    write_reports(run)
    assert "Promoted" in (run.folder / "report.html").read_text()


def test_the_study_opens(run, tmp_path):
    (decided,) = (record for record in run.records() if isinstance(record, Decided))
    with open_study(tmp_path / "mlruns" / "studies", "sample") as study:
        assert study.incumbents[decided.shape].sha256 == decided.candidate


def test_the_bundle_runs(run):
    x = torch.arange(512.0).reshape(8, 64)
    assert torch.equal(runtime.load(run.folder / "bundle")(x), 16 * x)


def test_a_run_of_a_later_format_asks_for_an_upgrade(run):
    run.manifest.format = 1000
    run.save_manifest()
    with pytest.raises(KexpError, match="Upgrade kexp"):
        run.open(run.folder)


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda path: path.parent.name)
def test_a_generated_kernels_bundle_runs_without_its_binary(folder):
    x, weight, bias = torch.ones(3, 40), torch.full((70, 40), 0.5), torch.arange(70.0)
    kernel = runtime.load(folder / "linear")
    assert torch.equal(kernel(x, weight, bias), (20 + bias).expand(3, 70))
    assert packed.report([weight]).copies == 1


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda path: path.parent.name)
def test_a_models_bundle_applies_without_its_binaries(folder):
    model, x = import_entry(folder, "model.py:Model")().eval(), torch.randn(3, 7, 64)
    with torch.no_grad():
        wanted = model(x)
        with runtime.apply(model, folder / "model") as handle:
            torch.testing.assert_close(model(x), wanted)
    assert (handle.calls, handle.fallbacks) == ({"": 1}, {})


def test_a_released_decoder_runs_its_rope_and_fills_its_cache():
    model = import_entry(BUNDLES[0], "decoder.py:Model")().eval()
    play, x = sys.modules[type(model).__module__].play, torch.randn(3, 9, 64)
    with torch.no_grad():
        wanted = play(model, x)
        with runtime.apply(model, BUNDLES[0] / "decoder") as handle:
            torch.testing.assert_close(play(model, x), wanted)
    assert (handle.calls, handle.fallbacks) == ({"": 3}, {})
    assert any(label.startswith("rope") for label in handle.kernel_calls)


@pytest.mark.full
def test_a_bundle_of_format_3_runs_its_sequence_and_updates_both_kinds_of_cache():
    folder = Path(__file__).parent / "3"
    model = import_entry(folder, "caches.py:Model")().eval()
    play = sys.modules[type(model).__module__].play
    with torch.no_grad():
        wanted = play(model, 600)
        with runtime.apply(model, folder / "caches", strict=True) as handle:
            torch.testing.assert_close(found := play(model, 600), wanted)
    assert handle.calls == {"": 3}
    assert not found[1]["keys"].is_contiguous()


INTERPRETED = """
import pathlib, sys, torch
from kexp import runtime
from kexp.runtime.kernel import import_entry
from triton.runtime.interpreter import InterpretedFunction

folder, launches, run = pathlib.Path(sys.argv[1]), [], InterpretedFunction.run
InterpretedFunction.run = lambda *args, **kwargs: launches.append(run(*args, **kwargs))
torch.set_grad_enabled(False)
model, x = import_entry(folder, "model.py:Model")().eval(), torch.randn(2, 5, 64)
normed, wanted = model.norm(x), model(x)
torch.testing.assert_close(runtime.load(folder / "triton_layernorm")(x, *model.norm.parameters(), 1e-5), normed)
handle = runtime.apply(model, folder / "triton_model")
torch.testing.assert_close(model(x), wanted)
print(len(launches), handle.calls)
"""


@pytest.mark.full
def test_released_triton_kernels_run_alone_and_in_a_model(python, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert python("-c", INTERPRETED, BUNDLES[0]).communicate()[0] == "2 {'': 1}\n"
