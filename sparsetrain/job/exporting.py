"""Writing a stage in each format, and printing what each one saves."""

import argparse
import filecmp
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from sparsetrain.base import files
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.deploy import measured_formats
from sparsetrain.deploy.file_header import is_export
from sparsetrain.deploy.measured_formats import FILE_NAMES, Export, Source
from sparsetrain.errors import UsageError
from sparsetrain.job.export_lineage import (
    LABEL,
    LABEL_FORMAT,
    cache_learnt_examples,
    lineage_of,
    read_label,
)
from sparsetrain.job.export_source import source_of
from sparsetrain.job.pretrained_folder import save_pretrained
from sparsetrain.job.saved_stages import SavedStage, load_stage
from sparsetrain.models.large_models import is_large
from sparsetrain.records.learnt_examples import read_learnt_examples
from sparsetrain.records.own_files import OwnFiles
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.sparsity.masking.baking import stock_view

_LARGEST_BATCH = 100_000
_PROCESSOR = "preprocessor_config.json"
_NETWORKS = (".safetensors", ".onnx")
_REMEDY = "Move those files, or choose another folder with --out."


def export_and_time(arguments: argparse.Namespace) -> int:
    """Do what the `export` command's arguments ask for, and return the exit status."""
    if arguments.batch_size is not None and not 1 <= arguments.batch_size <= _LARGEST_BATCH:
        raise UsageError(f"--batch-size must be at least 1, and at most {_LARGEST_BATCH:,}.")
    console = make_console()
    stage = load_stage(
        arguments.run, arguments.stage, arguments.allow_import, arguments.on_code_change
    )
    run = RunFolder(arguments.run.expanduser())
    folder = _ExportFolder(arguments.out and arguments.out.expanduser(), run, stage)
    is_hf = hasattr(stage.model, "save_pretrained")
    formats = dict.fromkeys(
        arguments.format or [*measured_formats.FORMATS, *(["hf"] if is_hf else [])]
    )
    if "hf" in formats and not is_hf:
        raise UsageError("--format hf is for a run of model=hf.")
    timed = [name for name in formats if name != "hf"]
    with folder.writing(console) as drafts:
        # Nothing can be shrunk or timed without an input, but the weights can still be saved.
        has_inputs = bool(timed) or stage.config["inputs"].get("input_kind") != "other"
        batch_size = arguments.batch_size if timed else 2
        source = source_of(stage, run, batch_size, drafts, timed) if has_inputs else None
        if "hf" in formats:
            try:
                model = source.for_save_pretrained() if source else stock_view(stage.model)
            except measured_formats.NotApplicableError as refusal:
                if arguments.format:
                    raise
                console.print(f"Skipped hf: {refusal}")
                del formats["hf"]
            else:
                if note := save_pretrained(model, run, drafts):
                    console.print(note)
        if source and timed:
            inputs, exports = source.inputs, _exports(source, console, skips=not arguments.format)
    _keep_learnt_examples(run, folder.checksum, console)
    if timed:
        seconds = measured_formats.latencies([export for _, export in exports], inputs)
        print_table(_table(exports, seconds), console)
        console.print(
            "Each ratio is to the dense row above it, in the same runtime, so under 1 is smaller "
            f"or faster. FLOPs are theoretical. Latency is for a batch of {len(inputs)}."
        )
    if "hf" in formats:
        console.print(f"from_pretrained loads {stage.name} from {folder.path}")
    else:
        console.print(f"The files of {stage.name} are in {folder.path}")
    return 0


def _keep_learnt_examples(run: RunFolder, weights: str, console: Console) -> None:
    risk = "so a copy of this export cannot be kept from being scored on them"
    if (digests := read_learnt_examples(run)) is None:
        console.print(
            f"{run.path} has no record of the examples that it learnt from, {risk}. Running its "
            "command again records them, and trains nothing."
        )
        return
    try:
        cache_learnt_examples(weights, digests)
    except OSError as error:
        console.print(f"The examples that were learnt from were not cached ({error}), {risk}.")


class _ExportFolder:
    """The folder `out`, or by default the stage's own. It holds one network, in any formats."""

    def __init__(self, out: Path | None, run: RunFolder, stage: SavedStage) -> None:
        self.path = out or run.path / "exports" / stage.name
        # Only there is it known that other weights are those of this run before it was redone.
        self._is_the_stages_own = self.path.resolve() == run.path.resolve() / "exports" / stage.name
        self._weights = partial(run.load_tensors, stage.name, "weights")
        self.checksum = files.checksum_of_file(run.stage(stage.name) / "weights.safetensors")
        self._is_large = is_large(stage.model)
        self._label = {
            "format": LABEL_FORMAT,
            "run": run.path.resolve().name,
            "stage": stage.name,
            "weights": self.checksum,
            "lineage": lineage_of(run),
        }

    @contextmanager
    def writing(self, console: Console) -> Iterator[Path]:
        """Yield a folder for drafts, and then put all of them in place, or refuse and put none."""
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UsageError(f"{nearest} is no folder that can be written to. Give one in --out.")
        if self._earlier:  # The refusal need not wait for the drafts.
            self._in_the_way({}, [])
        # The system's own place for such files may be small, or may lie in memory.
        place = nearest if self._is_large else None
        with tempfile.TemporaryDirectory(prefix=".drafts-", dir=place) as temporary:
            yield Path(temporary)
            paths = sorted(path for path in Path(temporary).rglob("*") if path.is_file())
            self._put({path.relative_to(temporary).as_posix(): path for path in paths}, console)

    def _put(self, drafts: Mapping[str, Path], console: Console) -> None:
        identical = [name for name, draft in drafts.items() if _are_alike(self.path / name, draft)]
        in_the_way, own = self._in_the_way(drafts, identical), OwnFiles(self.path)
        own.refuse_foreign(sorted({LABEL, *drafts} - {*in_the_way, *identical}), _REMEDY)
        for name in in_the_way:
            console.print(f"The earlier {name} is kept as {files.set_aside(self.path / name)}")
        names = sorted({*own.unchanged(self._earlier.get("files", ())), *drafts})
        label = json.dumps({**self._label, "files": names}, indent=2) + "\n"
        own.write({LABEL: label.encode(), **drafts})
        files.remove_leftovers(self.path, lambda name: name in FILE_NAMES.values())

    def _in_the_way(self, drafts: Collection[str], identical: Collection[str]) -> list[str]:
        """The earlier exports to set aside. Raises if they are another run's or stage's."""
        own = OwnFiles(self.path)
        labelled = self._earlier.get("files", ())
        listed = own.unchanged(n for n in own.names if n in labelled or n.endswith(_NETWORKS))
        # These were saved from Python, for instance, or have been worked on since.
        unlisted = [
            name
            for name in FILE_NAMES.values()
            if name not in listed and (self.path / name).is_file() and is_export(self.path / name)
        ]
        networks = [name for name in (*listed, *unlisted) if name.endswith(_NETWORKS)]
        if self._earlier:
            is_same_network = self._earlier["weights"] == self._label["weights"]
        else:  # Without a label, the content tells.
            shards = [name for name in networks if name in drafts and name.endswith(".safetensors")]
            is_same_network = any(self._has_our_weights(self.path / name) for name in unlisted) or (
                bool(shards) and all(name in identical for name in shards)
            )
        if is_same_network:
            has_lost_processor = "config.json" in drafts and _PROCESSOR not in drafts
            outdated = own.unchanged([_PROCESSOR]) if has_lost_processor else []
            return [*outdated, *(n for n in unlisted if n in drafts and n not in identical)]
        if networks and not self._is_the_stages_own:
            whose = "weights that are not known to be these"
            if self._earlier:
                whose = f"other weights, from {self._earlier['stage']} of {self._earlier['run']}"
            raise UsageError(
                f"Nothing was written. {self.path} holds an export of {whose}: "
                f"{', '.join(networks)}. {_REMEDY}"
            )
        return [name for name in (*listed, *unlisted) if name not in identical]

    def _has_our_weights(self, path: Path) -> bool:
        """Whether this is a state dict or a packed file whose nonzero entries are the stage's."""
        with suppress(files.DamagedFileError):
            tensors, weights = files.load_tensors(path)[0], self._weights()
            values = {name: tensors.get(name, tensors.get(f"{name}:values")) for name in weights}
            return all(
                found is not None and torch.equal(found[found != 0], weights[n][weights[n] != 0])
                for n, found in values.items()
            )
        return False

    @cached_property
    def _earlier(self) -> dict[str, Any]:
        """The label that the folder has now, which is empty if it has none."""
        return read_label(self.path) if OwnFiles(self.path).unchanged([LABEL]) else {}


def _are_alike(path: Path, draft: Path) -> bool:
    return path.is_file() and not path.is_symlink() and filecmp.cmp(path, draft, shallow=False)


def _exports(source: Source, console: Console, skips: bool) -> list[tuple[str, Export]]:
    """Write each format. Returns them by runtime, each runtime's after its dense baseline."""
    in_pytorch, in_others = [("dense", measured_formats.dense(source))], []
    for name in source.formats:
        if name == "onnx" and skips and source.why_not_copied:
            console.print(
                f"Skipped onnx: {source.why_not_copied}, and ONNX takes copies of it in float32. "
                "--format onnx writes it."
            )
            continue
        may_be_costly = name == "shrunk" and source.why_not_copied and source.full_size is None
        if skips and may_be_costly and not source.is_structured:
            console.print(
                "Skipped shrunk: The run pruned no whole units. --format shrunk tries it."
            )
            continue
        try:
            export = measured_formats.FORMATS[name](source)
        except measured_formats.NotApplicableError as reason:
            if not skips:
                raise
            console.print(f"Skipped {name}: {reason}")
            continue
        if export.note:
            console.print(f"{name}: {export.note}")
        if export.own_baseline is None:
            in_pytorch.append((name, export))
        else:
            in_others += [("dense", export.own_baseline), (name, export)]
    return [*(in_pytorch if len(in_pytorch) > 1 else []), *in_others]


def _table(exports: list[tuple[str, Export]], seconds: list[float]) -> Table:
    rows: list[dict[str, Any]] = []
    for (name, export), latency in zip(exports, seconds, strict=True):
        numbers = {
            "size": export.size and export.size / 1e6,
            "FLOPs": export.flops,
            "latency": 1e3 * latency,
        }
        if name == "dense":
            dense = numbers
        ratios = {
            f"{k} ratio": n / base
            for k, n in numbers.items()
            if n is not None and (base := dense[k])
        }
        rows.append({"format": name, **numbers, **ratios, "runs on": export.runs_on})
    columns = [
        Column("format", "format"),
        *(Column("size", "size", ".3f", " MB"), Column("size ratio", "× dense", ".3f", "×")),
        *(Column("FLOPs", "FLOPs", ".3g"), Column("FLOPs ratio", "× dense", ".3f", "×")),
        *(
            Column("latency", "latency", ".3f", " ms"),
            Column("latency ratio", "× dense", ".2f", "×"),
        ),
        Column("runs on", "runs on"),
    ]
    return Table("Exports", columns, rows)
