"""Pretrained models meet tables: their positions, their padding, and the classes they know."""

from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from torch.nn import functional

from sparsetrain import UsageError, data, export
from sparsetrain.job.text_fit import check_texts_fit
from sparsetrain.run import run
from tests.support import refusal
from tests.support.hub_folders import WORDS, saved_bert, saved_gpt2
from tests.support.tables import table, written

BERT = ("data=labelled_text", "model=hf", "model.name=bert", "wandb.mode=disabled")
SCORED = (*BERT, "data.test=test.csv", "train.epochs=0")
TEXTS = ["very good film", "bad", "not so good plot"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def write_labels(labels, name="test.csv", texts=TEXTS):
    return written(name, table(zip(texts, labels, strict=True)))


def plain_loss(model, outputs):
    """The mean loss on `TEXTS`, if those outputs of the model are the right ones."""
    tokens = [torch.tensor([[WORDS.index(word) for word in text.split()]]) for text in TEXTS]
    logits = torch.cat([model(text).logits for text in tokens])
    return pytest.approx(functional.cross_entropy(logits, torch.tensor(outputs)).item(), 1e-5)


def loss_of(*overrides):
    return run(*overrides).stages["train"]["test_loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "outputs"),
    [(["bad", "good", "bad"], [2, 0, 2]), (["so-so"] * 3, [1] * 3), ([2, 0, 0], [2, 0, 0])],
)
def test_a_test_file_may_lack_some_of_a_classifiers_classes(labels, outputs):
    model = saved_bert(labels=["GOOD", "SO-SO", "BAD"])
    write_labels(labels)
    assert loss_of(*SCORED) == plain_loss(model, outputs)


def test_a_test_file_may_lack_some_of_a_runs_classes():
    saved_bert(labels="abc")
    write_labels("abc", "train.csv", ["so", "film", "plot"])
    write_labels("cab")
    first = run(*BERT, "data.train=train.csv", "data.test=test.csv", "train.steps=1", "out=first")
    write_labels("cbb")
    later = loss_of(*SCORED, "model.pretrained=false", "start.run=first")
    assert later == plain_loss(first.model(), [2, 1, 1])


@pytest.mark.slow
def test_classes_with_other_names_are_not_matched_by_position(capsys):
    model = saved_bert(labels=["POSITIVE", "NEGATIVE"])
    write_labels(["pos", "neg", "pos"])
    assert "'model.options={id2label:{0:neg,1:pos}}'" in refusal(capsys, *SCORED)
    named = "model.options={id2label:{0:pos,1:neg}}"
    assert loss_of(*SCORED, named) == plain_loss(model, [0, 1, 0])
    write_labels(["neg", "pos"], "train.csv", ["so", "film"])
    anew = ("data.train=train.csv", "data.test=test.csv", "model.new_classifier=true")
    assert run(*BERT, *anew, "train.steps=1").model().config.id2label == {0: "neg", 1: "pos"}


@pytest.mark.parametrize(
    ("known", "labels", "message"),
    [
        (["good", "so-so", "bad"], ["good", "awful", "good"], "not all among them"),
        (["1 star", "2 stars", "3 stars"], [1, 2, 2], "not all among them"),
        (["1", "2", "3"], [1, 2, 4], "trained on other classes"),
        (None, ["good"] * 3, "only one label 'good'"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(known, labels, message, capsys):
    saved_bert(labels=known)
    write_labels(labels)
    assert message in refusal(capsys, *SCORED)


@pytest.mark.slow
def test_pairs_are_scored_and_exported_as_transformers_scores_them():
    model = saved_bert(labels=["no", "yes"])
    words = [*WORDS[:7], "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    tokenizer.save_pretrained("bert")
    first, second = ["very good film", "bad"], ["good", "very bad plot film"]
    written("test.csv", table(zip(first, second, ["yes", "no"], strict=True), ("a", "b", "label")))
    batch = tokenizer(first, second, padding=True, return_tensors="pt")
    expected = model(**batch, labels=torch.tensor([1, 0])).loss.item()
    assert loss_of(*SCORED, "data.text_column=[a,b]", "out=out") == pytest.approx(expected, 1e-5)
    assert export.main(["out", "--format", "onnx", "--batch-size", "2"]) == 0
    session = onnxruntime.InferenceSession("out/exports/train/model.onnx")
    found = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]
    torch.testing.assert_close(torch.from_numpy(found), model(**batch).logits)
    one_type = transformers.BertModel(transformers.BertConfig(type_vocab_size=1, **SIZES))
    pairs = data.labelled_text(test="test.csv", text_column=["a", "b"], tokenizer="bert")
    with pytest.raises(UsageError, match="token types for pairs"):
        check_texts_fit(one_type, pairs)


def test_one_long_training_text_is_refused_before_training(capsys):
    saved_gpt2("bert")
    write_labels("aba")
    write_labels("abab", "train.csv", ["so", "film", "very " * 20, "plot"])
    both = (*BERT, "data.train=train.csv", "data.test=test.csv", "train.steps=2")
    message = refusal(capsys, *both, "out=out")
    assert "a text of 20 tokens, and the model has positions for only 16" in message
    assert not Path("out").exists()
    assert run(*both, "data.length=16", "model.new_classifier=true").finished


def test_the_limits_of_a_model_are_found_by_trial_on_any_dataset():
    config = transformers.RobertaConfig(vocab_size=9, max_position_embeddings=12, **SIZES)
    model = transformers.RobertaForSequenceClassification(config)

    def padded(examples):
        tokens = torch.nn.utils.rnn.pad_sequence([text for text, _ in examples], True, 1)
        labels = torch.tensor([label for _, label in examples])
        return {"input_ids": tokens, "attention_mask": tokens != 1, "labels": labels}

    def check(last):
        rows = [(torch.tensor(text), n % 2) for n, text in enumerate([[4, 5], [6], [7, 8], last])]
        check_texts_fit(model, data.from_torch(rows[1:], rows[:2], collate=padded))

    check([8] * 10)
    with pytest.raises(UsageError, match="11 tokens, and the model has positions for only 10"):
        check([8] * 11)
    with pytest.raises(UsageError, match="the token 9, which is beyond the model's vocabulary"):
        check([9])


def test_a_model_that_needs_the_end_of_a_text_gets_it_in_every_trial():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 128}
    config = transformers.BartConfig(
        max_position_embeddings=6, eos_token_id=ord("."), pad_token_id=0, **sizes
    )
    model = transformers.BartForSequenceClassification(config)
    check_texts_fit(model, data.labelled_text(test=write_labels("ab", texts=["z.", "abcde."])))
    with pytest.raises(UsageError, match="positions for only 6"):
        check_texts_fit(model, data.labelled_text(test=write_labels("ab", texts=["z.", "abcdef."])))


def test_the_example_of_a_long_text_keeps_its_last_token():
    split = data.labelled_text(test=write_labels("aba", texts=["abcdefg.", "a.", "b."])).test
    assert bytes(split.example()["input_ids"][0].tolist()) == b"abc."
    assert bytes(split.tokens[0].tolist()) == b"abcdefg."


def test_our_language_model_is_refused_on_labelled_texts(capsys):
    write_labels("aba")
    message = refusal(
        capsys, "data=labelled_text", "data.test=test.csv", "model=gpt", "train.epochs=0"
    )
    assert "model=gpt predicts the next token, and this data has a label for each text" in message
