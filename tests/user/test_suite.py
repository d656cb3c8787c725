"""Folders of problems and of solutions, as people have them."""

import pytest

from kexp.errors import KexpError
from kexp.user.suite import read_suite

PROBLEM = "class Model:\n    pass\n\ndef get_inputs():\n    pass\n"
SOLUTION = "class ModelNew:\n    pass\n"


def write(folder, names, text=PROBLEM):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def matches(suite):
    return {problem.name: [each.name for each in solutions] for problem, solutions in suite.problems.items()}


def test_problems_come_in_natural_order_level_by_level(tmp_path):
    names = ["level2/2_x.py", "level2/10_x.PY", "level2/a.py", "level2/B.py", "level10/1_x.py"]
    assert list(matches(read_suite(write(tmp_path, names[::-1])))) == names


def test_stray_files_are_no_problems_and_the_python_ones_are_named(tmp_path):
    hidden = ["._1_a.py", ".ipynb_checkpoints/1_a.py", "mlruns/runs/1_a.py", "env/lib/1_a.py", "env/pyvenv.cfg"]
    write(tmp_path, ["1_a.py", "1_a.py~", "notes.txt", "old.py/notes.txt", *hidden])
    write(tmp_path, ["__init__.py", "run_all.py", "01_helpers.py"], "print(module.get_inputs())\n")
    write(tmp_path, ["level_1_problem_1_sample_0_kernel.py"], PROBLEM + SOLUTION)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.py").symlink_to(tmp_path / "nowhere")
    suite = read_suite(tmp_path)
    assert list(matches(suite)) == ["1_a.py"]
    assert len(suite.unused) == 5 and "run_all.py" in suite.unused


@pytest.mark.parametrize(
    "content",
    [
        PROBLEM + "def (",
        PROBLEM.encode("utf-16"),
        PROBLEM.encode("utf-8-sig"),
        "class Model: ...",
        "from a import Model",
    ],
    ids=["a syntax error", "UTF-16", "a byte order mark", "no inputs", "an imported model"],
)
def test_a_numbered_problem_counts_even_if_it_cannot_run(tmp_path, content):
    assert list(matches(read_suite(write(tmp_path, ["3_a.py"], content)))) == ["3_a.py"]


def test_solutions_are_matched_by_path_by_name_and_by_kernelbenchs_numbers(tmp_path):
    problems = write(tmp_path / "p", ["level1/2_a.py", "level1/23_b.py", "level2/2_a.py", "level2/23_c.py", "d.py"])
    samples = [f"level_1_problem_23_sample_{number}_kernel.py" for number in (2, 10)]
    solutions = write(tmp_path / "s", ["level2/2_a.py", "D.PY", *samples, "helper.py"], SOLUTION)
    suite = read_suite(problems, solutions)
    assert matches(suite) == {
        "d.py": ["D.PY"],
        "level1/2_a.py": [],
        "level1/23_b.py": samples,
        "level2/2_a.py": ["level2/2_a.py"],
        "level2/23_c.py": [],
    }
    assert suite.unused == ["helper.py"]
    assert matches(read_suite(problems / "level2", solutions)) == {"2_a.py": ["level2/2_a.py"], "23_c.py": []}


def test_solutions_may_lie_among_the_problems(tmp_path):
    write(write(tmp_path, ["1_a.py"]), ["mine/1_a.py"], PROBLEM + SOLUTION)
    assert matches(read_suite(tmp_path, tmp_path / "mine")) == {"1_a.py": ["1_a.py"]}


@pytest.mark.parametrize(
    ("problems", "solutions", "message"),
    [
        (["notes.txt"], ["1_a.py"], "defines a problem"),
        (["1_a.py"], ["other.py"], "named after a problem"),
        (["level1/1_a.py", "level2/1_a.py"], ["1_a.py"], "could be for level1/1_a.py or level2/1_a.py"),
        (["1_a.py"], [f"level_{level}_problem_1_sample_0_kernel.py" for level in (1, 2)], "solutions of 2 levels"),
    ],
)
def test_a_folder_that_allows_no_score_is_refused(tmp_path, problems, solutions, message):
    with pytest.raises(KexpError, match=message):
        read_suite(write(tmp_path / "p", problems), write(tmp_path / "s", solutions, SOLUTION))
