"""Reaching a model's files through transformers, on the hub or in a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sparsetrain.base import files
from sparsetrain.errors import UsageError, described, import_extra

GENERATION_FILE = "generation_config.json"
#: In the order in which `from_pretrained` prefers them.
_WEIGHTS_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


@contextmanager
def library(name: str) -> Iterator[tuple[Any, str]]:
    """Yield transformers, with its progress bars and log silenced, and the address to load.

    Any error inside the block becomes a UsageError that names the model.
    """
    transformers = import_extra("transformers", "transformers", "model=hf")
    folder, log = Path(name).expanduser(), transformers.logging
    is_path = folder.exists() or name.startswith((".", "/", "~"))
    if is_path and not (folder / "config.json").is_file():
        raise UsageError(f"model.name={name} is no folder with a config.json.")
    had_bars, verbosity = log.is_progress_bar_enabled(), log.get_verbosity()
    log.disable_progress_bar()
    log.set_verbosity_error()
    try:
        yield transformers, str(folder) if folder.exists() else name
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # The hub's errors derive from those of its HTTP client.
        # Whoever mistypes a relative path would otherwise hear only of the hub.
        is_remote = not is_path and isinstance(error, OSError)
        where = " from the hub, and no folder has that name" if is_remote else ""
        raise UsageError(f"transformers cannot load {name}{where}. {described(error)}") from None
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


def file_of(name: str, file: str) -> Path | None:
    """Find one file of a model, downloading it if need be, or return None if it has none."""
    with library(name) as (transformers, address):
        if Path(address).is_dir():
            return Path(address, file) if Path(address, file).is_file() else None
        try:
            return Path(transformers.utils.cached_file(address, file))
        except OSError:
            return None


def checkpoint_files(name: str) -> list[Path]:
    """The files that hold a model's weights. There are none if it has only a config."""
    found = next(filter(None, (file_of(name, file) for file in _WEIGHTS_FILES)), None)
    if found is None or found.suffix != ".json":
        return [found] if found else []
    with library(name):
        shards = sorted(set(json.loads(found.read_text(encoding="utf-8"))["weight_map"].values()))
    return [path for shard in shards if (path := file_of(name, shard))]


def checkpoint_bytes(name: str) -> int:
    """The size of a model's weights as they are stored. None of them is read."""
    return sum(path.stat().st_size for path in checkpoint_files(name))


def checkpoint_dtype(name: str) -> torch.dtype:
    """The dtype that `from_pretrained` gives a model: its config's, or else its first weight's."""
    with library(name) as (transformers, address):
        dtype = transformers.AutoConfig.from_pretrained(address, trust_remote_code=False).dtype
        if dtype is None and (paths := checkpoint_files(name)):
            shapes = transformers.modeling_utils.load_state_dict(str(paths[0]), map_location="meta")
            dtype = next((t.dtype for t in shapes.values() if t.is_floating_point()), None)
    return dtype if isinstance(dtype, torch.dtype) else torch.float32


def generation_settings(name: str) -> Any:
    """The generation config that `from_pretrained` gives a model."""
    with library(name) as (transformers, address):
        load = transformers.GenerationConfig.from_pretrained
        if file_of(name, GENERATION_FILE):
            return load(address)
        return load(address, config_file_name="config.json", _from_model_config=True)


def note_untied_head(model: Any) -> None:
    """Correct a config that says tied, since `from_pretrained` unties a head that differs."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for part in (model.config, model.config.get_text_config()):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False


def config_checksum(name: str) -> str:
    """Take a checksum of a model's config, which may change while its name stays the same."""
    with library(name) as (transformers, address):
        saved = transformers.PretrainedConfig.get_config_dict(address)[0]
    counted = {k: v for k, v in saved.items() if k[0] != "_" and k != "transformers_version"}
    return files.checksum([json.dumps(counted, sort_keys=True, default=str)])
