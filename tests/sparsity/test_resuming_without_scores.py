"""A resume takes its masks from the saved state, and never scores or calibrates again."""

import copy

import peft
import pytest

import sparsetrain as st
from sparsetrain.integrations import lightning as for_lightning
from sparsetrain.integrations import transformers as for_transformers
from tests.ecosystem.test_callbacks import hugging_face
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens
from tests.support.lightning_fits import BATCHES, Small, every_epoch, loader, trainer_with
from tests.support.small_models import sgd

SCORED = {
    "wanda": st.methods.wanda(
        0.6, st.parts.Owl(1.5, blocks=["net.0", "net.2"]), blocks=["net.0", "net.2"]
    ),
    "sparsegpt": st.methods.sparsegpt(0.5),
    "gmp with owl": st.methods.gmp(0.6, st.parts.Owl(1.5, blocks=["net.0", "net.2"]), interval=1),
    "snip": st.methods.snip(0.6),
    "rigl": st.methods.rigl(0.6, interval=2),
}


class Scored(Small):
    def forward(self, batch):
        assert self.may_score
        return self.net(batch)

    def __init__(self, seed):
        super().__init__(seed)
        self.may_score = seed == 0


def options_for(method):
    if method.needs_calibration:
        return {"calibration": BATCHES}
    return {"loss": lambda model: model(BATCHES[0]).square().mean()}


@pytest.mark.parametrize("name", SCORED)
def test_under_lightning(name):
    ends = []
    for seed, checkpoint in enumerate([None, "saved/epoch=0.ckpt"]):
        callback = for_lightning.SparsityCallback(SCORED[name], **options_for(SCORED[name]))
        trainer = trainer_with(callback, *([] if seed else [every_epoch()]), max_epochs=3)
        trainer.fit(module := Scored(seed), loader(3), ckpt_path=checkpoint)
        ends.append(module.state_dict())
    assert_same_tensors(*ends)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()


@pytest.mark.parametrize("weights", ["before", "after", "never"])
@pytest.mark.parametrize("name", SCORED)
def test_in_a_loop_whose_optimizer_was_loaded_first(name, weights):
    options = {"total_steps": 10, **options_for(SCORED[name])}
    whole, resumed = Scored(0), Scored(1)
    st.sparsify(whole, first := sgd(whole), SCORED[name], **options)
    train(whole, first, BATCHES[:3])
    model_state, optimizer_state = copy.deepcopy((whole.state_dict(), first.state_dict()))
    train(whole, first, BATCHES[3:])
    (second := sgd(resumed)).load_state_dict(optimizer_state)
    if weights == "before":
        resumed.load_state_dict(model_state, strict=False)
    st.sparsify(resumed, second, SCORED[name], **options)
    if weights == "never":
        with pytest.raises(st.UsageError, match="Load the model's state"):
            train(resumed, second, BATCHES[3:])
        return
    if weights == "after":
        resumed.load_state_dict(model_state)
    train(resumed, second, BATCHES[3:])
    assert_same_tensors(resumed.state_dict(), whole.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [st.methods.sparsegpt(0.5), st.methods.acdc(0.5, start=1, phase=2)]
)
def test_an_adapters_checkpoint_has_what_the_method_did_to_its_base(method):
    ends = []
    for folder, checkpoint in (("a", None), ("b", "a/checkpoint-5")):
        config = peft.LoraConfig(target_modules=["q_proj"])
        model = peft.get_peft_model(language_model("llama"), config)
        calibrates = method.needs_calibration and checkpoint is None
        given = {"calibration": [{"input_ids": tokens(n)} for n in range(4)]} if calibrates else {}
        callback = for_transformers.SparsityCallback(method, **given)
        hugging_face(model, [callback], folder).train(checkpoint)
        ends.append(model.state_dict())
    assert_same_tensors(*ends)
