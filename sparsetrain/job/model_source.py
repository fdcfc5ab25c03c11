"""Where a job takes its model's config and its tokenizer from, and keeping them in its folder."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job import expected_inputs
from sparsetrain.job.ancestors import Ancestor
from sparsetrain.job.pretrained_folder import (
    HF,
    KEPT,
    kept_folder,
    save_companions,
    tokenizer_name,
)
from sparsetrain.job.tokenizers import are_alike, tokenizer_of
from sparsetrain.models.hf_models import name_classes
from sparsetrain.models.hf_source import config_checksum
from sparsetrain.records.identity import Config, is_ours
from sparsetrain.records.own_files import OwnFiles
from sparsetrain.records.run_folder import RunFolder


@dataclass(frozen=True, eq=False)
class ModelSource:
    """Weights from a run need that run's config and tokenizer, whatever `model.name` holds now."""

    config: Config
    ancestors: Mapping[str, Ancestor]

    def architecture(self, bound: "partial[nn.Module]") -> "partial[nn.Module]":
        return bound if self._inherited is None else partial(bound, name=str(self._inherited))

    def data_source(self, bound: "partial[object]") -> "partial[object]":
        if self._takes_tokenizer:
            if self._parent is not None and self.inherited_tokenizer is None:
                self._check_tokenizer(self._parent)
            if isinstance(teacher := self.ancestors.get("distill.teacher"), RunFolder):
                self._check_tokenizer(teacher)
        inherited = self.inherited_tokenizer
        return bound if inherited is None else partial(bound, tokenizer=inherited)

    def inputs(self, target: Callable[..., Any]) -> dict[str, str]:
        """What the identity gains for a model that is described by a file."""
        if self._inherited is None or self._parent is None:
            return expected_inputs.config_checksum(target, self.config["model"])
        return {"model": self._parent.config()["inputs"]["model"]}

    def guard(self, target: Callable[..., Any]) -> Callable[[], None] | None:
        """What raises once that file has changed, since later stages build the model from it."""
        if self._inherited is not None or not (first := self.inputs(target)):
            return None

        def check() -> None:
            if self.inputs(target) != first:
                raise UsageError(
                    f"The config of {self.config['model']['name']} has changed since this run "
                    "began. Put the earlier one back, and run the command again to go on."
                )

        return check

    @cached_property
    def inherited_tokenizer(self) -> str | None:
        """The parent's tokenizer, if it takes the place of the one that `model.name` has."""
        model, data = self.config["model"], self.config["data"]
        is_default = model["_target_"] == HF and data.get("tokenizer") == model["name"]
        if not (
            is_default and self._takes_tokenizer and self._parent and kept_folder(self._parent)
        ):
            return None
        read_bytes = self._parent.config()["data"].get("tokenizer") == "bytes"
        return "bytes" if read_bytes else tokenizer_name(self._parent)

    def keeper(self, bench: Workbench) -> Callable[[RunFolder, Config], None]:
        """What writes the files into the run's folder. It holds on to no weights."""
        section, kind = self.config["model"], bench.data.test.input_kind
        if section["_target_"] != HF:
            return partial(self._keep, None, None, kind)
        model: Any = bench.inspected_model()
        if bench.narrowing is not None:  # The sizes that it is cut to are in the stage's result.
            with torch.device("meta"):
                model = bench.at_full_size().drawn_model()
        config = copy.deepcopy(model.config)
        if section["new_classifier"] and kind != "tokens" and bench.data.class_names:
            name_classes(config, bench.data.class_names)
        generation = model.generation_config if model.can_generate() else None
        return partial(self._keep, config, generation, kind)

    def _keep(
        self, config: Any, generation: Any, kind: str, run: RunFolder, recorded: Config
    ) -> None:
        tokenizer = self._tokenizer
        source = None if config is None else str(self._inherited or self.config["model"]["name"])
        if source and kind != "images" and not self._takes_tokenizer and tokenizer_of(source):
            tokenizer = source  # A user's own dataset does not tell us its tokenizer.
        if (config is None and tokenizer is None) or (run.has_records() and kept_folder(run)):
            return
        with tempfile.TemporaryDirectory() as temporary:
            if config is not None:
                config.to_json_file(Path(temporary, "config.json"))
            scored = None if config is None else recorded["scored_images"]
            save_companions(Path(temporary), config, generation, kind, tokenizer, scored, source)
            paths = [path for path in Path(temporary).rglob("*") if path.is_file()]
            drafts = {path.relative_to(temporary).as_posix(): path for path in paths}
            (run.path / KEPT).mkdir(exist_ok=True)
            own = OwnFiles(run.path / KEPT)
            own.refuse_foreign(drafts, "Move those files, or choose another out=.")
            own.write(drafts, outdated=own.names)

    @property
    def _takes_tokenizer(self) -> bool:
        return is_ours(self.config["data"]["_target_"]) and "tokenizer" in self.config["data"]

    @property
    def _tokenizer(self) -> str | None:
        """The tokenizer of transformers that the data is read with, if any."""
        if not self._takes_tokenizer:
            return None
        name = self.inherited_tokenizer or self.config["data"]["tokenizer"]
        return None if name == "bytes" else name

    @cached_property
    def _parent(self) -> RunFolder | None:
        """The run whose weights this one starts from."""
        source = self.ancestors.get("start.run") or self.ancestors.get("model.weights")
        takes_weights = self.config["start"]["take"] != "masks"
        return source if isinstance(source, RunFolder) and takes_weights else None

    @cached_property
    def _inherited(self) -> Path | None:
        """The parent's files, unless `model.name` was chosen to give its weights another config."""
        ours = self.config["model"]
        if self._parent is None or ours["_target_"] != HF:
            return None
        saved = self._parent.config()
        if saved["model"]["_target_"] != HF or (folder := kept_folder(self._parent)) is None:
            return None
        is_same = ours["name"] == saved["model"]["name"]
        is_same = is_same or config_checksum(ours["name"]) == saved["inputs"]["model"]
        return folder if is_same else None

    def _check_tokenizer(self, run: RunFolder) -> None:
        saved = run.config()["data"]
        if not is_ours(saved["_target_"]) or "tokenizer" not in saved:
            return
        theirs, ours = tokenizer_name(run), self._tokenizer
        if theirs is None or ours is None:
            is_alike = theirs == ours
        else:  # One that cannot be loaded is reported by what needs it.
            one, other = tokenizer_of(theirs), tokenizer_of(ours)
            is_alike = one is None or other is None or are_alike(one, other)
        if not is_alike:
            model, remedy = run.config()["model"], f"data.tokenizer={theirs or 'bytes'}"
            if run == self._parent and model["_target_"] == HF != self.config["model"]["_target_"]:
                remedy = f"model=hf model.name={model['name']}, as that run has, or {remedy}"
            refuse_in_new_runs(
                f"{run.path} was trained with another tokenizer than {ours or 'bytes'}, so the "
                f"tokens would mean something else to it. Set {remedy}."
            )
