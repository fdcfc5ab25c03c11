"""SparsityCallback under the Trainers of transformers and of Lightning."""

import copy
import importlib
import sys
from pathlib import Path

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import sparsetrain as st
from sparsetrain.integrations import lightning as for_lightning
from sparsetrain.integrations import transformers as for_transformers
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.sparsifier import start_engine
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.language_models import language_model, tokens
from tests.support.run_files import sheet

METHODS = {
    "gmp": st.methods.gmp(0.8, interval=2),
    "rigl": st.methods.rigl(0.8, interval=2),
    "snfs": st.methods.snfs(0.8, interval=2, init="sparse_fan_in"),
    "movement": st.methods.movement(0.8),
    "str": st.methods.str(logit=-4.0),
}
RESUMED = [(kind, name) for kind in ("gpt2", "llama") for name in ("gmp", "rigl")]
RESUMED += [("llama", name) for name in ("snfs", "movement", "str")]
ROWS = [{"input_ids": row, "labels": row} for step in range(6) for row in tokens(step)]
OLD_TOKENS = (torch.arange(64) < 60)[:, None].expand(64, 32)


def plain(model):
    return st.bake(model).state_dict()


def hugging_face(model, callbacks, folder="out", optimizer=None, **more):
    arguments = {
        **{"max_steps": 12, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"learning_rate": 0.01, "weight_decay": 0.1, "save_steps": 5, "logging_steps": 4},
        **{"report_to": [], "use_cpu": True, "disable_tqdm": True, **more},
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **arguments),
        train_dataset=ROWS,
        eval_dataset=ROWS[:4],
        callbacks=callbacks,
        optimizers=(optimizer, None),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), RESUMED)
def test_trainer_resumes_bit_for_bit(kind, name):
    whole, resumed = (
        for_transformers.SparsityCallback(METHODS[name], exclude="last") for _ in "ab"
    )
    hugging_face(first := language_model(kind), [whole]).train()
    hugging_face(second := language_model(kind, seed=1), [resumed], "b").train("out/checkpoint-5")
    assert whole.sparsifier.step == resumed.sparsifier.step == 12
    assert whole.sparsifier.report().masked_sparsity > (0 if name == "str" else 0.799)
    assert_same_tensors(resumed.sparsifier.masks, whole.sparsifier.masks)
    assert_same_tensors(plain(second), plain(first))
    assert_same_tensors(type(first).from_pretrained("out/checkpoint-12").state_dict(), plain(first))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rigl", "movement"])
def test_trainer_resumes_a_model_that_was_masked_by_hand(name):
    ends = []
    for folder, checkpoint in (("a", None), ("b", "a/checkpoint-5")):
        optimizer = torch.optim.AdamW((model := language_model("llama")).parameters())
        st.sparsify(model, optimizer, METHODS[name], total_steps=12)
        hugging_face(model, [], folder, optimizer).train(checkpoint)
        ends.append(plain(model))
    assert_same_tensors(*ends)


@pytest.mark.slow
def test_the_same_trainer_can_go_back_to_a_checkpoint():
    trainer = hugging_face(
        language_model("llama"), [for_transformers.SparsityCallback(METHODS["movement"])]
    )
    trainer.train()
    first = plain(trainer.model)
    trainer.train("out/checkpoint-5")
    assert_same_tensors(plain(trainer.model), first)


def test_trainers_loggers_get_the_sparsity_and_old_tokens_stay_frozen():
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(logs["masked_sparsity"])

    model, seen = language_model("gpt2"), []
    before = model.lm_head.weight.detach().clone()
    frozen = {"lm_head.weight": OLD_TOKENS}
    trainer = hugging_face(
        model, [Logger(), for_transformers.SparsityCallback(METHODS["gmp"], frozen=frozen)]
    )
    trainer.train()
    assert seen == [row["masked_sparsity"] for row in trainer.state.log_history]
    assert 0 < seen[0] < seen[-1] == pytest.approx(0.8, abs=1e-3)
    assert torch.equal(model.lm_head.weight == before, OLD_TOKENS)


#: The worst loss counts as the best, so that an early checkpoint wins, as a dense one would.
EARLIEST_IS_BEST = {
    **{"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2},
    **{"metric_for_best_model": "loss", "greater_is_better": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, "out/checkpoint-4", "out/checkpoint-10"])
def test_the_best_checkpoint_is_chosen_among_those_at_the_target_sparsity(checkpoint):
    for folder, start in [("out", None), *([("b", checkpoint)] if checkpoint else [])]:
        callback = for_transformers.SparsityCallback(st.methods.gmp(0.8, end=8, interval=1))
        model = language_model("llama")
        trainer = hugging_face(model, [callback], folder, **EARLIEST_IS_BEST)
        trainer.train(start)
    losses = {r["step"]: r["eval_loss"] for r in trainer.state.log_history if "eval_loss" in r}
    assert max(losses, key=losses.get) < 8
    best = max((8, 10, 12), key=losses.get)
    saved = type(model).from_pretrained(f"out/checkpoint-{best}")
    assert_same_tensors(plain(model), saved.state_dict())
    assert callback.sparsifier.report().masked_sparsity == pytest.approx(0.8, abs=1e-3)


def test_the_best_checkpoint_comes_back_with_its_own_masks():
    class Watch(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved[state.global_step] = plain(model), callback.sparsifier.masks

    saved, callback = {}, for_transformers.SparsityCallback(METHODS["rigl"])
    trainer = hugging_face(
        model := language_model("llama"), [callback, Watch()], **EARLIEST_IS_BEST
    )
    trainer.train()
    assert trainer.state.best_global_step < 8  # RigL's last update.
    weights, masks = saved[trainer.state.best_global_step]
    assert_same_tensors(plain(model), weights)
    assert_same_tensors(callback.sparsifier.masks, masks)


def test_early_stopping_waits_for_the_target_sparsity():
    callback = for_transformers.SparsityCallback(st.methods.gmp(0.8, end=8, interval=1))
    impatient = transformers.EarlyStoppingCallback(1, early_stopping_threshold=10.0)
    trainer = hugging_face(language_model("llama"), [impatient, callback], **EARLIEST_IS_BEST)
    trainer.train()
    assert trainer.state.global_step == 10
    assert callback.sparsifier.report().masked_sparsity == pytest.approx(0.8, abs=1e-3)


def test_a_learned_sparsity_comes_back_with_the_best_checkpoint_and_is_pointed_out():
    callback = for_transformers.SparsityCallback(st.methods.str(logit=-5.0, logit_decay=2.0))
    trainer = hugging_face(model := language_model("llama"), [callback], **EARLIEST_IS_BEST)
    with pytest.warns(UserWarning, match="best checkpoint, which is now loaded"):
        trainer.train()
    saved = type(model).from_pretrained(trainer.state.best_model_checkpoint)
    assert_same_tensors(plain(model), saved.state_dict())


def adapted():
    return peft.get_peft_model(language_model("llama"), peft.LoraConfig(target_modules=["q_proj"]))


def adapt(model, method, checkpoint=None, folder="out", **options):
    callback = for_transformers.SparsityCallback(method, **options)
    trainer = hugging_face(model, [callback], folder, max_steps=6, save_steps=2)
    trainer.train(checkpoint)
    return trainer


@pytest.mark.parametrize("name", ["gmp", "rigl"])
def test_adapters_resume_over_a_fresh_base_and_over_one_that_was_pruned_further(name):
    trainer = adapt(model := adapted(), METHODS[name])
    end = plain(model)
    trainer.train("out/checkpoint-2")
    assert_same_tensors(plain(model), end)
    for again in (model, adapted()):
        adapt(again, METHODS[name], "out/checkpoint-2", "b")
        assert_same_tensors(plain(again), end)


@pytest.mark.parametrize("build", [adapted, lambda: language_model("llama")])
def test_the_biases_of_flap_resume_on_a_fresh_model(build):
    given = {"calibration": [{"input_ids": tokens(n)} for n in range(4)]}
    adapt(model := build(), st.methods.flap(0.5), **given)
    adapt(fresh := build(), st.methods.flap(0.5), "out/checkpoint-2", "b", **given)
    assert_same_tensors(plain(fresh), plain(model))


@pytest.mark.parametrize("name", ["gmp", "set", "sparsegpt"])
def test_an_earlier_releases_adapter_checkpoint_says_what_it_lacks(name):
    method, given = getattr(st.methods, name)(0.5), {}
    if method.needs_calibration:
        given = {"calibration": [{"input_ids": tokens(n)} for n in range(4)]}
    adapt(model := adapted(), method, **given)
    state = torch.load(file := "out/checkpoint-2/optimizer.pt")
    for packed in state["param_groups"][0]["sparsetrain"].values():
        for key in [key for key in packed if key.startswith("weights|")]:
            del packed[key]
    torch.save(state, file)
    if name == "gmp":
        adapt(fresh := adapted(), method, "out/checkpoint-2", "b")
        assert_same_tensors(plain(fresh), plain(model))
        with pytest.raises(st.UsageError, match="Resume on a fresh model"):
            adapt(model, method, "out/checkpoint-2", "b")
        return
    with pytest.warns(st.SparsetrainWarning, match="lacks the weights of the adapter's base"):
        adapt(adapted(), method, "out/checkpoint-2", "b", **given)


def test_saving_an_adapter_says_once_how_to_keep_its_pruned_base():
    trainer = adapt(model := adapted(), METHODS["gmp"])
    with pytest.warns(st.SparsetrainWarning, match="writes only the adapter"):
        trainer.save_model("adapter")
    model.save_pretrained("adapter")
    copy.deepcopy(model).unload().save_pretrained("base")
    base = transformers.LlamaForCausalLM.from_pretrained("base")
    st.sparsify(base, None, st.methods.fixed(st.nonzero_masks(base)))
    assert_same_tensors(plain(peft.PeftModel.from_pretrained(base, "adapter")), plain(model))


def test_both_trainers_say_why_there_is_no_best_checkpoint():
    method = st.methods.gmp(0.8, end=6, interval=1)
    options = EARLIEST_IS_BEST | {"max_steps": 7, "eval_steps": 2, "save_steps": 4}
    callback = for_transformers.SparsityCallback(method)
    with pytest.warns(st.SparsetrainWarning, match="no best checkpoint"):
        hugging_face(language_model("llama"), [callback], **options).train()
    best = ModelCheckpoint("saved", monitor="error", every_n_epochs=2)
    callback = for_lightning.SparsityCallback(st.methods.gmp(0.8, end="100%"))
    with pytest.warns(st.SparsetrainWarning, match="no best checkpoint"):
        fit(GettingWorse(), [callback, best], limit_train_batches=2)


@pytest.mark.parametrize(
    ("earlier", "message"), [(None, "no state of"), ("rigl", "another method")]
)
def test_trainer_refuses_a_checkpoint_of_something_else(earlier, message):
    callbacks = [for_transformers.SparsityCallback(METHODS[earlier])] if earlier else []
    hugging_face(language_model("llama"), callbacks).train()
    model, callback = language_model("llama"), for_transformers.SparsityCallback(METHODS["gmp"])
    with pytest.raises(st.UsageError, match=message):
        hugging_face(model, [callback], "b").train("out/checkpoint-5")
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.parametrize(
    ("option", "value", "message"), [("_n_gpu", 2, "DataParallel"), ("deepspeed", "a", "DeepSpeed")]
)
def test_trainers_other_wrappers_are_refused_before_the_model_changes(option, value, message):
    callback = for_transformers.SparsityCallback(METHODS["gmp"])
    trainer = hugging_face(language_model("gpt2"), [callback])
    setattr(trainer.args, option, value)
    with pytest.raises(st.UsageError, match=message):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)
    assert callback.sparsifier is None


class Language(lightning.LightningModule):
    def __init__(self, kind="llama", seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = language_model(kind, seed)

    def training_step(self, batch):
        return self.net(**batch).loss

    def test_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


LOADER = torch.utils.data.DataLoader(ROWS[:16], batch_size=2)


def fit(module, callbacks, checkpoint=None, **more):
    arguments = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **arguments | quiet | more)
    trainer.fit(module, LOADER, ckpt_path=checkpoint)
    return trainer


def every_epoch(**more):
    return ModelCheckpoint("saved", "{epoch}", save_top_k=-1, **more)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), RESUMED)
def test_lightning_resumes_bit_for_bit(kind, name):
    whole, resumed = (for_lightning.SparsityCallback(METHODS[name]) for _ in "ab")
    fit(first := Language(kind), [whole, every_epoch()])
    fit(second := Language(kind, seed=1), [resumed], "saved/epoch=0.ckpt")
    assert whole.sparsifier.step == resumed.sparsifier.step == 12
    assert whole.sparsifier.report().masked_sparsity > (0 if name == "str" else 0.799)
    assert_same_tensors(resumed.sparsifier.masks, whole.sparsifier.masks)
    assert_same_tensors(plain(second), plain(first))
    assert_same_tensors(
        Language.load_from_checkpoint("saved/epoch=2.ckpt").state_dict(), plain(first)
    )


def test_lightning_logs_freezes_and_tests_an_earlier_checkpoint_as_it_was():
    module, frozen = Language(), {"net.model.embed_tokens.weight": OLD_TOKENS}
    before = module.net.model.embed_tokens.weight.detach().clone()
    callbacks = [
        for_lightning.SparsityCallback(METHODS["rigl"], frozen=frozen),
        every_epoch(save_weights_only=True),
    ]
    trainer = fit(module, callbacks, logger=CSVLogger("logs", version=0), log_every_n_steps=4)
    assert same_bits(module.net.model.embed_tokens.weight[:60], before[:60])
    rows = sheet("logs/lightning_logs/version_0/metrics.csv")
    # The head stays dense, and is an eleventh of the linear weights.
    for key, expected in (("masked_sparsity", 0.8), ("sparsity", 0.8 * 10 / 11)):
        assert [float(row[key]) for row in rows] == pytest.approx([expected] * 3, abs=1e-3)
    trainer.test(module, LOADER, ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert_same_tensors(
        plain(module), Language.load_from_checkpoint("saved/epoch=0.ckpt").state_dict()
    )


class GettingWorse(Language):
    def on_train_epoch_end(self):
        self.log("error", float(self.current_epoch))


@pytest.mark.slow
@pytest.mark.parametrize("kept", [1, 2])
def test_lightnings_best_checkpoint_and_early_stop_wait_for_the_target_sparsity(kept):
    """An epoch has 4 steps, so epoch 2 is the first to end at the target."""
    best = ModelCheckpoint("saved", "{epoch}", monitor="error", save_top_k=kept)
    callback = for_lightning.SparsityCallback(st.methods.gmp(0.8, end=10, interval=1))
    stopping = EarlyStopping("error", patience=1)
    trainer = fit(GettingWorse(), [stopping, callback, best], max_epochs=6)
    assert trainer.global_step == 16
    assert Path(best.best_model_path).name == "epoch=2.ckpt"
    assert sorted(path.stem for path in Path("saved").iterdir()) == ["epoch=2", "epoch=3"][:kept]


def test_lightnings_best_checkpoint_may_be_the_first_under_a_constant_sparsity():
    best = ModelCheckpoint("saved", "{epoch}", monitor="error")
    fit(GettingWorse(), [for_lightning.SparsityCallback(METHODS["rigl"]), best])
    assert Path(best.best_model_path).name == "epoch=0.ckpt"


def test_lightnings_own_wrapper_is_followed():
    class ByHand(Language):
        def on_train_start(self):
            self.sparsifier = st.sparsify(
                self.net, self.optimizers(), METHODS["gmp"], total_steps=12
            )

    fit(module := ByHand(), [])
    assert module.sparsifier.report().masked_sparsity == pytest.approx(0.8, abs=1e-3)


def test_an_update_waits_when_lightning_skips_its_batch():
    class Skipping(Language):
        def training_step(self, batch):
            return None if self.global_step == 1 else super().training_step(batch)

    callback = for_lightning.SparsityCallback(METHODS["rigl"], total_steps=12)
    with pytest.warns(UserWarning, match="waits for the next step"):
        fit(Skipping(), [callback], max_steps=3)
    assert callback.sparsifier.last_update.step == 3
    assert callback.sparsifier.last_update.grown > 0


def test_mistakes_are_named():
    for arguments, options, message in (
        ((), {}, "needs a method"),
        ((st.methods.gmp,), {}, "must be a Method"),
        ((METHODS["gmp"],), {"exlude": "last"}, "Did you mean 'exclude'"),
    ):
        with pytest.raises(st.UsageError, match=message):
            for_lightning.SparsityCallback(*arguments, **options)


@pytest.mark.parametrize(
    ("extra", "module"), [("transformers",) * 2, ("lightning", "lightning.pytorch")]
)
def test_a_missing_framework_names_its_extra(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"sparsetrain.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"sparsetrain.integrations.{extra}")


def test_a_group_that_is_added_after_a_methods_own_is_saved_as_itself():
    layer, extra = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    method, framework = st.methods.str(logit_decay=0.1), Framework([], is_resuming=False)
    start_engine(layer, optimizer, method, Options(total_steps=4), framework)
    optimizer.add_param_group({"params": [extra], "lr": 0.7})
    state = optimizer.state_dict()
    assert [group["lr"] for group in state["param_groups"]] == [0.1, 0.7]
    optimizer.load_state_dict(state)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.1, 0.7]
