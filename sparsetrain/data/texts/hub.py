"""The splits of a dataset on the Hugging Face hub, or in a folder of the `datasets` library."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sparsetrain.data.holding_out import serves_as_test
from sparsetrain.data.texts.tables import (
    TextTable,
    Wanted,
    from_arrow,
    is_table,
    quiet_datasets,
    read_table,
)
from sparsetrain.errors import UsageError, suggest

_VALIDATION_SPLITS = ("validation", "val", "valid", "dev")


def hub_tables(
    name: str,
    subset: str | None,
    train: str | None,
    test: str | None,
    wanted: Wanted,
    can_be_scored: Callable[[TextTable], bool] = lambda _: True,
) -> tuple[dict[str, TextTable], list[str]]:
    """Load a dataset of the hub, or a folder. Returns its tables by role, and notes for the user.

    `train` and `test` name splits, which by default are those so called. A dataset with nothing but
    a training split gives no `test`.
    """
    splits = _hub_splits(name, subset, wanted)
    for key, split in (("train", train), ("test", test)):
        if split is not None and split not in splits:
            raise UsageError(
                f"{name} has no split {split!r}. Set data.{key}. {suggest(split, splits)}"
            )
    train = train or "train"
    found = {"train": splits.pop(train)()} if train in splits and train != test else {}
    if test is not None:
        scored = splits[test]()
        return found | ({"train": scored} if train == test else {}) | {"test": scored}, []
    if found and not splits:
        return found, []
    notes = []
    if "test" in splits:
        if can_be_scored(scored := splits.pop("test")()):
            return found | {"test": scored}, []
        notes.append(f"The test split of {name} has no labels.")
    for split in _VALIDATION_SPLITS:
        if split in splits:
            return found | {"test": splits[split]()}, [*notes, serves_as_test(repr(split))]
    if not splits:
        return found, notes
    raise UsageError(
        f"{name} has no test split to score. Name another in data.test: {', '.join(splits)}."
    )


def _hub_splits(
    name: str, subset: str | None, wanted: Wanted
) -> dict[str, Callable[[], TextTable]]:
    """For each split of a dataset, a function that reads it."""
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
                    str(split): partial(_read_shards, paths, wanted)
                    for split, paths in builder.config.data_files.items()
                }
            loaded = datasets.load_dataset(address, subset)

    def read(split: str) -> TextTable:
        rows = loaded[split].with_format("arrow")[:]
        return from_arrow(f"The {split} split of {name}", rows, loaded[split].features, wanted)

    return {str(split): partial(read, split) for split in loaded}


def _has_plain_tables(builder: Any) -> bool:
    """Whether the library would guess the files' types, and so rewrite 007, NA and dates."""
    has_own_layout = any(getattr(builder.config, key, None) for key in ("field", "column_names"))
    if builder.name not in ("csv", "json") or builder.info.features or has_own_layout:
        return False
    return all(
        is_table(Path(path)) for paths in builder.config.data_files.values() for path in paths
    )


def _read_shards(paths: Sequence[str], wanted: Wanted) -> TextTable:
    shards = [read_table(Path(path), wanted) for path in paths]
    origins = [(shard, row) for shard in shards for row in range(len(shard))]
    columns = {name: [cell for shard in shards for cell in shard.columns[name]] for name in wanted}
    return TextTable(
        shards[0].place,
        columns,
        lambda row: origins[row][0].where(origins[row][1]),
        is_padded=any(shard.is_padded for shard in shards),
    )
