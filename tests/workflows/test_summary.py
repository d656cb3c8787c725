from dataclasses import replace

import pytest

from kexp.cli.kernels import show_results
from kexp.cli.model_tables import show_result
from kexp.models.scenario import ModelSpec, Scenario
from kexp.records import Candidate, Hypothesis, Interval, Proposed, ShapeResult
from kexp.search.outcome import caveat_notes, final_verdict
from kexp.workflows.summary import summary

KERNEL = Candidate("cpp", "best", {})
CLEAR, WIDE = Interval(1.13, 1.05, 1.28), Interval(1.13, 0.95, 1.28)


def measured(decision, shape=(1, 8), **speedup):
    figures = {name: dict.fromkeys(["candidate", *speedup], 1) for name in ("time_ns", "p95_ns", "peak_bytes")}
    return ShapeResult(shape, decision, "why", Hypothesis("compute", "", 1, True), KERNEL.sha256, speedup, **figures)


def summary_of(*results, graph_breaks=()):
    return summary([*results, final_verdict(results, 0.01)], dict(graph_breaks))


@pytest.mark.parametrize(
    ("result", "explanation"),
    [
        (measured("promoted", eager=WIDE), "The gate decided on separate replicates"),
        (measured("promoted", eager=Interval(1.1, 1.004, 1.2)), "The gate decided on separate replicates"),
        (measured("promoted", eager=CLEAR, compile=WIDE), "over compile, which the gate does not decide against"),
        (measured("promoted", eager=CLEAR), None),
        (measured("inconclusive", eager=WIDE), None),
    ],
)
def test_a_promotion_beside_an_interval_that_holds_1_says_why_wherever_it_is_shown(result, explanation, capsys):
    show_results([Proposed(result.shape, KERNEL), result], {"checked": "the forward pass only"})
    of_an_op = capsys.readouterr().out
    show_result(Scenario(ModelSpec("tiny", {})), result)
    stored = " ".join(note.text for note in caveat_notes([result]))
    for text in (of_an_op, capsys.readouterr().out, summary_of(result), stored):
        assert explanation in text if explanation else "gate" not in text


def test_a_speedup_from_disturbed_times_is_marked_in_the_tables_and_in_a_models_verdict(capsys):
    result = replace(measured("promoted", eager=CLEAR), disturbance="a busy core")
    show_results([Proposed(result.shape, KERNEL), result], {"checked": "the forward pass only"})
    show_result(Scenario(ModelSpec("tiny", {})), result)
    shown = capsys.readouterr().out
    assert shown.count("doubtful: 1.13x") == shown.count("a doubtful 1.13x") == shown.count("1.13x") / 2 == 2
    assert summary_of(result, result).endswith("eager. The reported times are doubtful: a busy core.")


def test_an_interval_that_pools_sizes_with_no_gain_says_so():
    tied = measured("rejected", (8, 8), eager=Interval(1, 0.8, 1.1))
    assert "includes shapes that were not promoted" in summary_of(measured("promoted", eager=CLEAR), tied)


def test_kernels_are_said_not_to_help_only_where_the_whole_model_was_traced():
    tied = measured("rejected", eager=Interval(1, 0.9, 1.1))
    assert summary_of(tied).startswith("Kernels cannot help here")
    text = summary_of(
        tied, graph_breaks={f"layers.{number}": f"it prints (net.py, line {number})" for number in range(5)}
    )
    assert "cannot help" not in text and "1.00x [0.90, 1.10]" in text
    assert "layers.2: it prints (net.py, line 2); and 2 more" in text


@pytest.mark.parametrize("decision", ["promoted", "inconclusive", "rejected"])
def test_every_verdict_names_each_cause_of_a_graph_break_once(decision):
    breaks = dict.fromkeys(["", "layers.0"], "it prints (net.py, line 7)")
    text = summary_of(measured(decision, eager=CLEAR), graph_breaks=breaks)
    assert text.endswith(" Tracing failed in the top-level module: it prints (net.py, line 7).")
