"""Writing a stage of a run as a folder that transformers' `from_pretrained` loads."""

import tempfile
from pathlib import Path
from typing import Any

from sparsetrain.models import hf_models
from sparsetrain.records.identity import Config
from sparsetrain.records.own_files import OwnFiles


def write_pretrained_folder(model: Any, config: Config, folder: Path) -> None:
    """The stock model with zeros in place, and its tokenizer or image processor."""
    is_text = config["inputs"].get("input_kind") in ("tokens", "sentences")
    with tempfile.TemporaryDirectory() as temporary:
        companion = config["data"].get("tokenizer") if is_text else config["model"]["name"]
        hf_models.save_with_companion(model, temporary, companion, is_text)
        contents = {
            path.name: path.read_bytes() for path in Path(temporary).iterdir() if path.is_file()
        }
    own = OwnFiles(folder)
    own.refuse_foreign(contents, "Move them, or choose another folder with --out.")
    own.write(contents)
