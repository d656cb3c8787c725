"""Keeps a tracking URI's secrets from Hydra, which writes its overrides and its config to a launcher's files."""

import itertools
import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from kexp.tracking.credentials import SCHEME, redacted, without_secrets
from kexp.workflows.config.overrides import quoted

REDACTING_CALLBACK = f"+hydra.callbacks.redacting._target_={__name__}.Redacting"


def concealed(word: str) -> list[str]:
    """The words to give Hydra for this one. Secrets move to the environment, which a launcher's jobs inherit."""
    key, _, text = word.partition("=")
    name = key.lstrip("+~")
    if word.startswith("-") and "://" in word:  # argparse will quote it in its complaint
        return [without_secrets(word)]
    if name not in ("tracking", "tracking.uri") or redacted(text) == text:
        return [word]
    values = _values(word, text)
    if isinstance(values[0], dict):
        parts = (f"{key}.{k}=null" if v is None else quoted(f"{key}.{k}", str(v)) for k, v in values[0].items())
        return [each for part in parts for each in concealed(part)]
    choices = (quoted("", redacted(str(value), _in_environment)).removeprefix("=") for value in values)
    return [f"{key}={','.join(choices)}"]


def _values(word: str, text: str) -> list[Any]:
    """As Hydra reads them. A comma separates URIs only if each part is one, and else belongs to a password."""
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:
        return [text]
    if not override.is_sweep_override():
        return [override.value()]
    values = [str(value).strip("'\"") for value in override.sweep_iterator(Transformer.encode)]
    return values if all(re.match(SCHEME, value) for value in values) else [text]


def _in_environment(secret: str) -> str:
    if "${oc.env:" in secret:
        return secret
    name = next(name for number in itertools.count() if (name := f"KEXP_SECRET_{number}") not in os.environ)
    os.environ[name] = secret
    return f"${{oc.env:{name}}}"


class Redacting(Callback):
    """For a URI from a YAML file. Each job composes its config anew, so the copies that are saved need none."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _redact(config)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        for each in (config, job_return.cfg):
            _redact(each)


def _redact(config: Any) -> None:
    tracking: Any = OmegaConf.to_container(config.tracking, resolve=False)
    if isinstance(uri := tracking.get("uri"), str):
        config.tracking.uri = redacted(uri)
