"""A schedule follows a framework's real progress, and so reaches its target."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    LambdaCallback,
    timer,
)
from lightning.pytorch.tuner import Tuner

import sparsetrain as st
from sparsetrain.integrations import transformers as for_transformers
from sparsetrain.integrations.lightning import SparsityCallback
from tests.ecosystem.test_callbacks import hugging_face
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model
from tests.support.lightning_fits import (
    BATCHES,
    Small,
    every_epoch,
    loader,
    trainer_with,
    zeros_by_batch,
)

GMP = st.methods.gmp(0.8, start=0, interval=1)
TO_THE_END = st.methods.gmp(0.8, start=0, interval=1, end="100%")


@pytest.mark.parametrize(("plan", "steps"), [({1: 5}, 16), ({0: 4, 2: 1}, 26)])
@pytest.mark.parametrize("method", [GMP, st.methods.rigl(0.8, interval=2)])
def test_planned_accumulation_gives_the_run_of_its_true_length(method, plan, steps):
    ends = []
    for given in ({}, {"total_steps": steps}):
        scheduler = GradientAccumulationScheduler(dict(plan))
        zeros_by_batch(module := Small(), method, scheduler, given=given, max_epochs=4)
        ends.append(module.state_dict())
    assert_same_tensors(*ends)


def accumulating(*counts):
    def change(trainer, _):
        trainer.accumulate_grad_batches = counts[trainer.current_epoch]

    return LambdaCallback(on_train_epoch_start=change)


@pytest.mark.parametrize("counts", [(1, 2, 1, 10), (5, 1, 3, 1)])
def test_epochs_stay_epochs_and_steps_stay_steps_whatever_the_accumulation(counts):
    method = st.methods.gmp(0.8, start=0, interval="1ep", end="3ep")
    seen = zeros_by_batch(Small(), method, accumulating(*counts), max_epochs=4)
    assert [n + 1 for n in range(1, 40) if seen[n] != seen[n - 1]] == [10, 20, 30]
    assert seen[29] == 0.8
    seen = zeros_by_batch(
        Small(), st.methods.magnitude(0.8, at=3), accumulating(*counts), max_epochs=4
    )
    assert seen.index(0.8) + 1 == {1: 3, 5: 11}[counts[0]]


class Adversarial(Small):
    """Two optimizers, of which the second steps in every `period`-th batch, until `last`."""

    def __init__(self, seed=0, period=1, last=1000):
        super().__init__(seed)
        self.automatic_optimization, self.period, self.last = False, period, last

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        first, second = self.optimizers()
        first.step()
        if index % self.period == 0 and self.current_epoch <= self.last:
            second.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[n].parameters(), 0.01) for n in (0, 2)]


class Skipping(Small):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 3 else None


class Reloading(Small):
    def train_dataloader(self):
        return loader([10, 4, 2, 2][self.current_epoch])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(BATCHES[:5])


class Overflowing(Small):
    """Lightning counts a step that a GradScaler skips."""

    def optimizer_step(self, epoch, index, optimizer, closure):
        return optimizer.step(closure) if index % 3 else closure()


def stream():
    return torch.utils.data.DataLoader(Stream(), batch_size=None)


UNEVEN = {
    "two optimizers": lambda: (Adversarial, [], loader(), {"max_steps": 60}),
    "at different rates": lambda: (lambda s: Adversarial(s, 4), [], loader(), {"max_epochs": 4}),
    "rates and max_steps": lambda: (
        lambda s: Adversarial(s, 5),
        [],
        loader(),
        {"max_steps": 48},
    ),
    "one stops": lambda: (lambda s: Adversarial(s, last=0), [], loader(), {"max_epochs": 4}),
    "accumulation": lambda: (Small, [accumulating(1, 2, 5, 5)], loader(), {"max_epochs": 4}),
    "short epochs": lambda: (Skipping, [], loader(), {"max_epochs": 6}),
    "skipped steps": lambda: (Overflowing, [], loader(), {"max_epochs": 3}),
    "limited": lambda: (Small, [], loader(), {"max_epochs": 4, "limit_train_batches": 0.5}),
    "reloaded": lambda: (
        Reloading,
        [],
        None,
        {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1},
    ),
    "stream": lambda: (Small, [], stream(), {"max_epochs": 4, "max_steps": 500}),
    "limited stream": lambda: (Small, [], stream(), {"max_epochs": 4, "limit_train_batches": 99}),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_an_uneven_fit_prunes_to_its_very_end_and_resumes_bit_for_bit(name):
    ends, seen = [], []
    for seed, checkpoint in enumerate([None, "saved/epoch=1.ckpt"]):
        kind, others, data, options = UNEVEN[name]()
        watch = LambdaCallback(on_train_batch_end=lambda _, m, *__: seen.append(m.zeros()))
        saving = [] if checkpoint else [every_epoch()]
        trainer = trainer_with(SparsityCallback(TO_THE_END), *others, watch, *saving, **options)
        trainer.fit(module := kind(seed), data, ckpt_path=checkpoint)
        ends.append(module.state_dict())
        if checkpoint is None:
            # On the cubic, half the run leaves a sparsity of 0.7, and three quarters one of 0.79.
            assert 0.4 < seen[len(seen) // 2] < 0.79
        assert module.zeros() == 0.8
    if "max_steps" not in options:  # With that, Lightning itself resumes at another batch.
        assert_same_tensors(*ends)


@pytest.mark.parametrize("limits", [{}, {"max_epochs": 100}])
def test_a_time_limit_is_the_runs_length(limits, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timer, "time", clock)
    tick = LambdaCallback(on_train_batch_start=lambda *_: setattr(clock, "now", clock.now + 1))
    seen = zeros_by_batch(Small(), GMP, tick, max_time={"seconds": 20}, **limits)
    assert seen[3:] == zeros_by_batch(Small(), GMP, max_steps=20)[3:]


def test_the_tuners_trials_leave_no_trace():
    class Tuned(Small):
        batch_size, lr = 6, 0.01

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.cat(BATCHES), self.batch_size)

    ends = []
    for is_tuned in (True, False):
        trainer, module = trainer_with(SparsityCallback(GMP), max_epochs=3), Tuned()
        if is_tuned:
            Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
            size = Tuner(trainer).scale_batch_size(
                module, init_val=6, max_trials=1, steps_per_trial=1
            )
        module.batch_size = size
        trainer.fit(module)
        ends.append(module.state_dict())
    assert_same_tensors(*ends)


@pytest.mark.parametrize("method", [GMP, st.methods.movement(0.8)])
def test_an_optimizer_that_a_fit_replaces_is_followed(method):
    replace = LambdaCallback(on_train_epoch_start=lambda t, _: t.strategy.setup_optimizers(t))
    assert zeros_by_batch(Small(), method, replace, max_epochs=2)[-1] == 0.8


def _terminate(*_):
    raise SystemExit  # After a KeyboardInterrupt, Lightning would ignore Ctrl-C for good.


def test_a_fit_that_is_stopped_says_where_its_sparsity_stands():
    def stopping_at(step):
        return LambdaCallback(
            on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == step)
        )

    with pytest.warns(st.SparsetrainWarning, match=r"step 5, .* 56\.5% sparse, .* 80\.0%"):
        zeros_by_batch(Small(), GMP, stopping_at(5), max_epochs=2)
    with pytest.warns(st.SparsetrainWarning, match="stopped at step 10"), pytest.raises(SystemExit):
        zeros_by_batch(Small(), GMP, LambdaCallback(on_train_epoch_end=_terminate), max_epochs=2)
    zeros_by_batch(Small(), GMP, stopping_at(15), max_epochs=2)
    for method in (
        st.methods.rigl(0.8),
        st.methods.mest(0.8, soft=False),
        st.methods.dpf(0.8, end=2),
    ):
        zeros_by_batch(Small(), method, stopping_at(5), max_epochs=2)


@pytest.mark.parametrize("name", ["gmp", "rigl", "movement", "edge_popup"])
def test_raising_max_epochs_keeps_the_sparsity_and_its_checkpoints_resume(name):
    callback = SparsityCallback(getattr(st.methods, name)(0.8))
    trainer = trainer_with(callback, every_epoch(), max_epochs=2)
    trainer.fit(module := Small(), loader())
    trainer.fit_loop.max_epochs, seen = 4, set()
    trainer.callbacks.append(
        LambdaCallback(
            on_train_batch_end=lambda *_: seen.add(callback.sparsifier.report().sparsity)
        )
    )
    trainer.fit(module, loader())
    assert seen == {0.8}
    assert (callback.sparsifier.step, callback.sparsifier.report().sparsity) == (40, 0.8)
    end = copy.deepcopy(module.state_dict())
    for again in (callback, SparsityCallback(getattr(st.methods, name)(0.8))):
        trainer_with(again, max_epochs=4).fit(module, loader(), ckpt_path="saved/epoch=2.ckpt")
        assert_same_tensors(module.state_dict(), end)


@pytest.mark.parametrize("name", ["gmp", "rigl", "dpf", "movement"])
def test_a_new_callback_goes_on_from_the_last_ones_masks_as_that_would(name):
    ends = []
    for is_new in (False, True):
        module, callback = Small(), SparsityCallback(getattr(st.methods, name)(0.8))
        start = copy.deepcopy(module.state_dict())
        trainer_with(callback, max_epochs=2).fit(module, loader())
        ticket = callback.sparsifier.masks
        module.load_state_dict(start)
        callback = SparsityCallback(getattr(st.methods, name)(0.8)) if is_new else callback
        trainer_with(callback, max_epochs=1).fit(module, loader())
        if name in ("gmp", "rigl"):
            assert_same_tensors(callback.sparsifier.masks, ticket)
        assert callback.sparsifier.report().sparsity == 0.8
        ends.append(module.state_dict())
    assert_same_tensors(*ends)
    assert zeros_by_batch(module, st.methods.magnitude(0.9), max_steps=1) == [0.9]


@pytest.mark.parametrize("stage", ["test", "validate"])
@pytest.mark.parametrize("name", ["rigl", "movement"])
def test_a_checkpoint_that_lightning_loads_comes_with_its_own_masks(name, stage):
    callback, saved = SparsityCallback(getattr(st.methods, name)(0.8, interval=2)), []
    watch = LambdaCallback(
        on_train_epoch_end=lambda _, m: saved.append(
            copy.deepcopy((m.state_dict(), callback.sparsifier.masks))
        )
    )
    trainer = trainer_with(callback, watch, every_epoch(), max_epochs=3, limit_val_batches=1)
    trainer.fit(module := Small(), loader(), loader())
    getattr(trainer, stage)(module, loader(1), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert_same_tensors(module.state_dict(), saved[0][0])
    assert_same_tensors(callback.sparsifier.masks, saved[0][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "passes", "checkpoint"),
    [
        (GMP, 0, None),
        (GMP, 3, None),
        (GMP, 2, "direct/checkpoint-5"),
        (st.methods.rigl(0.8, interval=1), 3, None),
        (st.methods.str(logit=-4.0), 3, None),
        (st.methods.static(0.8), 3, None),
    ],
)
def test_a_batch_that_does_not_fit_gives_the_run_that_starts_with_a_smaller_one(
    method, passes, checkpoint
):
    def run(folder, size, checkpoint=None):
        model, count = language_model("gpt2"), itertools.count()

        def run_out_of_memory(_, args, kwargs):
            if folder == "found" and len(kwargs["input_ids"]) > 2 and next(count) >= passes:
                raise RuntimeError("CUDA out of memory.")

        model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 1}
        options = {"max_steps": -1, "num_train_epochs": 1, "auto_find_batch_size": True, **sizes}
        callback = for_transformers.SparsityCallback(method)
        hugging_face(model, [callback], folder, **options).train(checkpoint)
        return model, callback.sparsifier

    if checkpoint:
        run("direct", 3)
        assert run("found", 3, checkpoint)[1].report().masked_sparsity == pytest.approx(
            0.8, abs=1e-3
        )
        return
    (found, found_sparsifier), (direct, sparsifier) = run("found", 4), run("direct", 2)
    assert_same_tensors(found_sparsifier.masks, sparsifier.masks)
    assert_same_tensors(found.state_dict(), direct.state_dict())


def test_trainer_reaches_the_target_through_short_epochs_and_a_second_train():
    class Short(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 4 == 0

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    callback = for_transformers.SparsityCallback(GMP)
    options = {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "no"}
    trainer = hugging_face(language_model("gpt2"), [callback, Short(), Stop()], **options)
    with pytest.warns(st.SparsetrainWarning, match="stopped at step 2"):
        trainer.train()
    trainer.remove_callback(Stop)
    trainer.train()
    assert callback.sparsifier.step == 10
    assert callback.sparsifier.report().masked_sparsity == pytest.approx(0.8, abs=1e-3)


def test_trainers_short_epochs_give_the_schedule_of_their_true_length():
    class Short(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 2 == 0
            seen.append(callback.sparsifier.report().masked_sparsity)

    seen, callback = [], for_transformers.SparsityCallback(TO_THE_END)
    options = {"max_steps": -1, "num_train_epochs": 4, "save_strategy": "no"}
    hugging_face(language_model("gpt2"), [callback, Short()], **options).train()
    assert seen[2:] == pytest.approx([0.8 * (1 - (1 - n / 8) ** 3) for n in range(3, 9)], abs=1e-3)


def test_a_new_callbacks_schedule_goes_on_from_the_pruned_model_or_is_refused():
    zeros_by_batch(module := Small(), GMP, max_epochs=1)
    pruned = module.net[0].weight == 0
    for method, given, message in (
        (st.methods.gmp(0.5), {}, "starts denser"),
        (st.methods.dpf(0.9), {}, "starts denser"),
        (GMP, {"exclude": "net.2"}, "earlier callback's masks"),
    ):
        with pytest.raises(st.UsageError, match=message):
            zeros_by_batch(module, method, given=given, max_epochs=1)
    further = st.methods.gmp(0.9, interval=1)
    seen = zeros_by_batch(module, further, every_epoch(), max_epochs=3)
    assert (seen[0], seen[-1], seen) == (0.8, 0.9, sorted(seen))
    assert not module.net[0].weight[pruned].any()
    trainer = trainer_with(SparsityCallback(further), max_epochs=3)
    trainer.fit(resumed := Small(1), loader(), ckpt_path="saved/epoch=0.ckpt")
    assert_same_tensors(resumed.state_dict(), module.state_dict())


def test_new_callbacks_on_other_layers_leave_each_other_alone():
    module = Small()
    for _ in range(2):
        callbacks = [SparsityCallback(GMP, include=name) for name in ("net.0", "net.2")]
        trainer_with(*callbacks, max_steps=4).fit(module, loader())
    assert module.zeros() == 0.8


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_methods_own_parameters_resume_beside_a_finetuning_callback(epoch):
    class Thawing(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)
            if epoch >= 1:  # Lightning freezes it again for a resume.
                self.make_trainable(module.net[0])

    class Partly(Small):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[2].parameters(), 0.01)

    ends = []
    for checkpoint in (None, f"saved/epoch={epoch}.ckpt"):
        callbacks = [SparsityCallback(st.methods.movement(0.8)), Thawing()]
        trainer = trainer_with(*callbacks, *([] if checkpoint else [every_epoch()]), max_epochs=3)
        trainer.fit(module := Partly(), loader(3), ckpt_path=checkpoint)
        ends.append(module.state_dict())
    assert_same_tensors(*ends)
