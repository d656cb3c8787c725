"""A command writes its run to a fresh folder as it goes, and MLflow mirrors that folder."""

from kexp.tracking.folder import StoredRun
from kexp.tracking.lookup import find_run
from kexp.tracking.run import Run, start_run
from kexp.tracking.store import Store

__all__ = ["Run", "Store", "StoredRun", "find_run", "start_run"]
