"""torchvision's classifiers. It is slow to import, so that waits until one is asked for."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.errors import UsageError, suggest
from sparsetrain.models.common import Shape

_INCEPTIONS = ("googlenet", "inception_v3")


def torchvision_names() -> list[str]:
    from torchvision import models

    return list(models.list_models(models))


def torchvision(
    input_shape: Shape = (3, 224, 224),
    classes: int = 1000,
    *,
    name: str,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build one of torchvision's classifiers, untrained.

    GoogLeNet and Inception v3 are built without their auxiliary heads, so that they return one
    tensor. In a run, `model.weights=torchvision:DEFAULT` loads the pretrained weights.

    Args:
        input_shape: Not used. These models take three channels.
        classes: The number of outputs.
        name: The name of its function in `torchvision.models`, such as `resnet50`.
        options: More arguments of that function, such as `{"zero_init_residual": True}`.

    Raises:
        UsageError: If there is no such classifier, or it does not take the options.

    Examples:
        >>> from sparsetrain import models
        >>> models.torchvision(classes=10, name="shufflenet_v2_x0_5").fc
        Linear(in_features=1024, out_features=10, bias=True)
    """
    from torchvision import models

    if name not in torchvision_names():
        raise UsageError(f"torchvision has no model {name!r}. {suggest(name, torchvision_names())}")
    # These two return extra outputs in training unless told not to.
    single_output = {"aux_logits": False, "init_weights": True}
    defaults = single_output if name in _INCEPTIONS else {}
    try:
        model: nn.Module = models.get_model(
            name, num_classes=classes, **{**defaults, **(options or {})}
        )
    except TypeError as error:
        raise UsageError(f"model.options does not suit {name}: {error}.") from None
    return model


def torchvision_weights(name: str | None, version: str) -> Any:
    """torchvision's description of one version of a model's pretrained weights."""
    from torchvision import models

    if name not in torchvision_names():
        raise UsageError("torchvision's weights need one of its models, such as model=resnet50.")
    versions = models.get_model_weights(name).__members__
    if (version := version or "DEFAULT") not in versions:
        raise UsageError(f"{name} has no weights {version!r}. {suggest(version, versions)}")
    return versions[version]


def torchvision_preprocessing(name: str | None, version: str) -> Preprocessing:
    transforms = torchvision_weights(name, version).transforms()
    return Preprocessing(
        transforms.crop_size[0],
        transforms.resize_size[0],
        transforms.interpolation.value,
        tuple(transforms.mean),
        tuple(transforms.std),
        transform_input=name in _INCEPTIONS,
    )
