"""Refusing to score a run on examples that it, or a run that it comes from, has learnt from.

Examples are recognised by their digests. Honest data repeats some inputs across its splits, so a
few shared ones are no leak.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.base.seeds import seeded_generator
from sparsetrain.config.consent import needing_consent
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.errors import UsageError
from sparsetrain.job.ancestors import Ancestor, ancestors_of
from sparsetrain.job.expected_inputs import saved_preprocessing
from sparsetrain.job.export_lineage import DIVIDING_KEYS, ExportedRun
from sparsetrain.job.sections import bind_data, loaded_data
from sparsetrain.records.identity import Config
from sparsetrain.records.learnt_examples import read_learnt_examples
from sparsetrain.records.saved_run import load_run

#: How much of two splits may be shared, beyond what the repeats within the larger one explain.
_BETWEEN_SPLITS = 0.1
#: How much of a split an earlier run may have learnt from. Unrelated datasets share fewer.
_FROM_EARLIER_RUNS = 0.005
#: Of a larger training split, this many examples or a tenth are read, whichever is more.
_LARGEST_READ_WHOLE = 100_000
_MANY = 50
_NONE = torch.empty(0, dtype=torch.long)


@dataclass(frozen=True)
class Examples:
    """The digests of a dataset's splits, each read when it is first needed."""

    data: Dataset

    @cached_property
    def train(self) -> Tensor:
        if (split := self.data.train) is None:
            return _NONE
        return _sample(split).example_digests()

    @cached_property
    def held_out(self) -> dict[str, Tensor]:
        splits = {"validation": self.data.validation, "test": self.data.test}
        return {
            role: split.example_digests() for role, split in splits.items() if split is not None
        }

    def overlaps(self, is_learnt_from: bool) -> Iterator[str]:
        """A sentence for each two splits that have more in common than honest ones do."""
        pairs = []
        if is_learnt_from and self.data.train is not None:
            read = len(self.train) / len(self.data.train)
            pairs = [("training", self.train, role, read) for role in self.held_out]
        if "validation" in self.held_out:
            pairs.append(("validation", self.held_out["validation"], "test", 1.0))
        for first, digests, second, read in pairs:
            if count := _overlap(digests, self.held_out[second], read, self._repeats_by_chance):
                yield (
                    f"In {self.data.name}, {count:,} of the {len(self.held_out[second]):,} "
                    f"{second} examples are {first} examples too, so the {second} scores would be "
                    "too good. Give splits that share no examples, and oversample only after "
                    "splitting. If you leave the test split out, one is held out for you."
                )

    def note(self) -> str | None:
        """A line on the test examples that are training examples too, though too few to refuse."""
        count = int(torch.isin(self.held_out["test"], self.train).sum())
        if count <= _FROM_EARLIER_RUNS * len(self.held_out["test"]):
            return None
        return f"{count:,} of the {len(self.held_out['test']):,} test inputs occur in training too."

    def _repeats_by_chance(self) -> bool:
        """Whether two examples may well be equal, as short texts or rows of categories may.

        Among many images or measurements, repeats are copies, as from oversampling.
        """
        split = self.data.train
        if split is None or len(self.train.unique()) < _MANY:
            return True
        if split.input_kind != "features":
            return split.input_kind != "images"
        batch = next(iter(split.batches([torch.arange(min(len(split), 256))])))
        inputs = inputs_and_targets(batch)[0]
        is_measured = isinstance(inputs, Tensor) and inputs.is_floating_point()
        return not (is_measured and len(inputs.unique()) > 2 * _MANY)

    def learnt(self) -> Tensor:
        """What training on this data leaves a run unfit to be scored on."""
        if any(self.overlaps(is_learnt_from=True)):
            return self.train
        # An input that the data repeats across its splits is as fair for a later run as for this.
        return self.train[~torch.isin(self.train, torch.cat([*self.held_out.values()]))]

    def leaks_from(self, learnt: Tensor, source: str) -> Iterator[str]:
        """A sentence for each held-out split that an earlier run has learnt from."""
        for role, digests in self.held_out.items():
            shared = digests[torch.isin(digests, learnt)]
            if len(shared) <= _FROM_EARLIER_RUNS * len(digests):
                continue
            count = int((~torch.isin(shared, self.train)).sum())
            if count > _FROM_EARLIER_RUNS * len(digests):
                yield (
                    f"{source} has learnt from at least {count:,} of this run's {len(digests):,} "
                    f"{role} examples, so the {role} scores would be too good. Give both runs the "
                    "same splits, or score on other examples."
                )


@dataclass(frozen=True)
class Learnt:
    digests: Tensor
    """Those of all that a run and its ancestors learn from."""
    leaks: list[str]
    """A sentence for each."""
    notes: list[str]


def learnt_examples(
    data: Dataset, is_learnt_from: bool, ancestors: Mapping[str, Ancestor], config: Config
) -> Learnt:
    examples = Examples(data)
    leaks, learnt = list(examples.overlaps(is_learnt_from)), [_NONE]
    notes = [examples.note()] if is_learnt_from and not leaks else []
    for key, folder in ancestors.items():
        noun = "The run behind the export" if isinstance(folder, ExportedRun) else "The run"
        source = f"{noun} {folder.path}, which {key} names,"
        if (theirs := _learnt_by(folder, config)) is None:
            leaks.append(
                f"{source} has no record of the examples that it learnt from, and its data has "
                "changed since, so this run's validation or test examples may be among them. "
                "Restore that data and run its command again, which records them."
            )
        else:
            hint = _how_it_was_divided(folder.config()["data"], config["data"])
            leaks += [f"{leak} {hint}".strip() for leak in examples.leaks_from(theirs, source)]
            if not len(theirs) and _record_of(folder) is None:
                notes.append(f"{source} has no record of its examples. A leak cannot be ruled out.")
            learnt.append(theirs)
    if is_learnt_from:
        learnt.append(examples.learnt())
    return Learnt(torch.cat(learnt).unique(), leaks, [note for note in notes if note])


def _how_it_was_divided(theirs: Config, ours: Config) -> str:
    if other := [f"data.{key}={theirs[key]}" for key in DIVIDING_KEYS if theirs[key] != ours[key]]:
        return f"That run has {' '.join(other)}."
    if ours["validation"]:
        return (
            "data.validation draws by position, so it takes other examples once the data has grown "
            "or been reordered. Set it to 0, or give the data a validation split of its own."
        )
    return ""


def _record_of(folder: Ancestor) -> Tensor | None:
    if isinstance(folder, ExportedRun):
        return folder.learnt_examples()
    return read_learnt_examples(folder)


def _learnt_by(folder: Ancestor, config: Config, visited: tuple[Path, ...] = ()) -> Tensor | None:
    """What a run has learnt from. Without a record, that is worked out from its config."""
    if (recorded := _record_of(folder)) is not None:
        return recorded
    if isinstance(folder, ExportedRun):
        return _NONE
    run, learnt = load_run(folder), [_NONE]
    with suppress(UsageError, OSError):  # Its own sources may be gone.
        for earlier in ancestors_of(run.config).values():
            if (path := earlier.path.resolve()) not in visited:
                found = _learnt_by(earlier, config, (*visited, path))
                learnt.append(_NONE if found is None else found)
    theirs, ours = run.config["data"], config["data"]
    has_learnt = any(stage["steps"] or "calibration" in stage for stage in run.stages.values())
    # Another target is taken for other data. Loading it would run code that nobody asked for.
    if has_learnt and theirs["_target_"] == ours["_target_"]:
        split_alike = ours | {key: theirs[key] for key in DIVIDING_KEYS}
        is_safe = all(
            pair in needing_consent({"data": ours}) for pair in needing_consent({"data": theirs})
        )
        data = _data_of(run.config, split_alike)
        if data is None and is_safe and split_alike != theirs:
            data = _data_of(run.config, theirs)
        if data is not None:
            learnt.append(Examples(data).learnt())
        elif split_alike == theirs:
            return None
    return torch.cat(learnt)


def _data_of(saved: Config, section: Config) -> Dataset | None:
    """Load the data of a `data` section, if that is the data that the saved run had."""
    offline = {"download": False} if "download" in section else {}
    with suppress(UsageError, OSError):
        source = bind_data({**saved, "data": {**section, **offline}})
        data = loaded_data(source, section["hold_out_by"]).holding_out(section["validation"])
        prepared = data
        if (preprocessing := saved_preprocessing(saved)) is not None:
            prepared = data.each_split(lambda split: split.preprocessed(preprocessing))
        if prepared.fingerprint_by_name() == saved["inputs"]["data"]:
            return data
    return None


def _sample(split: Split) -> Split:
    if len(split) <= _LARGEST_READ_WHOLE:
        return split
    order = torch.randperm(len(split), generator=seeded_generator(0, "leaks"))
    return split.subset(order[: max(_LARGEST_READ_WHOLE, len(split) // 10)].sort().values)


def _overlap(
    first: Tensor, second: Tensor, read: float, repeats_by_chance: Callable[[], bool]
) -> int:
    """How many of `second` are in `first` too, or 0 if chance explains them.

    `first` is the share `read` of its split.
    """
    count = int(torch.isin(second, first).sum())
    if not count or torch.equal(first.sort().values, second.sort().values):
        return count
    # A new example is in a split about as often as one of its own has a twin there (Good, 1953).
    twins = _share_with_a_twin if repeats_by_chance() else lambda _: 0.0
    expected = twins(first)
    is_too_many = count > _most_by_chance(expected, len(second), read)
    # A small first split may lie wholly within the second.
    reverse = int(torch.isin(first, second).sum())
    is_within = reverse > _most_by_chance(twins(second), len(first), 1.0)
    return count if is_too_many or (is_within and len(first) < len(second)) else 0


def _share_with_a_twin(digests: Tensor) -> float:
    counts = digests.unique(return_counts=True)[1]
    return float(counts[counts > 1].sum()) / len(digests)


def _most_by_chance(share: float, size: int, read: float) -> float:
    four_deviations = 4 * math.sqrt(size * share * (1 - share))
    return size * (share + _BETWEEN_SPLITS * read * (1 - share)) + four_deviations
