"""What the ranks of test_distributed run. Each rank saves what it saw, for the test to compare."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sparsetrain as st
from tests.support import METHODS, TOY_CONVNET, deep_enough
from tests.support.own_problem import LANGUAGE
from tests.support.small_models import convnet, loss_of, mlp, sgd, train
from tests.support.torch_probes import recorded_broadcasts
from tests.support.trainers import MLP, RIGL, data_of_steps, finished, trainer


def every_method():
    seen = {}
    for name in sorted(set(METHODS) - {"small_dense"}):
        half = (
            ()
            if name in ("dense", "str", "variational_dropout", "srste", "maskllm")
            else ("method.sparsity=0.5",)
        )
        made = finished(
            *TOY_CONVNET,
            *deep_enough(name),
            f"method={name}",
            *half,
            "train.accumulate=2",
            "train.steps=8",
        )
        seen[name] = made.sparsifier.masks | dict(st.bake(made.model).named_parameters())
    return seen


def first_updates():
    """Also run by one process, for comparison."""
    rigl = finished(*MLP, *RIGL, "train.batch_size=35", "train.steps=8")
    snip = trainer(*MLP, "method=snip", "train.batch_size=35")
    return {
        "rigl": rigl.model.state_dict(),
        "snip": snip.sparsifier.masks,
        "update": vars(rigl.sparsifier.last_update),
        "scores": rigl.evaluate() | {"loss": rigl.window.take()["train_loss"]},
    }


def own_loop(wrap_first):
    """Ranks with their own seeds, weights and data; what DDP broadcasts is recorded."""
    model = convnet(seed=dist.get_rank())
    optimizer = sgd(model)
    wrapped = DistributedDataParallel(model) if wrap_first else model
    sparsifier = st.sparsify(wrapped, optimizer, st.methods.rigl(0.5), total_steps=12)
    wrapped = wrapped if wrap_first else DistributedDataParallel(model)
    with recorded_broadcasts() as sent:
        train(wrapped, optimizer, 6, first=100 * dist.get_rank())
        with st.side_pass(wrapped):
            loss_of(wrapped).backward()
        train(wrapped, optimizer, 6, first=100 * dist.get_rank())
    return {
        "masks": sparsifier.masks,
        "weight": model[0].weight.detach(),
        "sent": sorted({str(tensor.dtype) for tensor in sent}),
    }


def late_parameters():
    wrapped = DistributedDataParallel(mlp())
    with pytest.raises(st.UsageError) as refused:
        st.sparsify(wrapped, sgd(wrapped), st.methods.movement(0.5), total_steps=10)
    return str(refused.value)


def language_steps():
    """A first gradient, with a teacher and a penalty, and then scores after SAM's closures."""
    plain = (*LANGUAGE, "model.dropout=0", "train.accumulate=2", "method=snip")
    penalty = "task.penalty={_target_:sparsetrain.tasks.l1,strength:0.001}"
    made = trainer(*plain, "distill.teacher=teacher", penalty)
    step = next(data_of_steps(made))
    made.take_step(step)
    sam = ("optim._target_=pytorch_optimizer.SAM", "optim.base_optimizer=torch.optim.SGD")
    return {
        "own_tokens": sum(map(made.task.count, step.pieces)),
        "gradients": [parameter.grad for parameter in made.model.parameters()],
        "loss": torch.tensor(made.window.take()["train_loss"]),
        "scores": torch.tensor([*finished(*plain, *sam, "train.steps=3").evaluate().values()]),
    }


def save_language_steps():
    dist.init_process_group("gloo")
    torch.save(language_steps(), f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


def save_agreement():
    dist.init_process_group("gloo")
    seen = {
        "methods": every_method(),
        "first": first_updates(),
        "own": [own_loop(wrap_first) for wrap_first in (False, True)],
        "late": late_parameters(),
    }
    torch.save(seen, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
