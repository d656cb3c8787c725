"""One page for several runs: an HTML file, and a run in MLflow that is brought up to date after each of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kexp.files import write_whole
from kexp.templating import templates
from kexp.tracking import glance, summary
from kexp.tracking.charts import Chart
from kexp.tracking.connection import Connection, reach
from kexp.tracking.failures import Refused, Unreachable

_COLOUR = "#1f6fd0"


@dataclass(frozen=True)
class Page:
    kind: str  # study or sweep
    name: str
    headline: str
    charts: Sequence[Chart]
    rows: Sequence[dict[str, str]]  # all with the same columns, one of which is `verdict`

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"

    def write(self, path: Path) -> None:
        template = templates(Path(__file__).parent / "templates", colour=glance.colour).get_template("page.html")
        write_whole(path, template.render(page=self))


def publish(connection: Connection | None, page: Page, path: Path) -> str | None:
    """Write the page to `path` and mirror it. Return its link in the UI; if there is none, a run has said why."""
    page.write(path)
    if connection:
        with suppress(Unreachable, Refused):
            return connection.run_link(reach(connection.store, lambda: _mirror(connection, page, path)), path.name)
    return None


def _mirror(connection: Connection, page: Page, path: Path) -> str:
    from mlflow.entities import RunTag

    client, experiment = connection.client, connection.experiment_id
    own = {"command": page.kind, "page": path.relative_to(connection.store.root).as_posix()}
    found = client.search_runs([experiment], f"tags.page = '{own['page']}'")
    run_id = (found[0] if found else client.create_run(experiment, tags=own, run_name=page.title[:200])).info.run_id
    client.set_terminated(run_id)
    note = summary.markdown(page.headline, page.rows, f"The artifact `{path.name}` has the charts.")
    tags = {"mlflow.note.content": note, "mlflow.runColor": _COLOUR, "verdict": f"{len(page.rows)} runs"}
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
    client.log_artifact(run_id, str(path))
    return run_id
