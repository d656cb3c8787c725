import json

import pytest

from kexp.errors import KexpError
from kexp.records import Candidate
from kexp.search.study import open_study
from kexp.workflows.config.defaults import read_option
from kexp.workflows.session import gate_of

GATE = gate_of(read_option("gate", "sequential") | {"threshold": 0.01, "max_waiting_share": 0.15, "max_drift": 0.5})
KERNEL = Candidate("file", "k.py", {"kernel.py": "def kernel(x): ..."})


def test_an_interrupted_attempt_stays_spent(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_study(tmp_path, "loop") as study:
        study.begin(GATE)
        assert json.loads((tmp_path / "loop.json").read_text())["spent"] == 1
        raise KeyboardInterrupt
    with open_study(tmp_path, "loop") as study:
        assert study.begin(GATE) == 2


def test_a_promotion_is_refunded_and_its_kernel_is_the_next_incumbent(tmp_path):
    with open_study(tmp_path, "loop") as study:
        study.begin(GATE)
        study.begin(GATE)
        study.promote(GATE, (4, 8), KERNEL)
    with open_study(tmp_path, "loop") as study:
        assert (study.spent, study.incumbents) == (1, {(4, 8): KERNEL})


def test_a_study_refuses_another_subject(tmp_path):
    with open_study(tmp_path, "loop") as study:
        study.insist({"device_model": "one"})
        study.begin(GATE)
    with open_study(tmp_path, "loop") as study, pytest.raises(KexpError, match=r"device_model one.* has another"):
        study.insist({"device_model": "another"})


def test_a_study_is_open_in_one_run_at_a_time(tmp_path):
    with open_study(tmp_path, "loop"), pytest.raises(KexpError, match="Another run"), open_study(tmp_path, "loop"):
        pass


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 1', '"format": 2', "Upgrade"), ("def kernel", "def other", "damaged"), ("{", "", "damaged")],
)
def test_a_damaged_or_later_study_is_refused_and_never_reset(tmp_path, old, new, message):
    with open_study(tmp_path, "loop") as study:
        study.begin(GATE)
        study.promote(GATE, (4, 8), KERNEL)
    study.path.write_text(study.path.read_text().replace(old, new, 1))
    with pytest.raises(KexpError, match=message), open_study(tmp_path, "loop"):
        pass


def test_a_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(KexpError, match="give a name"), open_study(tmp_path, "../loop"):
        pass
