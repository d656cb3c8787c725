import pytest

from kexp.errors import KexpError
from kexp.workflows.check import check
from kexp.workflows.config.defaults import configure
from kexp.workflows.config.schema import CheckConfig, OptimizeConfig
from kexp.workflows.suite import optimize_suite

KEYS = {"op": "file", "op.path": ".", "device": "cpu"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "1_a.py").write_text("batch_size = 4\nclass Model: ...\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "float8"}, "dtype is 'float8'"),
        ({"family": "file"}, "needs your kernel"),
        ({"shape": "8x8"}, "draws its own inputs"),
        ({"limits.timeout_s": 0}, "above 0"),
        ({"study": "all"}, "for one problem"),
        ({"baselines": ["eager", "k.py"]}, "for one problem"),
        ({"candidate": "1_a.py"}, "folder of solutions"),
        ({"op.sizes": {"batch": 2}}, "sets 'batch'"),
    ],
)
def test_a_key_that_is_wrong_for_every_problem_is_refused_before_any_run(folder, keys, message):
    with pytest.raises(KexpError, match=message):
        optimize_suite(configure(OptimizeConfig, KEYS | keys))
    assert not (folder / "mlruns").exists()


def test_check_takes_no_folder_of_problems():
    with pytest.raises(KexpError, match="only `optimize` runs a suite"):
        check(configure(CheckConfig, KEYS | {"candidate": "1_a.py"}))
