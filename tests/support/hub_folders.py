"""Tiny models in folders, as transformers and timm save them."""

import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "plot", "very", "not", "so", ",", '"', "é"]


def save_tokenizer(folder, pads=True):
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token" if pads else "eos_token": "[PAD]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)


def saved_bert(folder="bert", labels=None):
    """With `labels` it is a classifier, and otherwise a bare encoder."""
    torch.manual_seed(1)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes, **named)
    model = (transformers.BertForSequenceClassification if labels else transformers.BertModel)(
        config
    )
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()


def saved_gpt2(folder="gpt2"):
    torch.manual_seed(1)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(folder)
    save_tokenizer(folder, pads=False)
    return model.eval()
