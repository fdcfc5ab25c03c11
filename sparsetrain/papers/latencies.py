"""Timing the networks that a paper's runs end in, for a paper that is about speed."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from sparsetrain.deploy import measured_formats
from sparsetrain.deploy.measured_formats import Source
from sparsetrain.job.export_source import source_of
from sparsetrain.job.saved_stages import load_stage
from sparsetrain.papers.record import Latency, Record
from sparsetrain.records.saved_run import Run


def with_latencies(record: Record, runs: Sequence[Run | None], batch_size: int) -> Record:
    """Time each run's last network without its pruned units, all in turn, in PyTorch on the CPU.

    `runs` has the folder of each of the record's runs. Times from two machines do not compare, so
    nothing is timed unless every run is finished and here.
    """
    here = [run for run in runs if run is not None and run.stages]
    if record.unfinished or len(here) < len(runs):
        return record
    # These runs' configs were composed by this very command, so their code may be imported.
    stages = [(load_stage(run.path, None, allow_import=True), run) for run in here]
    sources = [source_of(stage, run.folder, batch_size, run.path) for stage, run in stages]
    exports = [measured_formats.smallest(source) for source in sources]
    seconds = measured_formats.latencies(exports, sources[0].inputs)
    latencies = [
        Latency(place, _parameters(source), export.flops, taken, torch.get_num_threads())
        for place, (source, export, taken) in enumerate(zip(sources, exports, seconds, strict=True))
    ]
    return replace(record, latencies=latencies)


def _parameters(source: Source) -> int:
    model = source.dense if source.smaller is None else source.smaller
    return sum(parameter.numel() for parameter in model.parameters())
