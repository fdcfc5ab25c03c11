"""The keys of `data=text` that follow from the model, and from whether the run trains."""

from contextlib import suppress
from functools import partial

from sparsetrain import data, models
from sparsetrain.config.binding import Section, load_target
from sparsetrain.data.texts.windows import USUAL_LENGTH
from sparsetrain.errors import UsageError
from sparsetrain.job.ancestors import ancestors_of
from sparsetrain.job.model_source import ModelSource
from sparsetrain.models.hf_source import library

#: The length at which the papers on pruning language models calibrate and score.
_PAPERS_LENGTH = 2_048
#: A run that does not train draws its calibration windows from this many tokens. That is 16 times
#: what papers calibrate on, and more than all of WikiText-2.
_TOKENS_TO_DRAW_FROM = 2**22
#: What the configs of transformers call the most tokens that a model takes.
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def fill_in_length(config: Section) -> None:
    """Replace `data.length=null` by its number, since that is part of the run's identity."""
    section, model = config["data"], config["model"]
    is_text = load_target("data", section) is data.text
    if section.get("length") is None and (is_text or "data.length" in config.get("untyped", ())):
        is_hf = is_text and load_target("model", model) is models.hf
        section["length"] = _length_for(config) if is_hf else USUAL_LENGTH


def reading_what_is_needed(source: "partial[object]", config: Section) -> "partial[object]":
    """Settle `data.train_windows=auto`. The config keeps `auto`, so that it can be run for longer.

    The number does not depend on the method, so that a dense run and a calibrated one have the same
    data and can be compared.
    """
    if source.func is not data.text or source.keywords.get("train_windows") != "auto":
        return source
    train, section = config["train"], config["data"]
    duration = next((train[k] for k in ("flops", "steps", "epochs") if train[k] is not None), None)
    # Validation windows are drawn from all that is read, and must be those of a run that trains.
    if duration != 0 or section["validation"]:
        return source
    counts = [train[key] for key in ("calibration_examples", "score_examples")]
    windows = _TOKENS_TO_DRAW_FROM // max(section["length"], 1)
    most = max(count for count in (1, windows, *counts) if isinstance(count, int))
    return partial(source, train_windows=most)


def _length_for(config: Section) -> int:
    options, positions = config["model"].get("options") or {}, []
    # A model or a run that cannot be found is reported when the model is built.
    with suppress(UsageError), library(described_by(source_of(config))) as (transformers, address):
        whole = transformers.AutoConfig.from_pretrained(address, trust_remote_code=False)
        own = whole.get_text_config(decoder=True)
        given = [options[key] for key in _POSITION_KEYS if key in options]
        positions = given or [getattr(own, key, None) for key in _POSITION_KEYS]
    return min([_PAPERS_LENGTH, *(n for n in positions if isinstance(n, int) and n > 1)])


def source_of(config: Section) -> ModelSource:
    return ModelSource(config, ancestors_of(config))


def described_by(source: ModelSource) -> str:
    """Where the model's files are: with the run that it continues, or else under `model.name`."""
    named = partial(models.hf, name=source.config["model"].get("name"))
    return str(source.architecture(named).keywords["name"])
