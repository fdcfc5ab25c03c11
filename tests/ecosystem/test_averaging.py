"""Lightning's averaging callbacks, beside SparsityCallback."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    StochasticWeightAveraging,
    WeightAveraging,
)

import sparsetrain as st
from sparsetrain.integrations.lightning import SparsityCallback
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.lightning_fits import Small, every_epoch, loader, trainer_with

AVERAGING = {
    "ema": lambda: EMAWeightAveraging(decay=0.7),
    "mean": lambda: WeightAveraging(use_buffers=False),
    "swa": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1),
}
METHODS = {
    "gmp": st.methods.gmp(0.8, interval=2),
    "rigl": st.methods.rigl(0.8, interval=2),
    "movement": st.methods.movement(0.8),
    "topkast": st.methods.topkast(0.8),
    "str": st.methods.str(logit=-3.0),
    "frozen alone": None,
}
FROZEN = {"net.2.bias": torch.arange(10) < 5}
PAIRS = [("ema", name) for name in METHODS]
PAIRS += [(kind, name) for kind in ("mean", "swa") for name in ("rigl", "movement")]


def test_the_average_is_that_of_the_live_weights_under_the_last_masks():
    expected, callback = {}, SparsityCallback(METHODS["gmp"])

    def update(_, module, *__):
        for name, values in module.state_dict().items():
            expected[name] = 0.7 * expected.get(name, values) + 0.3 * values

    watch = LambdaCallback(on_train_batch_end=update)
    trainer = trainer_with(callback, AVERAGING["ema"](), watch, max_epochs=2, limit_val_batches=1)
    trainer.fit(module := Small(), loader(), loader())
    for name, mask in callback.sparsifier.masks.items():
        expected[name] *= mask
    torch.testing.assert_close(module.state_dict(), expected)


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_the_average_is_as_sparse_as_the_model_everywhere_and_resumes(kind, name):
    def check(module):
        masks = callback.sparsifier.masks if callback.sparsifier else {}
        assert not any(module.state_dict()[key][~mask].any() for key, mask in masks.items())
        assert same_bits(module.net[2].bias[:5], Small().net[2].bias[:5])

    ends = []
    for checkpoint in (None, "saved/epoch=1.ckpt"):
        callback = SparsityCallback(METHODS[name], frozen=FROZEN)
        watch = LambdaCallback(on_validation_batch_start=lambda _, module, *__: check(module))
        callbacks = [AVERAGING[kind](), callback, watch, *([] if checkpoint else [every_epoch()])]
        trainer = trainer_with(*callbacks, max_epochs=4, limit_val_batches=1)
        trainer.fit(
            module := Small(int(bool(checkpoint)), norm=True),
            loader(5),
            loader(),
            ckpt_path=checkpoint,
        )
        check(module)
        ends.append(module.state_dict())
    assert_same_tensors(*ends)
    last = Small.load_from_checkpoint("saved/epoch=3.ckpt", norm=True)
    assert last.zeros() >= (0 if name in ("str", "frozen alone") else 0.8)
    if kind != "swa":
        assert_same_tensors(last.state_dict(), module.state_dict())
        trainer.validate(module, loader(1), ckpt_path="saved/epoch=0.ckpt", verbose=False)


@pytest.mark.parametrize("kind", ["ema", "swa"])
@pytest.mark.parametrize("name", ["rigl", "movement"])
def test_a_model_that_is_masked_already_goes_back_to_a_checkpoint_with_its_average(kind, name):
    callback, module, ends = SparsityCallback(METHODS[name]), Small(), []
    for checkpoint in (None, "saved/epoch=1.ckpt"):
        saving = [] if checkpoint else [every_epoch()]
        trainer = trainer_with(
            callback, AVERAGING[kind](), *saving, max_epochs=4, limit_val_batches=1
        )
        trainer.fit(module, loader(5), loader(), ckpt_path=checkpoint)
        ends.append(st.bake(module).state_dict())
    assert_same_tensors(*ends)
    trainer_with(callback, AVERAGING[kind](), max_epochs=2, limit_val_batches=1).fit(
        module, loader(5), loader()
    )
    assert module.zeros() >= 0.8


@pytest.mark.parametrize("kind", ["ema", "swa", "plain"])
def test_an_average_under_soft_n_of_m_keeps_n_of_every_m(kind):
    def check(module):
        assert (module.net[2].weight.view(-1, 4).count_nonzero(1) == 2).all()

    method, module = st.methods.sste(), Small(norm=kind == "swa")
    if kind == "plain":
        st.sparsify(module, optimizer := module.configure_optimizers(), method, exclude="net.0")
        average = torch.optim.swa_utils.AveragedModel(module)
        for batch in loader():
            module.loss(batch).backward()
            optimizer.step()
            average.update_parameters(module)
        module = average.module
    else:
        watch = LambdaCallback(on_validation_batch_start=lambda _, module, *__: check(module))
        callbacks = [SparsityCallback(method, exclude="net.0"), AVERAGING[kind](), watch]
        trainer = trainer_with(
            *callbacks, max_epochs=4, limit_val_batches=1, num_sanity_val_steps=0
        )
        trainer.fit(module, loader(), loader())
    check(module)
