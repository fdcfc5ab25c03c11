"""Adding a key after a release is safe, and released paths lead to the code that has moved."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

import sparsetrain as st
from sparsetrain import models
from sparsetrain.config.composing import compose_config
from sparsetrain.config.job_binding import bind_job
from sparsetrain.experiments.config_keys import digest, identity_of
from sparsetrain.key_roles import CIRCUMSTANCE, added, roles_of
from sparsetrain.records.identity import Identity
from tests.support import TOY, run
from tests.support.released import pinned
from tests.support.run_files import stages
from tests.support.small_models import mlp, sgd


def test_a_field_says_whether_it_counts_and_which_value_is_the_older_one():
    @dataclass
    class Settings:
        epochs: int = 1
        cutout: Annotated[tuple, added(older=(0, 0))] = (0, 0)
        verbose: Annotated[bool, CIRCUMSTANCE] = False

    old, same, other = (
        Identity({"epochs": 1, **more}, roles_of(Settings))
        for more in ({}, {"cutout": [0.0, 0], "verbose": True}, {"cutout": [4, 4]})
    )
    assert old.digest == same.digest != other.digest
    assert other.differences(old.config) == ["cutout: [0, 0] there, [4, 4] now"]


def test_a_new_argument_of_a_shipped_target_keeps_the_released_digest(monkeypatch):
    def lenet(width: float, init: str, dropout: Annotated[float, added(older=0)] = 0.0): ...

    monkeypatch.setattr(models, "lenet_300_100", lenet)
    config = bind_job(compose_config(["model=lenet_300_100"])).config
    assert config["model"]["dropout"] == 0
    assert digest(config) == pinned("digests")["model=lenet_300_100"]
    changed = bind_job(compose_config(["+model.dropout=0.5"])).config
    assert identity_of(changed).differences(config) == ["model.dropout: 0 there, 0.5 now"]


def test_a_released_target_path_still_runs():
    moved = ("schedule._target_=sparsetrain.training.rates.cosine", "train.steps=3")
    assert stages(run(*TOY, *moved)) == stages(run(*TOY, "train.steps=3", out="usual"))


def test_a_sparsifier_shows_only_what_users_may_call_and_keeps_the_rest():
    sparsifier = st.sparsify(model := mlp(), sgd(model), st.methods.magnitude(0.5))
    assert [name for name in dir(sparsifier) if not name.startswith("_")] == [
        *("attach", "last_update", "load_state_dict", "masks", "remove", "report", "set_masks"),
        *("state_dict", "step"),
    ]
    with sparsifier.rewound_afterwards():
        sparsifier.set_masks({"0.weight": torch.ones(12, 8, dtype=torch.bool)})
    assert sparsifier.report().sparsity == 0.5
    with pytest.raises(AttributeError, match="mask"):
        sparsifier.mask  # noqa: B018


@pytest.mark.parametrize(
    ("name", "one_shot", "updates", "keeps"),
    [
        *[(name, True, False, False) for name in ("magnitude", "snip", "static")],
        *[(name, False, True, False) for name in ("gmp", "rigl", "acdc")],
        *[(name, False, True, True) for name in ("dpf", "topkast", "movement", "edge_popup")],
    ],
)
def test_a_method_states_what_it_does(name, one_shot, updates, keeps):
    method = getattr(st.methods, name)(0.5)
    stated = (method.is_one_shot, method.updates_masks, method.keeps_pruned_values)
    assert stated == (one_shot, updates, keeps)
