"""Writing small tables, and reading back what the text datasets made of them."""

import csv
import io
import json
from pathlib import Path

from sparsetrain import data

ROWS = [("good, very good", "yes"), ('not "so" good', "no"), ("NA", "no"), ("é; 007", "yes")]


def table(rows=ROWS, headings=("text", "label"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([headings, *rows])
    return text.getvalue()


def unquoted(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def json_lines(rows=ROWS):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(name, content, **options):
    return rows_of(data.labelled_text(test=written(name, content), **options))


def rows_of(found, role="test"):
    """Each text of a split of bytes, with the name of its class or with its value."""
    split, names = getattr(found, role), found.class_names
    return [
        (bytes(tokens[:length].tolist()).decode(), names[label] if names else label)
        for tokens, length, label in zip(
            split.tokens, split.lengths, split.labels.tolist(), strict=True
        )
    ]
