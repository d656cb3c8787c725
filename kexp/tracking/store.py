"""Where runs are kept."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from kexp.tracking.credentials import encoded, redacted

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Store:
    root: Path = field(default_factory=lambda: Path("mlruns"))  # holds the run folders, wherever MLflow is
    uri: str | None = field(default=None, repr=False)  # else MLFLOW_TRACKING_URI, else SQLite in `root`
    experiment: str = ""  # else MLFLOW_EXPERIMENT_NAME, else kexp
    sweep: str | None = None  # the tag that groups the runs that are started in this store

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", Path(self.root).expanduser().resolve())
        object.__setattr__(self, "uri", self.uri or os.environ.get("MLFLOW_TRACKING_URI") or None)
        object.__setattr__(self, "experiment", self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "kexp")

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def pending(self) -> Path:
        """The folder of markers for runs not yet fully in MLflow, so that recovery need not scan all runs."""
        return self.root / "pending"

    @property
    def database(self) -> Path | None:
        """The SQLite file, unless MLflow is elsewhere."""
        if self.uri is None:
            return self.root / "mlflow.db"
        if self.uri.startswith(_SQLITE):
            return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])).resolve()
        return None

    @property
    def tracking_uri(self) -> str:
        return sqlite_uri(self.database) if self.database else encoded(str(self.uri)).rstrip("/")

    @property
    def is_server(self) -> bool:
        """Whether MLflow is a service, which has its own UI and decides where artifacts go."""
        return self.is_databricks or self.tracking_uri.startswith(("http://", "https://"))

    @property
    def is_databricks(self) -> bool:
        return self.tracking_uri.startswith("databricks")

    @property
    def destination(self) -> str:
        """Identifies the MLflow store with no secret, and in a way that survives a move of `root`."""
        if self.database and self.database.is_relative_to(self.root):
            return self.database.relative_to(self.root).as_posix()
        return redacted(self.tracking_uri)


def sqlite_uri(database: Path) -> str:
    """SQLAlchemy decodes the path from 2.1 on. Unquoted, a folder with `?` or `%20` in its name opens another file."""
    return _SQLITE + str(database).replace("%", "%25").replace("?", "%3F")
