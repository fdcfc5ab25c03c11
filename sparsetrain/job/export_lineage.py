"""What an export's folder tells a later run about the run that it came from.

People publish these folders, so they have only digests of the code and the meaning of the model's
inputs and outputs. The run's config has paths and may have secrets, and a private table's rows can
be guessed from their digests. So the config is left out, and those digests are kept in the cache.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.records.run_folder import RunFolder

LABEL_FORMAT = 1
#: It says which network the folder's files are of.
LABEL = "sparsetrain-export.json"
#: The keys under `data` that decide which examples are held out.
DIVIDING_KEYS = ("validation", "hold_out_by")


@dataclass(frozen=True)
class ExportedRun:
    """An export's folder, which stands in for its run as the ancestor of another."""

    path: Path
    lineage: dict[str, Any]
    weights: str
    """The checksum of the exported weights."""

    def config(self) -> dict[str, Any]:
        """Those parts of the run's config that `lineage_of` chose."""
        return dict(self.lineage["config"])

    def class_names(self) -> list[str] | None:
        return list(self.lineage["class_names"] or ()) or None

    def learnt_examples(self) -> Tensor | None:
        """Their digests, or None if the export was made elsewhere or its run had no record."""
        return _cached_examples(self.weights)


def cache_learnt_examples(weights: str, digests: Tensor) -> None:
    """Keep them under the checksum of the weights, with those of any other run that had these."""
    if (earlier := _cached_examples(weights)) is not None:
        digests = torch.cat([earlier, digests]).unique()
    files.save_tensors(_cache_file(weights), {"digests": digests}, {"format": LABEL_FORMAT})


def _cached_examples(weights: str) -> Tensor | None:
    with suppress(files.DamagedFileError, OSError, KeyError):
        return files.load_tensors(_cache_file(weights))[0]["digests"]
    return None


def _cache_file(weights: str) -> Path:
    # A label may be another person's, so its text does not go into a path as it is.
    return files.cache_folder() / "lineage" / f"{files.checksum([weights])}.safetensors"


def lineage_of(run: RunFolder) -> dict[str, Any]:
    config = run.config()
    inputs = {k: v for k, v in config["inputs"].items() if k in ("data", "preprocessing")}
    data = {key: config["data"][key] for key in DIVIDING_KEYS}
    return {
        "config": {"inputs": inputs, "data": data, "sources": config["sources"]},
        "class_names": run.class_names(),
    }


def read_label(folder: Path) -> dict[str, Any]:
    label = files.read_json(folder / LABEL)
    if not (isinstance(label, dict) and isinstance(label.get("format"), int)):
        raise files.DamagedFileError(f"{folder / LABEL} is damaged. Export the run again.")
    if label["format"] > LABEL_FORMAT:
        raise UsageError(f"A newer sparsetrain wrote the export in {folder}. Upgrade to use it.")
    return label


def exported_run(path: Path) -> ExportedRun | None:
    """The export that a file, or a folder for `from_pretrained`, belongs to."""
    file = path / "config.json" if path.is_dir() else path
    # A link may lead into an export. In the hub's cache, an export's own files are links.
    for place in (file, file.resolve()) if file.is_file() else ():
        if (place.parent / LABEL).is_file():
            label = read_label(place.parent)
            if place.name in label.get("files", ()) and (lineage := label.get("lineage")):
                return ExportedRun(place.parent, lineage, str(label["weights"]))
    return None
