"""What an export's folder tells a later run about the run that it came from.

People publish these folders, so only digests and the meaning of the model's inputs and outputs
are in them. The run's config, which has paths and may have secrets, is not.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.records.run_folder import RunFolder

LABEL_FORMAT = 1
#: It says which network the folder's files are of.
LABEL = "sparsetrain-export.json"
#: A safetensors file under another ending, since some loaders take every such file for weights.
LEARNT_EXAMPLES = "sparsetrain-examples.digests"
#: The keys under `data` that decide which examples are held out.
DIVIDING_KEYS = ("validation", "hold_out_by")


@dataclass(frozen=True)
class ExportedRun:
    """An export's folder, which stands in for its run as the ancestor of another."""

    path: Path
    lineage: dict[str, Any]

    def config(self) -> dict[str, Any]:
        """Those parts of the run's config that `lineage_of` chose."""
        return dict(self.lineage["config"])

    def class_names(self) -> list[str] | None:
        return list(self.lineage["class_names"] or ()) or None

    @property
    def knows_examples(self) -> bool:
        return (self.path / LEARNT_EXAMPLES).exists()

    def learnt_examples(self) -> Tensor | None:
        """Their digests, or None if the run had no record or the publisher has left it out."""
        if not self.knows_examples:
            return None
        return files.load_tensors(self.path / LEARNT_EXAMPLES)[0]["digests"]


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
                return ExportedRun(place.parent, lineage)
    return None
