"""The label files that go with ImageNet's flat validation folder."""

import csv
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from sparsetrain.base.files import DamagedFileError, read_text
from sparsetrain.data.images.decoding import image_extensions
from sparsetrain.data.images.listing import ClassFiles
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError, suggest

_KNOWN_NAMES = (
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "val_map.txt",
    "val.txt",
    "ILSVRC2012_validation_ground_truth.txt",
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt",
)
_DELIMITERS, _PADDING = ",;\t| ", ",;\t \"'"
_LABEL_HEADING = re.compile(
    r"(label|class|category|target|synset|wnid)(e?s|[ _-]?(id|idx|index|name))?|PredictionString",
    re.IGNORECASE,
)
_OTHER_HEADING = re.compile(r"k?fold|split|group|width|height|size|count", re.IGNORECASE)
_LAST_LINE_OF_HEADINGS, _MOST_COLUMNS = 20, 32

_Table = dict[int, list[str]]
"""The cells of each line, by its number."""


class _Label(NamedTuple):
    line: int
    text: str


def find_label_file(split: Path) -> Path:
    split = split.absolute()
    # Kaggle keeps its file three levels above the folder that holds the splits.
    above = split.parents[3:4] if split.parent.name == "CLS-LOC" else ()
    for folder in (split, split.parent, *above):
        for name in _KNOWN_NAMES:
            if (folder / name).is_file():
                return folder / name
    raise UsageError(
        f"{split} holds images without class folders, so it needs a label file. Set data.labels, "
        f"or put one of these beside the folder: {', '.join(_KNOWN_NAMES[:5])}."
    )


def files_by_class(label_file: Path, images: Sequence[str], classes: Sequence[str]) -> ClassFiles:
    """Sort `images`, which are in name order, by a label file.

    That is a table with a column of images and one of classes, each a name or a 0-based index into
    `classes`; or one class name for each image in order; or one number in the devkit's numbering.
    """
    if not label_file.is_file():
        raise UsageError(f"The label file {label_file} does not exist.")
    numbered = enumerate(composed(read_text(label_file)).split("\n"), 1)
    lines = {n: line for n, line in numbered if line.strip(_PADDING) and not line.startswith("#")}
    known = set(classes)
    labels = _labels_in_table(label_file, lines, images, known) or _labels_in_order(
        label_file, lines, images, known
    )
    # Among classes called 1, 2 and 3, a number could be a name or an index.
    takes_indices = not any(
        name.isdecimal() and index != int(name) <= len(classes)
        for index, name in enumerate(classes)
    )
    files = ClassFiles()
    for image, (line, label) in zip(images, labels, strict=True):
        is_index = (
            takes_indices and re.fullmatch(r"[0-9]{1,9}", label) and int(label) < len(classes)
        )
        if label not in known and not is_index:
            indices = f" nor an index from 0 to {len(classes) - 1}" if takes_indices else ""
            raise UsageError(
                f"{label_file}, line {line:,} gives {image} the label {label!r}, which is no class "
                f"name{indices}. {suggest(label, classes)}"
            )
        files.setdefault(label if label in known else classes[int(label)], []).append(image)
    return files


def _labels_in_table(
    label_file: Path, lines: Mapping[int, str], images: Sequence[str], classes: Set[str]
) -> list[_Label] | None:
    """Look each image up. Rows that name none, such as titles or totals, are passed over."""
    names = [composed(image) for image in images]
    stems = set(map(_stem, names))
    tables = (_cells(lines, delimiter) for delimiter in _DELIMITERS)
    found = [(table, column) for table in tables for column in _image_columns(table, stems)]
    if not found:
        return None
    table, (_, image_column) = max(found, key=lambda pair: pair[1][0])
    by_name: dict[str, list[int]] = {}
    by_stem: dict[str, list[int]] = {}
    for line, cells in table.items():
        cell = _cell(cells, image_column)
        by_name.setdefault(_file_name(cell), []).append(line)
        by_stem.setdefault(_stem(cell), []).append(line)
    lines_of = [by_name.get(name) or by_stem.get(_stem(name), []) for name in names]
    for image, own in zip(images, lines_of, strict=True):
        if not own:
            raise UsageError(f"{label_file} has no line of the form 'IMAGE CLASS' for {image}.")
    rows = [table[line] for line in sorted(own[0] for own in lines_of)]
    column = _label_column(label_file, table, rows, image_column, classes)
    labels = []
    for image, own in zip(images, lines_of, strict=True):
        first, *others = (_Label(line, _label(table[line], column, classes)) for line in own)
        for other in others:
            if other.text != first.text:
                raise UsageError(
                    f"{label_file} gives {image} two different labels, in lines {first.line:,} and "
                    f"{other.line:,}."
                )
        labels.append(first)
    return labels


def _cells(lines: Mapping[int, str], delimiter: str) -> _Table:
    """Cut up the lines that hold the delimiter. No cell of a label file spans two lines."""
    table = {}
    for number, line in lines.items():
        if delimiter in (text := line.strip(" ")) and len(text) < csv.field_size_limit():
            (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            table[number] = [cell.strip().strip("'\ufeff") for cell in cells]
    return table


def _image_columns(table: _Table, stems: Set[str]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield each column that names images, after a score for how surely it is meant to."""
    headings = _headed(table, _LABEL_HEADING)
    for column in range(min(max(map(len, table.values()), default=0), _MOST_COLUMNS)):
        cells = {_cell(cells, column) for cells in table.values()}
        if (named := [cell for cell in cells if _stem(cell) in stems]) and column not in headings:
            # If the images are called 1.png and 2.png, other columns of numbers name them too.
            with_endings = sum(cell.lower().endswith(image_extensions()) for cell in named)
            yield (with_endings, len(named)), column


def _headed(table: _Table, heading: re.Pattern[str]) -> list[int]:
    """The columns that have such a heading."""
    width = statistics.mode(map(len, table.values())) if table else 0
    for cells in islice(table.values(), _LAST_LINE_OF_HEADINGS):
        columns = [n for n, cell in enumerate(cells) if heading.fullmatch(cell)]
        if columns and len(cells) == width:
            return columns
    return []


def _label_column(
    label_file: Path, table: _Table, rows: list[list[str]], image_column: int, classes: Set[str]
) -> int:
    """Choose by the headings, then by which column holds class names, and else by exclusion."""
    others = [image_column, *_headed(table, _OTHER_HEADING)]
    columns = _headed(table, _LABEL_HEADING) or range(min(max(map(len, rows)), _MOST_COLUMNS))
    cells = {n: [_label(row, n, classes) for row in rows] for n in columns if n not in others}
    first_of_equals = {tuple(labels): n for n, labels in reversed(cells.items())}
    candidates = sorted(first_of_equals.values())

    def holds_names(column: int) -> bool:
        names = sum(label in classes and not label.isdecimal() for label in cells[column])
        return 2 * names >= len(rows)

    def holds_numbers(column: int) -> bool:
        return any(label.isdecimal() for label in cells[column])

    def is_no_row_number(column: int) -> bool:
        numbers = [int(cell) for row in table.values() if (cell := _cell(row, column)).isdecimal()]
        return column > 0 or len(set(numbers)) < len(numbers)

    for is_likelier in (holds_names, holds_numbers, is_no_row_number):
        candidates = list(filter(is_likelier, candidates)) or candidates
    if len(candidates) != 1:
        raise UsageError(
            f"{label_file} has {len(candidates) or 'no'} columns that could be the labels. Give it "
            "a line of headings, in which one column is called 'label'."
        )
    return candidates[0]


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _label(cells: Sequence[str], column: int, classes: Set[str]) -> str:
    """A class's name or number, without the boxes that follow it in Kaggle's file."""
    if (label := _cell(cells, column)) in classes:
        return label
    if boxed := re.fullmatch(r"(\S+)( +\d+){4}( +\1( +\d+){4})*", label):
        return boxed[1]
    # pandas and NumPy may write a whole number as 3.0 or 3.000e+00.
    if re.fullmatch(r"\d{1,9}\.0+|\d\.\d*e\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return label


def _labels_in_order(
    label_file: Path, lines: Mapping[int, str], images: Sequence[str], classes: Set[str]
) -> list[_Label]:
    """Take one label for each image. Numbers are the devkit's, and its meta.mat names them."""
    labels = [_Label(n, _label([line.strip(_PADDING)], 0, classes)) for n, line in lines.items()]
    if labels and labels[0].text not in classes and _LABEL_HEADING.fullmatch(labels[0].text):
        del labels[0]
    for line, label in labels:
        if label not in classes and not label.isdecimal():
            raise UsageError(
                f"{label_file}, line {line:,} holds {label[:80]!r}, which is no class. Nor does "
                f"any line have the form 'IMAGE CLASS' for an image such as {images[0]}."
            )
    if len(labels) != len(images):
        raise UsageError(f"{label_file} has {len(labels):,} labels for {len(images):,} images.")
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), image) for image in images]
    for (one, first), (other, second) in pairwise(zip(images, padded, strict=True)):
        if first > second:
            raise UsageError(
                f"{label_file} names no images, and their order is unclear: {one} comes before "
                f"{other} by name, but not by number. Give lines of 'IMAGE CLASS'."
            )
    if not all(label.text.isdecimal() for label in labels):
        return labels
    wnids = _devkit_wnids(label_file)
    for line, label in labels:
        if int(label) not in wnids:
            raise UsageError(f"{label_file}, line {line:,} holds {label}, which meta.mat lacks.")
    return [_Label(line, wnids[int(label)]) for line, label in labels]


def _devkit_wnids(label_file: Path) -> dict[int, str]:
    meta = label_file.with_name("meta.mat")
    if not meta.is_file():
        raise UsageError(
            f"{label_file} holds bare numbers. The devkit's numbering is not the order of the "
            "class names, so put its meta.mat beside the file, or give lines of 'IMAGE CLASS'."
        )
    from scipy.io import loadmat, matlab  # Slow to import.

    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"].reshape(-1)
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except (matlab.MatReadError, OSError, ValueError, KeyError, IndexError) as error:
        raise DamagedFileError(f"{meta} is corrupt or not the devkit's: {error!r}.") from None


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _stem(path: str) -> str:
    name = _file_name(path).lower()
    return name.rpartition(".")[0] if name.endswith(image_extensions()) else name
