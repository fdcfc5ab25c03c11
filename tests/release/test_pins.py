"""What the first release gave must stay. A failure here is never mended by editing a sample."""

import importlib
import inspect
import pkgutil
import re

import pytest
import torch

import sparsetrain as st
from sparsetrain import sweep
from sparsetrain.config.composing import compose_config
from sparsetrain.config.job_binding import bind_job
from sparsetrain.experiments.config_keys import digest as digest_of
from tests.support.released import from_plain, pinned, sparsified, write_every_dataset
from tests.support.small_models import train


@pytest.mark.parametrize(("line", "digest"), pinned("digests").items())
def test_a_config_keeps_its_digest(line, digest):
    assert digest_of(bind_job(compose_config(line.split())).config) == digest


@pytest.mark.parametrize(("line", "name"), pinned("folder_names").items())
def test_a_command_keeps_its_folder(line, name, capsys):
    """These names also hold the checksums of the data."""
    write_every_dataset()
    assert sweep.main([*line.split(), "--dry-run"]) == 0
    assert re.search(r"\S+-seed\d-\S+", capsys.readouterr().out)[0] == name


def test_every_released_module_imports():
    for name in pinned("modules"):
        assert importlib.import_module(name).__name__ == name


@pytest.mark.parametrize("path", pinned("signatures"))
def test_a_public_name_takes_its_released_arguments(path):
    found, released = pkgutil.resolve_name(path), pinned("signatures")[path]
    if not released:
        return
    parameters = {n: p for n, p in inspect.signature(found).parameters.items() if n != "self"}
    positional = [name for name, kind, *_ in released if kind != "KEYWORD_ONLY"]
    assert list(parameters)[: len(positional)] == positional
    for name, kind, *default in released:
        parameter = parameters.pop(name)
        assert parameter.kind.name == kind
        if default:
            assert parameter.default is not parameter.empty
            assert default[0] in ("...", repr(parameter.default))
    assert [name for name, p in parameters.items() if p.default is p.empty] == []


@pytest.mark.parametrize("method", pinned("state_dict_keys"))
def test_a_masked_model_keeps_the_keys_of_its_state_dict(method):
    model, optimizer, _ = sparsified(method)
    st.freeze(model, optimizer, frozen={"0.bias": torch.ones(12, dtype=torch.bool)})
    assert list(model.state_dict()) == pinned("state_dict_keys")[method]


@pytest.mark.parametrize("method", pinned("states"))
def test_training_goes_on_from_released_states_as_it_did_then(method):
    """The sample has the three states after 8 steps, and the weights after 8 more."""
    saved = {key: from_plain(state) for key, state in pinned("states")[method].items()}
    model, optimizer, sparsifier = sparsified(method)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    sparsifier.load_state_dict(saved["sparsifier"])
    state = sparsifier.state_dict()
    for key, value in saved["sparsifier"].items():
        if key != "format":
            torch.testing.assert_close(state[key], value, rtol=0, atol=0)
    train(model, optimizer, 8, first=8)
    torch.testing.assert_close(st.bake(model).state_dict(), saved["later"], rtol=0, atol=1e-5)
