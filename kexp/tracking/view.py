"""The shared view that kexp's links open in the MLflow UI. Its format is the UI's own, which ignores unknown keys."""

import json

NAME = "kexp"
TAG = f"mlflow.sharedViewState.{NAME}"  # of the experiment

# In order, in pixels. On a laptop, the assistant's panel leaves room for the name and the first two alone.
_WIDTHS = {
    "tags.`verdict`": 105,
    "tags.`speedup`": 150,
    "metrics.`speedup/eager`": 125,
    "metrics.`speedup/compile`": 135,
    **{f"params.`{key}`": 100 for key in ("op", "shape", "dtype", "device", "study")},
    "tags.`sweep`": 100,
}
_SECTIONS = ("best", "speedup")  # of the charts; the UI adds the others below them
_SECTION = {"display": True, "columns": 2, "isReordered": True}  # or the UI would sort its charts, the speedup last
_FIRST_CHART = {"uuid": "1", "type": "BAR", "metricSectionId": "best", "metricKey": "best/speedup", "isGenerated": True}

STATE = json.dumps(
    {
        "selectedColumns": list(_WIDTHS),
        "columnOrder": list(_WIDTHS),
        "columnWidths": _WIDTHS,
        # The table loads 100 runs at a time. The filter leaves out the candidates, which fill it after five commands.
        "searchFilter": "tags.command != ''",
        "compareRunCharts": [_FIRST_CHART],
        "compareRunSections": [{"uuid": name, "name": name, **_SECTION} for name in _SECTIONS],
        "isAccordionReordered": True,
    }
)
