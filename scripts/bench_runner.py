"""What the runner adds to bare PyTorch. MNIST is read from $DATA_ROOT, or downloaded.

The bare loop trains a dense model on tensors in memory. Our augmentation works on whole batches,
and is compared with torchvision's transforms, which take one image at a time.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from timing import in_turn, median_ratio, peak_memory, run_chosen, seconds
from torch.nn import functional
from torchvision import transforms
from torchvision.transforms import v2

from sparsetrain import data, models
from sparsetrain.data.dataset import ImageTransform, Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.data.images.transforms import StrongerAugmentation, transform_each
from sparsetrain.records.recorder import Recorder
from sparsetrain.run import main
from sparsetrain.training.trainer import Trainer

os.environ["WANDB_ERROR_REPORTING"] = "false"
COLOURS = Normalisation([0.5] * 3, [0.25] * 3)


def run(*overrides: str) -> None:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(StringIO()):
        if main(["wandb.mode=offline", "device=cpu", *overrides, f"out={out}"]):
            raise SystemExit(1)


def after(owner: type, name: str, hook: Callable[[float], None]) -> Any:
    """Patch a method so that `hook` gets the seconds that each call took."""
    original = getattr(owner, name)

    def timed(*args: Any) -> Any:
        began = time.perf_counter()
        result = original(*args)
        hook(time.perf_counter() - began)
        return result

    return mock.patch.object(owner, name, timed)


def lenet_epoch() -> None:
    """Masked epochs of the real runner, with a bare dense epoch after each logged row."""
    root = os.environ.get("DATA_ROOT")
    mnist = data.mnist(root)
    assert mnist.train is not None
    (inputs, labels), (test_inputs, test_labels) = (
        next(split.batches([torch.arange(len(split))])) for split in (mnist.train, mnist.test)
    )
    model = models.lenet_300_100()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)

    def bare_epoch() -> None:
        for batch in torch.randperm(len(inputs)).split(128):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            (model(test_inputs).argmax(1) == test_labels).sum().item()

    marks: list[tuple[float, float]] = []
    with after(Recorder, "log", lambda _: marks.append((time.perf_counter(), seconds(bare_epoch)))):
        run(
            "data=mnist",
            f"data.root={root or 'null'}",
            "method=magnitude",
            "train.epochs=13",
            "train.backend=masked",
        )
    ours = [end - (start + bare) for (start, bare), (end, _) in pairwise(marks)]
    ratio = median_ratio(ours, [bare for _, bare in marks[1:]])
    print(f"LeNet-300-100 on MNIST, masked epoch with evaluation and logging: {ratio:.3f}× bare")


def cifar_shaped() -> data.Dataset:
    def split(count: int) -> data.TensorSplit:
        images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
        return data.TensorSplit(images, torch.randint(10, (count,)), COLOURS, Augmentation(4, True))

    return data.Dataset("random", 10, split(50_000), split(500))


def overhead() -> None:
    """Everything in a ResNet-20 epoch that is not the training step itself."""
    steps: list[float] = []
    evaluations: list[float] = []
    marks: list[float] = []
    with (
        after(Trainer, "take_step", steps.append),
        after(Trainer, "evaluate", evaluations.append),
        after(Recorder, "begin_stage", lambda _: marks.append(time.perf_counter())),
        after(Recorder, "log", lambda _: marks.append(time.perf_counter())),
    ):
        run(
            f"data._target_={__name__}.cifar_shaped",
            "model=resnet20",
            "method=rigl",
            "train.epochs=1",
        )
    share = 1 - sum(steps) / (marks[-1] - marks[0] - sum(evaluations))
    print(f"ResNet-20, data, logging and checkpoints: {share:.2%} of an epoch")


def augmentation() -> None:
    split = cifar_shaped().train
    assert isinstance(split, data.TensorSplit)
    split = split.subset(torch.arange(5120))
    arrays = split.images.permute(0, 2, 3, 1).contiguous().numpy()
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(COLOURS.mean, COLOURS.std),
        ]
    )
    batches = torch.randperm(len(split)).split(128)

    def per_image() -> Iterator[torch.Tensor]:
        for batch in batches:
            yield torch.stack([transform(Image.fromarray(arrays[i])) for i in batch.tolist()])

    def consume(loader: Iterator[object]) -> int:
        return sum(1 for _ in loader)

    times = in_turn(
        {
            "ours": lambda: consume(split.batches(batches, 0)),
            "theirs": lambda: consume(per_image()),
        },
        rounds=5,
        warmup=1,
    )
    ratio = median_ratio(times["theirs"], times["ours"])
    print(
        f"Batched augmentation: {ratio:.1f}× the throughput of torchvision's per-image transforms"
    )


def rand_augment() -> None:
    """Both give the same pixels. torchvision's transforms take one image at a time."""
    kinds: dict[str, ImageTransform] = {
        "ours": StrongerAugmentation(9, 0.25),
        "theirs": v2.Compose([v2.RandAugment(magnitude=9), v2.RandomErasing(0.25, value=114)]),
    }
    for side in (32, 96, 224):
        images = torch.randint(256, (128, 3, side, side), dtype=torch.uint8)
        actions = {
            name: partial(transform_each, transform, images, range(len(images)))
            for name, transform in kinds.items()
        }
        times = in_turn(actions, rounds=7, warmup=1)
        ratio = median_ratio(times["theirs"], times["ours"])
        print(f"RandAugment and erasing at {side} pixels: {ratio:.1f}× torchvision's throughput")


def _peak_of_lottery(rounds: int) -> int:
    run(
        "+exp=lottery",
        "model.width=4",
        "train.steps=5",
        "lottery.rate=0.1",
        f"lottery.rounds={rounds}",
    )
    return peak_memory()


def memory() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.map(_peak_of_lottery, [3, 30], chunksize=1)
    print(f"Peak memory of a lottery with 30 rounds: {many / few:.3f}× that with 3")


def index() -> None:
    """Listing an ImageNet-shaped tree of 1,000 classes. The files are empty hard links."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "val/n0").mkdir(parents=True)
        Path(root, "val/n0/0.JPEG").touch()
        costs = []
        for first, last in pairwise((0, 130, 400, 1300)):
            for number in range(1000):
                folder = Path(root, f"train/n{number}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "empty").touch()
                for image in range(first, last):
                    os.link(f"{folder}/empty", f"{folder}/n{number:08d}_{image:05d}.JPEG")
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{root}/.cache"):
                taken = seconds(lambda: data.imagenet(root))  # A second time, it is remembered.
            costs.append(taken / last)
            growth = costs[-1] / costs[0]
            print(f"Index of {1000 * last:,} images: {growth:.2f}× the first's time per image")


if __name__ == "__main__":
    run_chosen(__doc__, lenet_epoch, overhead, augmentation, rand_augment, memory, index)
