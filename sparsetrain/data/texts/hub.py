"""The splits of a dataset on the Hugging Face hub, or in a folder of the `datasets` library."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sparsetrain.data.holding_out import serves_as_test
from sparsetrain.data.texts.tables import (
    ROWS_PER_PART,
    Parts,
    TextTable,
    Wanted,
    from_arrow,
    is_table,
    quiet_datasets,
    quietly,
    table_parts,
)
from sparsetrain.errors import UsageError, suggest

_VALIDATION_SPLITS = ("validation", "val", "valid", "dev")
#: A dataset of more bytes is not downloaded for the sake of its first rows.
_LARGEST_DOWNLOAD = 10**9
_SLICE = re.compile(r"\[[^]]*\](\(\w+\))?")


def hub_tables(
    name: str,
    subset: str | None,
    train: str | None,
    test: str | None,
    wanted: Wanted,
    *,
    can_be_scored: Callable[[Parts], bool] = lambda _: True,
    in_parts: bool = False,
    needs_only_start: bool = False,
    needs_test: bool = True,
) -> tuple[dict[str, Parts], list[str]]:
    """Open a dataset of the hub, or a folder. Returns its tables by role, and notes for the user.

    `train` and `test` name splits, which by default are those so called, or slices such as
    `train[:10%]`. A dataset with nothing but a training split gives no `test`.
    """
    splits = _hub_splits(name, subset, wanted, in_parts, needs_only_start)
    found = {
        key: _chosen(name, key, choice, splits)
        for key, choice in (("train", train), ("test", test))
        if choice is not None
    }
    if train is None and "train" in splits:
        found = {"train": splits["train"]} | found
    if test is not None or not needs_test:
        return found, []
    others = {split: splits[split] for split in splits if split not in _names_in(train or "train")}
    notes = []
    if "test" in others:
        if can_be_scored(scored := others.pop("test")):
            return found | {"test": scored}, []
        notes.append(f"The test split of {name} has no labels.")
    for split in _VALIDATION_SPLITS:
        if split in others:
            return found | {"test": others[split]}, [*notes, serves_as_test(repr(split))]
    if found and not others:
        return found, notes
    raise UsageError(
        f"{name} has no test split to score. Name another in data.test: {', '.join(others)}."
    )


def _names_in(choice: str) -> list[str]:
    return [name.strip() for name in _SLICE.sub("", choice).split("+")]


def _chosen(name: str, key: str, choice: str, splits: Mapping[str, Parts]) -> Parts:
    """The rows that a choice such as `train[:10%]+validation` stands for in `load_dataset`."""
    if choice in splits:
        return splits[choice]
    for split in _names_in(choice):
        if split not in splits:
            raise UsageError(
                f"{name} has no split {split!r}. Set data.{key}. {suggest(split, splits)}"
            )
    needs_length = "%" in choice or re.search(r"-\d", choice)
    lengths = {
        split: sum(map(len, splits[split]())) if needs_length else sys.maxsize
        for split in _names_in(choice)
    }
    with quiet_datasets(f"data.{key}={choice}") as datasets:
        ranges = datasets.ReadInstruction.from_spec(choice).to_absolute(lengths)

    def parts() -> Iterator[TextTable]:
        is_empty = True
        for rows in ranges:
            for part in _sliced(splits[rows.splitname], rows.from_, rows.to):
                is_empty = False
                yield part
        if is_empty:
            raise UsageError(f"data.{key}={choice} takes no row of {name}.")

    return parts


def _sliced(parts: Parts, start: int, stop: int) -> Iterator[TextTable]:
    for part in parts():
        if rows := range(max(start, 0), min(stop, len(part))):
            yield part.only(rows)
        start, stop = start - len(part), stop - len(part)
        if stop <= 0:
            return


def _hub_splits(
    name: str, subset: str | None, wanted: Wanted, in_parts: bool, needs_only_start: bool
) -> dict[str, Parts]:
    folder = Path(name).expanduser()
    with quiet_datasets(f"data.name={name}") as datasets:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            if subset is not None:
                raise UsageError(f"{name} was saved by save_to_disk, so it has no data.subset.")
            saved = datasets.load_from_disk(str(folder))
            loaded = saved if isinstance(saved, Mapping) else {"train": saved}
        else:
            address = str(folder) if folder.is_dir() else name
            builder = datasets.load_dataset_builder(address, subset)
            if folder.is_dir() and _has_plain_tables(builder):
                return {
                    str(split): partial(_shard_parts, paths, wanted, in_parts)
                    for split, paths in builder.config.data_files.items()
                }
            is_large = (builder.info.download_size or math.inf) > _LARGEST_DOWNLOAD
            loaded = datasets.load_dataset(address, subset, streaming=needs_only_start and is_large)

    def parts(split: str) -> Iterator[TextTable]:
        place, rows, first = f"The {split} split of {name}", loaded[split], 0
        for some in quietly(place, rows.with_format("arrow").iter(ROWS_PER_PART)):
            yield from_arrow(place, some, rows.features or {}, wanted, first)
            first += len(some)
        if not first:
            raise UsageError(f"{place} has no rows.")

    return {str(split): partial(parts, split) for split in loaded}


def _has_plain_tables(builder: Any) -> bool:
    """Whether the library would guess the files' types, and so rewrite 007, NA and dates."""
    has_own_layout = any(getattr(builder.config, key, None) for key in ("field", "column_names"))
    if builder.name not in ("csv", "json") or builder.info.features or has_own_layout:
        return False
    return all(
        is_table(Path(path)) for paths in builder.config.data_files.values() for path in paths
    )


def _shard_parts(paths: Sequence[str], wanted: Wanted, in_parts: bool) -> Iterator[TextTable]:
    for path in paths:
        yield from table_parts(Path(path), wanted, in_parts)
