"""Comparing the tokenizers of two models, and saving one beside its model."""

from pathlib import Path
from typing import Any

from sparsetrain.errors import UsageError, import_extra
from sparsetrain.models.hf_models import finds_end_by_padding

#: It shows how a tokenizer treats capitals, accents, digits and spaces, and what it adds to a text.
_SAMPLE = " A Good film, not SO bad: 1234 naïve plots…\n\tThe end"


def tokenizer_of(name: str) -> Any:
    """Load the tokenizer of a folder or a repository, or return None if it has none."""
    transformers = import_extra("transformers", "transformers", "A model's tokenizer")
    address = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(address, trust_remote_code=False)
    except (OSError, ValueError, TypeError, KeyError):
        return None
    # From a folder without a tokenizer's files, transformers makes one that knows no word.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def are_alike(one: Any, other: Any) -> bool:
    """Whether two tokenizers give a text the same tokens."""
    return bool(one.get_vocab() == other.get_vocab()) and (
        one(_SAMPLE)["input_ids"] == other(_SAMPLE)["input_ids"]
    )


def save_tokenizer(name: str, classifier: Any, folder: Path) -> None:
    """Save a tokenizer with its chat template.

    Given the config of a `classifier`, it is made to pad a batch as that model needs.
    """
    if (tokenizer := tokenizer_of(name)) is None:
        raise UsageError(f"{name} has no tokenizer any more. Put the run's tokenizer back there.")
    if classifier is not None and finds_end_by_padding(classifier):
        # On the left, padding would move the text to other positions than it was scored at.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        if (wanted := classifier.get_text_config().pad_token_id) != tokenizer.pad_token_id:
            tokenizer.pad_token = _usable_as_padding(tokenizer, wanted)
    tokenizer.save_pretrained(folder)


def _usable_as_padding(tokenizer: Any, number: int | None) -> str | None:
    """That token, unless making it a special one would cut other tokens apart."""
    if number is None or not 0 <= number < len(tokenizer):
        return None
    token: str = tokenizer.convert_ids_to_tokens(number)
    is_part_of_another = any(token in other != token for other in tokenizer.get_vocab())
    return None if is_part_of_another and number not in tokenizer.added_tokens_decoder else token
