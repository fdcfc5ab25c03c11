"""What the labels of a table mean: classes, or values to regress on."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain

import torch
from torch import Tensor

from sparsetrain.data.renumbering import composed
from sparsetrain.data.texts.tables import TextTable, kind_of
from sparsetrain.errors import UsageError

#: How SNLI, pandas, R, Excel and databases write that a value is missing.
_MISSING = re.compile(r"[-?]|nan|-?inf|<na>|#?n/a|na|null|\\n|#[a-z/0]+[!?]", re.I)
_TOTAL = re.compile(r"((grand|sub)[- ]?)?(totals?|sum|summe|gesamt|average|mean|count):?", re.I)
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)\.0*")
_LARGEST_VALUE = torch.finfo(torch.float32).max
#: Under this many rows, how often a label occurs says nothing about it.
_FEW_ROWS = 20


@dataclass(frozen=True)
class Labels:
    """A table's column of labels."""

    table: TextTable
    spelt: list[str]
    """Each label as it is written, or an empty string where there is none."""
    declared: list[str] | None
    """The names that the table gives to the labels 0, 1 and so on, if any."""
    is_after_space: list[bool]

    @classmethod
    def of(cls, table: TextTable, column: str) -> "Labels":
        cells = table.columns[column]
        for row, cell in enumerate(cells):
            if not isinstance(cell, str | int | float | Decimal | None):
                raise UsageError(
                    f"{table.where(row)} has {kind_of(cell)} under {column!r}. A label is one word "
                    "or one number."
                )
        spelt, declared = list(map(spelling_of, cells)), table.declared_classes.get(column)
        return cls(table, spelt, declared, [str(cell).startswith(" ") for cell in cells])

    @property
    def are_hidden(self) -> bool:
        """Whether these are placeholders, as in the test splits of GLUE."""
        return set(self.spelt) <= {"-1", ""}

    def classes(self) -> list[str]:
        """List the classes: numbers in numerical order, and words in alphabetical order."""
        if self.declared is not None:
            return self.declared
        spellings: dict[str, str] = {}
        for label in set(self.spelt):  # An accent may be a character of its own, or part of one.
            name = composed(label)
            spellings[name] = name if name in spellings else label
        return sorted(spellings.values(), key=lambda n: (_number(n) or 0, n.casefold(), n))

    def counts_by_number(self, classes: Sequence[str], are_declared: bool) -> bool:
        """Against another table's bare numbers, declared labels count and not their names."""
        are_bare = not are_declared and all(name.isdecimal() for name in classes)
        return are_bare and self.declared not in (None, list(classes))

    def numbered(self, classes: Sequence[str], are_declared: bool) -> Tensor:
        """Give each label the number of the class with its name."""
        names = {label: label for label in dict.fromkeys(self.spelt)}
        if self.declared is not None:
            if self.declared == list(classes):
                classes = [str(number) for number in range(len(classes))]
            elif not self.counts_by_number(classes, are_declared):
                names |= {str(number): name for number, name in enumerate(self.declared)}
        exact = {composed(name): n for n, name in enumerate(classes)}
        in_any_case = {name.casefold(): number for name, number in exact.items()}
        numbers = {}
        for label in dict.fromkeys(self.spelt):
            name = composed(names[label])
            numbers[label] = exact.get(name, in_any_case.get(name.casefold()))
            if numbers[label] is None:
                listed = ", ".join(classes[:8]) + (", …" if len(classes) > 8 else "")
                place = self.table.where(self.spelt.index(label))
                raise UsageError(
                    f"{place} has the label {name!r}, which is none of the training "
                    f"classes ({listed}). {_how_to_leave_out(label)}"
                )
        return torch.tensor([numbers[label] for label in self.spelt])

    def values(self) -> Tensor:
        values = [_number(label) for label in self.spelt]
        for row, (label, value) in enumerate(zip(self.spelt, values, strict=True)):
            if value is None or "_" in label or abs(value) > _LARGEST_VALUE:
                raise UsageError(
                    f"{self.table.where(row)} has the label {label!r}, which is no number to "
                    "regress on. Write numbers as in 1234.5, with no unit."
                )
        return torch.tensor(values)

    def check(self, texts: Sequence[str], are_classes: bool) -> None:
        """Refuse labels that are likelier to be a mistake than to be meant."""
        if self.declared is not None:
            return
        counts = Counter(self.spelt)
        of_classes = _doubtful_classes(counts) if are_classes else ()
        in_rows = ((self.spelt.index(label), doubt) for label, doubt in of_classes)
        cut_off = self._cut_off_texts() if are_classes else ()
        for row, doubt in chain(self._totals(texts, counts, are_classes), cut_off, in_rows):
            raise UsageError(
                f"{self.table.where(row)} has the label {self.spelt[row]!r}, {doubt} If the labels "
                "are right as they are, set data.check_labels=false."
            )

    def _cut_off_texts(self) -> Iterator[tuple[int, str]]:
        """A comma in an unquoted text makes a label of what follows it, which is a space first."""
        pairs = list(zip(self.spelt, self.is_after_space, strict=True))
        plain = {label for label, is_after_space in pairs if not is_after_space}
        doubt = "and it looks like the end of a text. Put a text that holds a comma in quotes."
        if 2 * sum(self.is_after_space) < len(pairs):
            yield from ((row, doubt) for row, label in enumerate(self.spelt) if label not in plain)

    def _totals(
        self, texts: Sequence[str], counts: Counter[str], are_classes: bool
    ) -> Iterator[tuple[int, str]]:
        doubt = "and looks like a row of totals. Delete it."
        for row in range(len(texts)) if are_classes else [len(texts) - 1]:
            label = self.spelt[row]
            is_odd = counts[label] == 1 or not are_classes
            if is_odd and (_TOTAL.fullmatch(texts[row]) or label.casefold() == "total"):
                yield row, doubt
        *above, last = [_number(label) or 0 for label in self.spelt]
        if len(above) >= _FEW_ROWS and last > max(above) and math.isclose(last, sum(above)):
            yield len(above), doubt


def spelling_of(cell: object) -> str:
    """Spell a label as it is written, but for 1.0, which is how some tools save the class 1."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    whole = _WHOLE.fullmatch(label := str(cell).strip())
    return whole[1] if whole else label


def _doubtful_classes(counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yield each label that is unlikely to be a class, with the reason and a remedy."""
    numbers = {label: value for label in counts if (value := _number(label)) is not None}
    negative = [label for label, value in numbers.items() if value < 0]
    words = [label for label in counts if label not in numbers]
    has_many_rows = counts.total() >= _FEW_ROWS
    first_spellings: dict[str, str] = {}
    for label in counts:
        leave_out = _how_to_leave_out(label)
        parts = re.split(r"\s*[,;|]\s*", label)
        if numbers.get(label, 0) % 1:
            yield label, "which is no class. For values, use task=regression."
        # The classes −1 and 1 are usual, and so is a scale from −2 to 2.
        is_placeholder = negative == [label] and sorted(numbers.values()) != [-1, 1]
        if is_placeholder or _MISSING.fullmatch(label):
            yield label, f"which usually marks a row that has none. {leave_out}"
        if label[0] + label[-1] in ("[]", "{}") or (len(parts) > 1 and set(parts) <= counts.keys()):
            yield label, "which looks like a list. Give each row one label."
        if re.fullmatch(r"[-+]?\d+,\d+", label):
            yield label, "which is no class. For values, write 4.5 and use task=regression."
        is_stray = label == "None" or (has_many_rows and counts[label] == 1)
        if is_stray and words == [label] and len(numbers) > 1:
            yield label, f"and all other rows have numbers. {leave_out}"
        other = first_spellings.setdefault(_appearance(label), label)
        if composed(other) != composed(label):
            yield label, f"and an earlier row has {other!r}. Keep one of the two spellings."
    # Round prices recur, but unlike the numbers of classes they lie far apart.
    are_far_apart = not words and max(numbers.values()) - min(numbers.values()) > 10 * len(counts)
    if len(counts) > max(counts.total() / (10 if are_far_apart else 2), _FEW_ROWS):
        remedy = "Check data.label_column." if words else "For values, use task=regression."
        yield (
            next(iter(counts)),
            f"and its {counts.total():,} rows have {len(counts):,} different ones, which are too "
            f"many for classes. {remedy}",
        )


def _how_to_leave_out(label: str) -> str:
    is_plain = re.fullmatch(r"0|-?[1-9][0-9]*", label)  # Hydra would convert nan, null or 01.
    setting = f"data.unlabelled={label}" if is_plain else f"'data.unlabelled=\"{label}\"'"
    return f"To leave such rows out, set {setting}."


def _appearance(label: str) -> str:
    """What labels have in common that differ in case, width, spacing or a full stop."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(letter for letter in plain if unicodedata.category(letter) != "Cf")
    return " ".join(visible.split()).removesuffix(".")


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None
