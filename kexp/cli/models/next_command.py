"""The command that a stage prints for the stage after it."""

import re
import shlex
from collections.abc import Mapping

from kexp.tracking.store import without_passwords
from kexp.workflows.config.overrides import quoted
from kexp.workflows.config.schema import CommonConfig


def next_command(config: CommonConfig, command: str, keys: Mapping[str, object]) -> str:
    """It logs where this one does. An address with a password is not printed."""
    keys, uri = dict(keys), config.tracking.uri
    if uri and "tracking.uri" in config.given and uri == without_passwords(uri):
        keys["tracking.uri"] = uri
    if "tracking.experiment" in config.given:
        keys["tracking.experiment"] = config.tracking.experiment
    return shlex.join(["python", "-m", f"kexp.{command}", *(_override(key, value) for key, value in keys.items())])


def _override(key: str, value: object) -> str:
    match value:
        case bool():
            return f"{key}={str(value).lower()}"
        case list():
            return f"{key}=[{','.join(value)}]"
        case str() if key != "run" and not re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII):
            return quoted(key, value)
    return f"{key}={value}"
