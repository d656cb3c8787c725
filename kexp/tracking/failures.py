"""Tells an outage of MLflow, which passes, from an error that lasts until someone acts."""

import re
from collections.abc import Iterator

from kexp.errors import KexpError
from kexp.tracking.credentials import without_fragments
from kexp.tracking.store import Store

_CAUSE_LIMIT = 300  # characters
_LOGIN = "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
_ADDRESS = "Check that the tracking URI is the address of an MLflow server."
_BY_STATUS = {
    401: f"It needs valid credentials. {_LOGIN}",
    403: "Ask for permission to write the experiment, or choose another with tracking.experiment=NAME. A server also "
    "answers so to a host name that is not among its --allowed-hosts.",
    404: _ADDRESS,
    413: "Raise the limit on the size of a request, in the server or in its proxy.",
}
_BY_MESSAGE = {  # MLflow and the database drivers give these no type or code of their own
    r"out-of-date database schema|Can't locate revision": "Another version of MLflow made this database. If that was "
    "an older one, back the database up and run `mlflow db upgrade URI`; if a newer one, upgrade MLflow.",
    r"authentication failed|no password supplied|Access denied for user|Login failed|no pg_hba.conf entry|"
    r"(role|database) \S+ does not exist|Unknown database": "Check the user, the password and the database in the URI.",
    r"Can't load plugin": "Check the name of the driver in the URI, as in postgresql+psycopg2://.",
    r"CERTIFICATE_VERIFY_FAILED": "Name the server's certificate in MLFLOW_TRACKING_SERVER_CERT_PATH.",
    r"not in a valid JSON format": f"{_ADDRESS} If it shows a login page, it needs credentials. {_LOGIN}",
    r"Databricks credential|Databricks CLI configuration": "Set DATABRICKS_HOST and DATABRICKS_TOKEN.",
    r"Unable to locate credentials|AccessDenied|InvalidAccessKeyId|ExpiredToken|default credentials were not found": (
        "The artifact store needs credentials of its own. Give them, or start the server with --artifacts-destination."
    ),
}
_PACKAGES = {
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-identity",
    "psycopg": "psycopg psycopg-binary",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
}


class Unreachable(Exception):
    """MLflow is unavailable at the moment. The run can continue without it."""


class RateLimited(Unreachable):
    """The server answered 429."""


class Refused(KexpError):
    """Trying again would not help. The message names the remedy."""


def diagnose(error: Exception, store: Store) -> Unreachable | Refused:
    """What is not known to last is taken for an outage, which loses no work."""
    chain = list(_chain(error))
    text = " ".join(map(str, chain))
    cause = without_fragments(str(chain[-1]), store.uri or "").strip().partition("\n")[0][:_CAUSE_LIMIT].rstrip(".")
    cause = cause or type(chain[-1]).__name__
    status = _http_status(chain, text)
    if status == 429:
        return RateLimited(cause)
    if remedy := _remedy(chain, text, status, store):
        return Refused(f"Cannot use MLflow at {store.destination}: {cause}. {remedy}")
    return Unreachable(cause)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _http_status(chain: list[BaseException], text: str) -> int | None:
    """From urllib3's, MLflow's or requests' wording, since MLflow's own code for an unusual status is 500."""
    from mlflow.exceptions import RestException

    if found := re.search(r"too many (\d{3}) error responses|with error code (\d{3}) !=|(\d{3}) Client Error", text):
        return int(found[found.lastindex or 0])
    reply = next((error for error in chain if isinstance(error, RestException)), None)
    if reply is None:
        return None
    # A proxy's own JSON loses its status. MLflow has raised on the transient ones before it reads a body.
    return reply.get_http_status_code() if "error_code" in reply.json else 400


def _remedy(chain: list[BaseException], text: str, status: int | None, store: Store) -> str | None:
    if missing := next((error.name for error in chain if isinstance(error, ImportError) and error.name), None):
        module = missing.partition(".")[0]
        return f"Its database or artifact store needs a library: pip install {_PACKAGES.get(module, module)}"
    if remedy := next((remedy for pattern, remedy in _BY_MESSAGE.items() if re.search(pattern, text)), None):
        return remedy
    if store.is_server and any(isinstance(error, PermissionError) and error.filename for error in chain):
        return "It keeps artifacts in a folder that is not writable here. Start it with --artifacts-destination."
    if status and 400 <= status < 500 and status not in (408, 499):
        return _BY_STATUS.get(status, "The server rejected the request. Check the tracking URI and the credentials.")
    return None
