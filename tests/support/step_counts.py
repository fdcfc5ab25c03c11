"""What a ResNet-20 step asks of the simulated accelerator."""

import torch
from torch.nn import functional

import sparsetrain as st
from sparsetrain import models
from tests.support import TOY_CONVNET
from tests.support.simulated_device import counted
from tests.support.trainers import trainer

METHODS = {
    "dense": st.methods.dense(),
    "static": st.methods.static(0.9),
    "gmp": st.methods.gmp(0.9, start=0, interval=3),
    "rigl": st.methods.rigl(0.9, interval=3),
    "srste": st.methods.srste(),
}


def step_counts(name, step):
    """The first step sets things up, the second is ordinary, and the third updates the masks."""
    model = models.resnet().to("sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)
    exclude = "first" if name == "srste" else ()  # Its three inputs cannot be 2:4.
    st.sparsify(model, optimizer, METHODS[name], total_steps=100, exclude=exclude)
    images, labels = torch.randn(2, 3, 8, 8, device="sim"), torch.tensor([0, 1], device="sim")
    for _ in range(step):
        with counted() as counts:
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return counts


def trainer_step_counts(name, is_replayed):
    """An ordinary step of the runner, with gathering and augmenting its batch."""
    keys = (
        "model.depth=20",
        "train.batch_size=8",
        "train.steps=1000",
        f"train.replay={is_replayed}",
    )
    exclude = ["masks.exclude=[first]"] if name == "srste" else []
    made = trainer(*TOY_CONVNET, "device=sim", f"method={name}", *keys, *exclude)
    steps = made.steps()
    for _ in range(8):  # The first ones capture the graph and check it.
        replays = made.replayed_steps
        with counted() as counts:
            next(steps)
    assert made.replayed_steps - replays == is_replayed
    return counts
