import shlex

import hydra
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from kexp.cli.models import next_command
from kexp.errors import KexpError
from kexp.models.extraction import Extracted
from kexp.workflows.config import schema
from kexp.workflows.config.conversion import typed
from kexp.workflows.config.defaults import CONF, configure, options_of
from kexp.workflows.config.overrides import command_line, quoted
from kexp.workflows.extract import search_keys
from kexp.workflows.plan import plan_of
from kexp.workflows.tune import search_config

COMMANDS = ("optimize", "check", "calibrate", "replay", "roofline", "profile", "extract", "reintegrate", "tune")


def composed(command, *overrides):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        values = OmegaConf.to_container(hydra.compose(command, list(overrides)), resolve=True)
    return typed(getattr(schema, f"{command.capitalize()}Config"), values)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_defaults_are_those_that_hydra_composes(command):
    wanted = composed(command)
    assert configure(type(wanted), {}) == wanted


def test_a_profile_is_held_to_the_stability_of_a_decision():
    assert composed("profile").gate.items() <= composed("optimize").gate.items()


@pytest.mark.parametrize("group", ["op", "device", "gate", "family"])
def test_each_option_of_a_group_is_what_hydra_composes(group):
    for option in options_of(group):
        config = configure(schema.OptimizeConfig, {group: option, "gate.threshold": 0.5})
        assert config.as_stored() == composed("optimize", f"{group}={option}", "gate.threshold=0.5").as_stored()
        assert config.given == {group, "gate.threshold"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"op": "sofmax"}, "There is no op=sofmax"), ({"sead": 1}, "Did you mean seed"), ({"seed": "x"}, "type int")],
)
def test_a_bad_key_or_value_is_refused_by_name(keys, message):
    with pytest.raises(KexpError, match=message):
        configure(schema.CheckConfig, keys)


@pytest.mark.parametrize("value", [True, 1.5, None, [1]])
def test_only_a_whole_number_passes_for_one(value):
    with pytest.raises(KexpError, match=r"seed is .*type int"):
        configure(schema.CheckConfig, {"seed": value})


@pytest.mark.parametrize("value", [2024, 1e-05, True, "caf\udce9"])
def test_a_key_for_text_takes_what_hydra_has_read_as_a_number(value):
    assert configure(schema.OptimizeConfig, {"study": value}).study == str(value)


def test_tune_searches_with_the_config_of_the_command_that_extract_prints():
    config = configure(schema.TuneConfig, {"device": "cpu", "threads": 1, "tf32": True})
    target = Extracted("linear", (), {}, op="linear", inputs="/a b/1.pt")
    words = shlex.split(next_command(config, "optimize", search_keys(target, config, config.search)))
    assert words[3:] == [
        *("op=linear", "op.inputs='/a b/1.pt'", "device=cpu", "tf32=true", "threads=1"),
        *("family=cpp", "family.budget=4", "baselines=[eager]", "gate.max_replicates=30", "incumbent=default"),
    ]
    assert search_config(target, config).as_stored() == composed("optimize", *words[3:]).as_stored()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_tune_searches_in_the_dtype_that_the_model_runs_in(tmp_path, dtype):
    torch.save(
        dict.fromkeys(("x", "cos", "sin"), torch.ones(1, 1, 4, 8, dtype=getattr(torch, dtype))), tmp_path / "1.pt"
    )
    config = configure(schema.TuneConfig, {"device": "cpu", "dtype": dtype})
    target = Extracted("rope", (), {}, op="rope", inputs=str(tmp_path / "1.pt"))
    assert [workload.dtype for workload in plan_of(search_config(target, config)).workloads] == [dtype]


@pytest.mark.parametrize("value", ["1e3", "1.10", "0x", "768", "8x64", "./k.py:f", "a b", True, 1e-05, {"rows": 2}])
def test_a_printed_command_gives_back_its_values(value):
    word = shlex.split(command_line("check", {"key": value}))[-1]
    assert str(OverridesParser.create().parse_override(word).value()) == str(value)


@pytest.mark.parametrize("text", ["", "a, b", "it's", "a\\b", "a\\", "a\\\\'b", '"\\"', "é=\\\n"])
def test_hydra_reads_quoted_text_as_it_was(text):
    assert OverridesParser.create().parse_override(quoted("key", text)).value() == text
