"""`python -m sparsetrain.export RUN`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.table import Table

from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.saved_stages import load_stage
from sparsetrain.deploy import measured_formats
from sparsetrain.errors import check_at_least
from sparsetrain.sparsity.masking.baking import bake


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return exit_status(lambda: _export(arguments))


def _export(arguments: argparse.Namespace) -> int:
    check_at_least("--batch-size", arguments.batch_size, 1)
    console, stage = (
        make_console(),
        load_stage(arguments.run, arguments.stage, arguments.allow_import),
    )
    folder = (arguments.out or arguments.run / "exports" / stage.name).expanduser()
    inputs = torch.randn(arguments.batch_size, *stage.input_shape, generator=torch.Generator())
    source, dense = (
        measured_formats.Source(stage.model, inputs, stage.architecture, folder),
        bake(stage.model),
    )
    dense_bytes = sum(tensor.nbytes for tensor in dense.state_dict().values())
    dense_flops = measured_formats.flops(dense, inputs)

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("format", "size", "", "FLOPs", "", "latency", ""):
        table.add_column(title, justify="left" if title == "format" else "right", no_wrap=True)
    table.add_row("dense", f"{dense_bytes / 1e6:.3f} MB", "", f"{dense_flops:.3g}")
    for name in dict.fromkeys(arguments.format or measured_formats.FORMATS):
        try:
            export = measured_formats.FORMATS[name](source)
        except measured_formats.NotApplicableError as reason:
            if arguments.format:
                raise
            console.print(f"Skipped {name}: {reason}")
            continue
        size = None if export.path is None else export.path.stat().st_size
        table.add_row(
            name,
            *(("", "") if size is None else (f"{size / 1e6:.3f} MB", f"{size / dense_bytes:.3f}×")),
            *(f"{export.flops:.3g}", f"{export.flops / dense_flops:.3f}×"),
            *(f"{export.seconds * 1e3:.2f} ms", f"{export.seconds / export.dense_seconds:.2f}×"),
        )
    console.print(table)
    console.print(
        f"Ratios are to dense. FLOPs are theoretical. Latency is for a batch of {len(inputs)}."
    )
    console.print(f"The files of {stage.name} are in {folder}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sparsetrain.export", description="Export a finished stage of a run."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--stage", help="by default the last of the main line")
    parser.add_argument(
        "--format", nargs="+", choices=measured_formats.FORMATS, help="by default all that apply"
    )
    parser.add_argument("--out", type=Path, help="by default RUN/exports/STAGE")
    parser.add_argument("--batch-size", type=int, default=128, help="for the latency")
    parser.add_argument(
        "--allow-import", action="store_true", help="build a model that is not ours"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
