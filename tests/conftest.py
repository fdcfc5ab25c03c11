import gc
import os
import sys
from pathlib import Path

import hypothesis
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from sparsetrain.config import composing, group_files
from sparsetrain.data import download
from tests.support import remembered_configs
from tests.support.own_code import forget_modules

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("quick")

# Child processes inherit these, so no test reaches an outside host or fights over the cores.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.pop("WANDB_API_KEY", None)
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
torch.set_num_threads(1)
SIMULATED = Path(__file__).resolve().parent / "simulated"


def is_simulating(config):
    """A registered device stays for good, and `device=auto` takes it, so its tests run apart."""
    return any(
        Path(argument.partition("::")[0]).resolve().is_relative_to(SIMULATED)
        for argument in config.args
    )


def pytest_configure(config):
    if is_simulating(config):
        from tests.support import simulated_device

        simulated_device.register()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every library, and what those make is no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    return True if collection_path == SIMULATED and not is_simulating(config) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slurm") and not os.environ.get("SPARSETRAIN_TEST_SLURM"):
        pytest.skip("needs scripts/with_slurm")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / ".home" / name))
    monkeypatch.setattr(download, "_PAUSES", (0, 0, 0))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """A run collects garbage after each stage, which would walk every library imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def composed_once():
    with composing.composer() as composer, pytest.MonkeyPatch.context() as patch:
        shared = remembered_configs.SharedFiles(composer)
        patch.setattr(composing, "composer", shared.composer)
        patch.setattr(group_files, "compose", shared.compose)
        yield


@pytest.fixture(autouse=True)
def unrendered(request, monkeypatch):
    """Figures are still drawn, but rendering them for every small run would take minutes."""
    blank = Image.new("L", (1, 1))
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: blank.save(file, "png"))


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("SPARSETRAIN_TEST_DATA")):
        pytest.skip("set SPARSETRAIN_TEST_DATA to a folder that holds MNIST/raw")
    return Path(folder)


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """Makes the modules in the working directory importable. Their names start with my_."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # It would hide an edit within a second.
    yield
    forget_modules()
