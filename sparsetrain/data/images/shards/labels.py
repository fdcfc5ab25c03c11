"""Reading the label of a sample, as text."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sparsetrain.base.files import decoded
from sparsetrain.data.images.shards.members import LABEL_ENDINGS, Member, Sample
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError

NO_LABEL = ""
_USUAL_FIELD = re.compile(
    r"(label|cls|class|target|category|wnid|synset)([ _-]?(id|idx|index|name))?", re.IGNORECASE
)
_NAME_FIELD = re.compile(rf"{_USUAL_FIELD.pattern}([ _-]?(text|str))?|name", re.IGNORECASE)
_WORDNET_ID = re.compile(r"(?<![a-zA-Z0-9])n[0-9]{8}(?![a-zA-Z0-9])")
_LONGEST_CLUE = 200
#: The kinds of clue to a sample's class. Any other kind is a field of its JSON, after `FIELD`.
WORDNET_ID, FOLDER, OUTER_FOLDER, KEY_STEM, TEXT, FIELD = "id", "dir", "outer", "stem", "txt", "."
#: WebDataset writes `str(label)`, so a label that was a tensor is stored as `tensor(3)`.
_WHOLE_NUMBER = re.compile(r"(?:tensor\()?([+-]?[0-9]+)(?:\.0*)?\)?")
_OTHER_NUMBERS = re.compile(r"(tensor\()?[\[(]*[+-]?\.?[0-9][-+0-9.,; \t\])]*(e[+-][0-9]+\)?)?")


@dataclass(frozen=True)
class LabelReader:
    """Reads labels from one kind of member, the same for all the samples of a shard."""

    read: Callable[[Member], bytes]
    shard: str
    ending: str
    field: str | None = None
    """For JSON, with dots between the names of nested fields. None if a file is just the label."""

    def __str__(self) -> str:
        return f"the field {self.field!r} of .json" if self.field else f".{self.ending}"

    def label_of(self, sample: Sample) -> str:
        found = _members_ending(sample, self.ending)
        if len(found) > 1:
            raise UsageError(
                f"{found[0].name} and {found[1].name} in {self.shard} could both be the label. "
                f"Choose one, as in data.label_key={found[0].name.partition('.')[2]}."
            )
        if not found:
            return NO_LABEL
        value = self.content(found[0])
        for name in self.field.split(".") if self.field else ():
            value = value.get(name) if isinstance(value, Mapping) else None
        return _as_label(value, self._place(found[0]))

    def content(self, member: Member) -> object:
        text = decoded(self.read(member), self._place(member))
        if not self.ending.endswith("json"):
            return text
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self._place(member)} is not valid JSON: {error}.") from None

    def _place(self, member: Member) -> str:
        return f"{member.name} in {self.shard}"


def label_reader(
    samples: list[Sample], read: Callable[[Member], bytes], shard: str, key: str | None
) -> LabelReader | None:
    """Find where these samples keep their labels. `key` is an ending, or a field of the JSON."""
    for ending in LABEL_ENDINGS if key is None else [key.lower().lstrip(".")]:
        if (first := _first_member(samples, ending)) is None:
            continue
        reader = LabelReader(read, shard, ending)
        if not isinstance(content := reader.content(first), Mapping):
            return reader
        if field := _label_field(content, f"{first.name} in {shard}"):
            return LabelReader(read, shard, ending, field)
        # The first sample may merely lack its label.
        for sample in samples:
            for member in _members_ending(sample, ending):
                if field := _label_field(reader.content(member), f"{member.name} in {shard}"):
                    return LabelReader(read, shard, ending, field)
    if key is not None and _first_member(samples, "json"):
        return LabelReader(read, shard, "json", key.removeprefix("json."))
    return None


def clues_to_class(
    key: str, sample: Sample, read: Callable[[Member], bytes]
) -> list[tuple[str, str]]:
    """What may name a sample's class besides its label, as pairs of a kind and a name."""
    *folders, name = key.split("/")
    clues = [(WORDNET_ID, found) for found in _WORDNET_ID.findall(key)]
    clues += zip((FOLDER, OUTER_FOLDER), reversed(folders), strict=False)
    clues.append((KEY_STEM, name.rstrip("0123456789_- ")))
    for ending in sample.keys() & {"json", "txt"}:
        with suppress(UsageError):  # It need not be readable unless it is the label.
            content = LabelReader(read, "", ending).content(sample[ending])
            if isinstance(content, str):
                clues.append((TEXT, content))
            elif isinstance(content, Mapping):
                clues += [
                    (FIELD + field, value)
                    for field, value in content.items()
                    if isinstance(value, str) and _NAME_FIELD.fullmatch(field)
                    if as_number(value) is None
                ]
    return [(kind, composed(text.strip()[:_LONGEST_CLUE])) for kind, text in clues if text.strip()]


def as_number(label: str) -> int | None:
    return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(label)) else None


def _label_field(content: object, place: str) -> str | None:
    names = content if isinstance(content, Mapping) else ()
    fields = [name for name in names if _USUAL_FIELD.fullmatch(name)]
    if "label" in fields:
        return "label"
    if len(fields) > 1:
        raise UsageError(
            f"In {place}, the fields {' and '.join(map(repr, fields))} could each be the label. "
            f"Choose one, as in data.label_key={fields[0]}."
        )
    return fields[0] if fields else None


def _first_member(samples: Iterable[Sample], ending: str) -> Member | None:
    return next((found for sample in samples for found in _members_ending(sample, ending)), None)


def _members_ending(sample: Sample, ending: str) -> list[Member]:
    if ending in sample:
        return [sample[ending]]
    return [member for suffix, member in sample.items() if suffix.endswith(f".{ending}")]


def _as_label(value: object, place: str) -> str:
    text = composed(str(value).strip())
    if as_number(text) is not None:
        return text
    if text in ("None", "null", "nan", "NaN"):
        return NO_LABEL
    is_one_line = text.isprintable() or not re.search(r"[\x00-\x1f]", text)
    if isinstance(value, list | dict) or _OTHER_NUMBERS.fullmatch(text) or not is_one_line:
        raise UsageError(
            f"{place} has the label {text[:60]!r}, which is neither one whole number nor one "
            "class name. If the class is in another member or field, name it in data.label_key."
        )
    return text
