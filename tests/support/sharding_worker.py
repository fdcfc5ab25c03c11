"""Run on two ranks by test_sharding. Each check saves None, or its traceback."""

import datetime
import time
import traceback
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import adamw, batch, coin_flips, train
from tests.support.torch_probes import recorded_broadcasts

METHODS = {
    "fixed": lambda: st.methods.fixed({"2.weight": coin_flips(network()[2].weight)}),
    "magnitude": lambda: st.methods.magnitude(0.8),
    "lamp": lambda: st.methods.lamp(0.8),
    "gmp": lambda: st.methods.gmp(0.8, interval=2),
    "global gmp": lambda: st.methods.gmp(0.8, "global", interval=2),
    "gmp 2:4": lambda: st.methods.gmp(0.5, pattern="2:4", interval=2),
    "acdc": lambda: st.methods.acdc(0.8, phase="20%"),
    "static": lambda: st.methods.static(0.8),
    "set": lambda: st.methods.set(0.8, interval=2),
    "rigl": lambda: st.methods.rigl(0.8, interval=2),
    "granet": lambda: st.methods.granet(0.8, interval=2),
}


def network():
    """Two ranks cannot split 13 rows evenly."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 12), nn.Tanh(), nn.Linear(12, 4)
    )


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def whole(tensors):
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in tensors.items()}


def take_steps(model, optimizer, steps, shares):
    """Each share of a batch comes in two micro-batches. A sharded model's ranks take one each."""
    for step in steps:
        optimizer.zero_grad()
        inputs, labels = (each.view(2, 2, 4, *each.shape[1:]) for each in batch(network(), step))
        for share in shares:
            for piece in range(2):
                logits = model(inputs[share, piece])
                (functional.cross_entropy(logits, labels[share, piece]) / len(shares)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        with torch.no_grad():
            model(inputs[0, 0])  # An evaluation leaves the root's weights gathered.


def matches_an_unsharded_run(name, shard_first):
    reference, method = network(), METHODS[name]()
    expected = st.sparsify(reference, optimizer := adamw(reference), method, total_steps=10, seed=0)
    take_steps(reference, optimizer, range(10), [0, 1])
    if shard_first:
        optimizer = adamw(model := sharded(network()))
        sparsifier = st.sparsify(model, optimizer, method, total_steps=10, seed=0)
    else:
        sparsifier = st.sparsify(model := network(), None, method, total_steps=10, seed=0)
        sparsifier.attach(optimizer := adamw(sharded(model)))
    take_steps(model, optimizer, range(10), [dist.get_rank()])
    assert all(2 * len(m.to_local()) <= len(m) + 1 for m in sparsifier.masks.values())
    assert_same_tensors(whole(sparsifier.masks), expected.masks)
    assert sparsifier.last_update == expected.last_update
    assert sparsifier.report().layers == expected.report().layers
    inputs = batch(reference, 99)[0]
    torch.testing.assert_close(model(inputs), reference(inputs), rtol=0, atol=1e-5)
    stock = network()
    stock.load_state_dict(whole(st.plain_state_dict(model)))
    torch.testing.assert_close(stock(inputs), reference(inputs), rtol=0, atol=1e-5)


def seeds_moments_from_the_whole_layer():
    """With a short memory, the layer's mean often exceeds a revived weight's squared gradient."""
    ends = []
    for model, shares in ((network(), [0, 1]), (sharded(network()), [dist.get_rank()])):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.5, 0.5))
        method = st.methods.set(0.5, interval=2, seed_moments=True)
        st.sparsify(model, optimizer, method, total_steps=10, seed=0)
        take_steps(model, optimizer, range(3), shares)
        ends.append(whole(st.plain_state_dict(model)))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-5)


def resumes_from_a_distributed_checkpoint():
    ends = []
    for resumes in (False, True):
        optimizer = adamw(model := sharded(network()))
        sparsifier = st.sparsify(model, optimizer, METHODS["rigl"](), total_steps=10, seed=resumes)
        if not resumes:
            take_steps(model, optimizer, range(3), [dist.get_rank()])
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.load if resumes else dcp.save)(state, checkpoint_id="checkpoint")
        if resumes:
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        take_steps(model, optimizer, range(3, 10), [dist.get_rank()])
        assert sparsifier.step == 10
        ends.append(whole(model.state_dict()))
    assert_same_tensors(*ends)


def no_more_than_one_layer_is_ever_gathered():
    model = sharded(nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))))
    gather, alive, most = DTensor.full_tensor, weakref.WeakValueDictionary(), []

    def counted(tensor):
        result = gather(tensor)
        if result.is_floating_point() and result.dim() == 2:
            alive[id(result)] = result
            most.append(len(alive))
        return result

    with mock.patch.object(DTensor, "full_tensor", counted):
        st.sparsify(model, optimizer := adamw(model), METHODS["granet"](), total_steps=10)
        take_steps(model, optimizer, range(4), [dist.get_rank()])
    assert 0 < max(most) <= 4  # A weight and its gradient, for this layer and the one before.


def writes_land_and_masks_can_be_set_and_removed():
    sparsifier = st.sparsify(model := sharded(network()), None, st.methods.static(0.5), seed=0)
    reference, inputs = network(), torch.ones(2, 8)
    mask = coin_flips(reference[4].weight)
    model(inputs)
    sparsifier.set_masks({"4.weight": mask if dist.get_rank() == 0 else ~mask})
    st.sparsify(reference, None, st.methods.static(0.5), seed=0).set_masks({"4.weight": mask})
    assert torch.equal(whole(sparsifier.masks)["4.weight"], mask)
    for each in (model, reference):
        nn.init.constant_(each[0].weight, 0.1)
    torch.testing.assert_close(model(inputs), reference(inputs))
    sparsifier.remove()
    torch.testing.assert_close(model(inputs), reference(inputs))


def freezes(shard_first):
    before = network()[0].weight.detach()
    frozen = {"0.weight": coin_flips(before)}
    if shard_first:
        st.freeze(model := sharded(network()), optimizer := adamw(model), frozen=frozen)
    else:
        st.freeze(model := network(), None, frozen=frozen)
        optimizer = adamw(sharded(model))
    take_steps(model, optimizer, range(3), [dist.get_rank()])
    assert torch.equal(model[0].weight.full_tensor() == before, frozen["0.weight"])
    assert torch.equal(model[0].weight.grad.full_tensor() == 0, frozen["0.weight"])


def refuses_what_cannot_work():
    method, mesh = st.methods.static(0.5), init_device_mesh("cpu", (2,))
    for other in (st.methods.snfs(0.5), st.methods.dpf(0.5), st.methods.synflow(0.5)):
        with pytest.raises(st.UsageError, match="cannot run under FSDP2"):
            st.sparsify(sharded(network()), None, other, total_steps=10)
    with pytest.raises(st.UsageError, match="plain_state_dict"):
        st.bake(sharded(network()))
    sparsifier = st.sparsify(masked := network(), None, method)

    def masked_network():
        st.sparsify(model := network(), None, method)
        return model

    for style in (ColwiseParallel, RowwiseParallel):
        with pytest.raises(st.UsageError, match="Tensor parallelism"):
            st.sparsify(parallelize_module(network(), mesh, {"4": style()}), None, method)
        with pytest.raises(st.UsageError, match="Tensor parallelism"):
            parallelize_module(masked_network(), mesh, {"4": style()})
    for model, call in (
        (network(), lambda m: st.sparsify(m, None, method)),
        (masked, lambda m: sparsifier.attach(adamw(m))),
    ):
        with pytest.raises(st.UsageError, match="FSDP1"):
            call(
                FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
            )


def zero_redundancy_trains_as_its_inner_optimizer():
    ends = []
    for make in (
        adamw,
        lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW, lr=0.01),
    ):
        optimizer = make(model := network())
        st.sparsify(model, optimizer, METHODS["rigl"](), total_steps=10, seed=0)
        st.freeze(model, optimizer, frozen={"2.bias": model[2].bias > 0})
        train(DistributedDataParallel(model), optimizer, 10, first=100 * dist.get_rank())
        ends.append(model.state_dict())
    assert_same_tensors(*ends)


def frozen_sets_travel_once():
    optimizer, before = adamw(model := network()), network()[0].weight
    st.freeze(model, optimizer, frozen={"0.weight": coin_flips(before, seed=dist.get_rank())})
    wrapped = DistributedDataParallel(model)
    with recorded_broadcasts() as sent:
        train(wrapped, optimizer, 3)
    assert sent == []
    assert torch.equal(model[0].weight == before, coin_flips(before))


def bare_tensors_share_a_frozen_set_only_in_a_given_group():
    own = torch.arange(2) == dist.get_rank()
    for group, expected in ((None, own), (dist.group.WORLD, torch.tensor([True, False]))):
        tensors = {"w": torch.ones(2, requires_grad=True)}
        freezer = st.freeze(tensors, None, frozen={"w": own.clone()}, process_group=group)
        assert torch.equal(freezer.frozen["w"], expected)


def each_process_group_has_its_own_masks():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    optimizer, sparsity = adamw(model := network()), 0.5 + 0.25 * dist.get_rank()
    method = st.methods.rigl(sparsity, "uniform", interval=1)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=9, process_group=own)
    train(model, optimizer, 2 + dist.get_rank())  # A collective over both would never return.
    assert sparsifier.report().sparsity == sparsity


CHECKS = {
    **{f"{name}, sharded first": partial(matches_an_unsharded_run, name, True) for name in METHODS},
    **{f"{n}, masked first": partial(matches_an_unsharded_run, n, False) for n in ("gmp", "rigl")},
    "frozen, sharded first": partial(freezes, True),
    "frozen first": partial(freezes, False),
    **{
        check.__name__: check
        for check in (
            *(resumes_from_a_distributed_checkpoint, no_more_than_one_layer_is_ever_gathered),
            *(writes_land_and_masks_can_be_set_and_removed, refuses_what_cannot_work),
            *(zero_redundancy_trains_as_its_inner_optimizer, frozen_sets_travel_once),
            bare_tensors_share_a_frozen_set_only_in_a_given_group,
            each_process_group_has_its_own_masks,
            seeds_moments_from_the_whole_layer,
        )
    },
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    outcomes = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check()
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
    time.sleep(1)  # Gloo's threads outlive a mesh's group, and abort an exit that comes too soon.
