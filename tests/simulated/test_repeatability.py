"""Runs on an accelerator repeat themselves by default, or say which operation prevents that."""

import pytest
import torch
import yaml
from torch import nn

from sparsetrain import models
from sparsetrain.base.determinism import deterministic_kernels
from sparsetrain.base.torch_internals.dispatch import observing_operators
from tests.support import METHODS, QUICK, TOY, TOY_CONVNET, deep_enough, refusal, run
from tests.support.trainers import composed, interrupt, trainer

#: CUDA has no deterministic kernel for these in at least one PyTorch that we support.
WITHOUT_A_KERNEL = {
    *("avg_pool3d_backward", "_adaptive_avg_pool3d_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "fractional_max_pool2d_backward", "max_unpool2d"),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d")),
    *("upsample_trilinear3d_backward", "_upsample_bilinear2d_aa_backward"),
    *(f"reflection_pad{number}d_backward" for number in (1, 2, 3)),
    *("nll_loss2d_forward", "_ctc_loss_backward", "_embedding_bag_dense_backward"),
    *("grid_sampler_2d_backward", "put", "histc", "kthvalue", "median", "nanmedian"),
    *("scatter_reduce", "index_reduce"),
}
#: Their deterministic kernels sort the indices, and in older versions also wait for the host.
SORTING = {"scatter_add", "index_add", "index_copy", "index_put", "_index_put_impl"}


def obstacles_in(action):
    """The operations on the device that have no deterministic kernel, and those with a slow one."""
    missing, slow = set(), set()

    def observe(name, arguments, _result):
        name = name.removesuffix("_")
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if not any(tensor.device.type == "sim" for tensor in tensors):
            return
        sums_floats = name == "cumsum" and tensors[0].is_floating_point()
        if name in WITHOUT_A_KERNEL or sums_floats or (name == "bincount" and len(tensors) > 1):
            missing.add(name)
        if name in SORTING or (name == "scatter" and len(tensors) > 2):
            slow.add(name)

    with deterministic_kernels(torch.device("sim"), is_strict=True), observing_operators(observe):
        action()
    return missing, slow


@pytest.mark.parametrize("name", [name for name in METHODS if name != "small_dense"])
@pytest.mark.filterwarnings("ignore::sparsetrain.errors.SparsetrainWarning")
def test_every_method_has_deterministic_kernels(name):
    problem = TOY_CONVNET if name == "slimming" else (*TOY, "model.width=0.04")
    problem += deep_enough(name)
    keys = (*problem, "device=sim", "train.batch_size=4", "train.steps=3", f"method={name}")
    if composed(f"method={name}")["method"].get("interval", 1) != 1:
        keys += ("method.interval=1",)
    if name == "synflow":
        keys += ("method.iterations=2",)
    missing, _ = obstacles_in(lambda: list(trainer(*keys).steps()))
    assert not missing


IMAGES = (3, 32, 32)
MODELS = {
    "conv": lambda: models.conv(IMAGES, 4, width=0.1),
    "lenet5": lambda: models.lenet5(IMAGES, 4),
    "resnet": lambda: models.resnet(IMAGES, 4, depth=8, width=0.25),
    "resnet18_cifar": lambda: models.resnet18_cifar(IMAGES, 4, width=0.05),
    "shallow_net": lambda: models.shallow_net(IMAGES, 4, width=0.1),
    "vgg": lambda: models.vgg(IMAGES, 4, width=0.05),
    "vit": lambda: models.vit(IMAGES, 4, layers=1),
    "wide_resnet": lambda: models.wide_resnet(IMAGES, 4, depth=10, width=0.25),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_image_model_has_fast_deterministic_kernels(name):
    model, images = MODELS[name]().to("sim"), torch.ones(2, *IMAGES, device="sim")
    assert obstacles_in(lambda: model(images).sum().backward()) == (set(), set())


@pytest.mark.parametrize(
    "keys",
    [
        (*TOY_CONVNET, "train.mixup=1", "train.cutmix=1", "train.label_smoothing=0.1"),
        ("model.width=0.04", "train.rand_augment=9", "train.random_erasing=0.5", "method=srste"),
        ("model=gpt", "model.layers=1", "data=tiny_shakespeare", "optim=adamw", "method=topkast"),
    ],
    ids=["mixing", "augmenting", "language"],
)
def test_an_ordinary_step_has_fast_deterministic_kernels(keys):
    steps = trainer(*keys, "device=sim", "train.batch_size=4", "train.steps=8").steps()
    assert obstacles_in(lambda: next(steps)) == (set(), set())


class Unpooling(nn.Linear):
    """PyTorch has no deterministic kernel for unpooling on any device."""

    def forward(self, images):
        if self.training:
            nn.functional.max_unpool2d(*nn.functional.max_pool2d(images, 2, return_indices=True), 2)
        return super().forward(images.flatten(1))


def unpooling(width=None, init=None):
    return Unpooling(256, 4)


UNPOOLING = (*QUICK, f"model._target_={__name__}.unpooling", "device=sim")


def recorded(folder):
    environment = yaml.safe_load((folder / "config.yaml").read_text())["environment"]
    return environment["repeatable"], environment["nondeterministic_operations"]


def test_a_run_is_recorded_as_repeatable():
    assert recorded(run(*QUICK, "device=sim")) == (True, [])


@pytest.mark.filterwarnings("always:max_unpool:sparsetrain.errors.SparsetrainWarning")
def test_an_operation_without_a_kernel_is_named_once_and_stays_on_record(capsys, monkeypatch):
    assert interrupt(monkeypatch, UNPOOLING, at=4) != 0
    printed = capsys.readouterr().err
    assert printed.count("max_unpooling2d_forward_out has no deterministic form") == 1
    assert "warn_only" not in printed
    folder = run(*UNPOOLING, "train.deterministic=false")
    assert recorded(folder) == (False, ["max_unpooling2d_forward_out"])


def test_the_strict_choice_stops_there_and_names_the_way_on(capsys):
    message = refusal(capsys, *UNPOOLING, "train.deterministic=true", "out=out")
    assert "Error: max_unpooling2d_forward_out has no deterministic form" in message
    assert "train.deterministic=auto" in message
