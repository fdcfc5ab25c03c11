"""Writing a stage in each format, and printing what each one saves."""

import argparse
from typing import Any

import torch

from sparsetrain.cli.messages import make_console
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.deploy import measured_formats
from sparsetrain.deploy.measured_formats import Export
from sparsetrain.errors import UsageError
from sparsetrain.job.pretrained_folder import write_pretrained_folder
from sparsetrain.job.saved_stages import load_stage
from sparsetrain.records.identity import Config
from sparsetrain.sparsity.masking.baking import bake

_LARGEST_BATCH = 100_000


def export_and_time(arguments: argparse.Namespace) -> int:
    """Do what the `export` command's arguments ask for, and return the exit status."""
    if arguments.batch_size is not None and not 1 <= arguments.batch_size <= _LARGEST_BATCH:
        raise UsageError(f"--batch-size must be at least 1, and at most {_LARGEST_BATCH:,}.")
    console = make_console()
    stage = load_stage(arguments.run, arguments.stage, arguments.allow_import)
    folder = (arguments.out or arguments.run / "exports" / stage.name).expanduser()
    is_hf = hasattr(stage.model, "save_pretrained")
    formats = dict.fromkeys(
        arguments.format or [*measured_formats.FORMATS, *(["hf"] if is_hf else [])]
    )
    if "hf" in formats:
        if not is_hf:
            raise UsageError("--format hf is for a run of model=hf.")
        del formats["hf"]
        write_pretrained_folder(bake(stage.model), stage.config, folder)
        console.print(f"from_pretrained loads {stage.name} from {folder}")
        if not formats:
            return 0
    inputs = _random_inputs(stage.config["inputs"], arguments.batch_size)
    source = measured_formats.Source(stage.model, inputs, stage.architecture, folder, formats)
    source.check_folder()
    exports = [("dense", measured_formats.dense(source))]
    for name in formats:
        try:
            export = measured_formats.FORMATS[name](source)
        except measured_formats.NotApplicableError as reason:
            if arguments.format:
                raise
            console.print(f"Skipped {name}: {reason}")
            continue
        if export.own_baseline is not None:
            exports.append(("dense", export.own_baseline))
        exports.append((name, export))
    seconds = measured_formats.latencies([export for _, export in exports], inputs)
    print_table(_table(exports, seconds), console)
    console.print(
        "Each ratio is to the dense row above it, so under 1 is smaller or faster. FLOPs are "
        f"theoretical. Latency is for a batch of {len(inputs)}."
    )
    console.print(f"The files of {stage.name} are in {folder}")
    return 0


def _random_inputs(recorded: Config, count: int | None) -> torch.Tensor:
    kind = recorded.get("input_kind", "images")
    shape = (count or (1 if kind == "tokens" else 128), *recorded["input_shape"])
    if kind == "other":
        raise UsageError(
            "This run's model does not take one tensor, so it cannot be timed here. In Python, "
            "give Run.model() to the functions of sparsetrain.deploy."
        )
    if kind in ("tokens", "sentences"):  # Every vocabulary has these two tokens.
        return torch.randint(2, shape, generator=torch.Generator())
    return torch.randn(shape, generator=torch.Generator())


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
