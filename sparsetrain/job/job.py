"""One run, with every section of its config checked and bound."""

import glob
import warnings
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console

from sparsetrain import methods, models
from sparsetrain.base import ranks, secrets
from sparsetrain.base.streams import Stream
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, refuse_in_new_runs, repeating_saved_run, warn
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.kinds import ExperimentSettings, Kind
from sparsetrain.experiments.method_fit import with_targets
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.benchmarks.stage_scores import Benchmarks
from sparsetrain.job.earlier_names import earlier_inputs
from sparsetrain.job.expected_inputs import saved_preprocessing, scored_images
from sparsetrain.job.footprint import Footprint, footprint_of
from sparsetrain.job.idle_keys import idle_keys
from sparsetrain.job.leaks import Learnt, learnt_examples
from sparsetrain.job.process import Process, is_own_fault
from sparsetrain.job.workbench_builder import WorkbenchBuilder
from sparsetrain.models.hf_tensors import earlier_names
from sparsetrain.records import provenance
from sparsetrain.records.identity import Identity, choice
from sparsetrain.records.recorder import Presenter, Recorder
from sparsetrain.records.reservation import Reservation
from sparsetrain.records.run_folder import DEFAULT_PARENT, RunFolder
from sparsetrain.records.sources import Sources, choose_folder
from sparsetrain.records.stored_names import StoredNames
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.training import hardware
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.hardware import choose_backend
from sparsetrain.training.process_group import join_ranks
from sparsetrain.training.trainer import Recipe

#: What makes a first trainer quick to build on any machine, and hides no mistake in the config.
_REHEARSAL: dict[str, Any] = {
    **{"precision": "fp32", "compile": False, "channels_last": False, "fused": False},
    **{"backend": "masked", "score_examples": 2, "calibration_examples": 2},
}


@dataclass(frozen=True)
class Repeat:
    """That a job repeats a run from its config.yaml."""

    inputs: dict[str, Any]
    """The inputs that that run recorded."""
    has_other_seed: bool


@dataclass(frozen=True, eq=False)
class Job:
    """One run. `bind_job` makes it from a config, and `run` loads the data and trains."""

    config: dict[str, Any]
    kind: Kind
    settings: ExperimentSettings
    method: Method
    builder: WorkbenchBuilder
    checkpoint: CheckpointSettings
    wandb: WandbSettings
    benchmarks: Benchmarks
    repeat: Repeat | None

    @property
    def recipe(self) -> Recipe:
        return self.builder.recipe

    @cached_property
    def device(self) -> torch.device:
        return hardware.choose_device(self.config["device"])

    @property
    def typed(self) -> Collection[str]:
        """The keys that the user has set."""
        return self.builder.typed

    @property
    def idle_keys(self) -> dict[str, str]:
        """A message for each key that the user has set and that has no effect."""
        return idle_keys(self.config, self.method, self.typed)

    @property
    def data_key(self) -> str:
        """Jobs that agree in this load the same data, with the same warnings."""
        windows = self.builder.data_source.keywords.get("train_windows")  # `auto`, as settled.
        tokenizer = self.builder.model_source.inherited_tokenizer
        return repr((self.config["data"], windows, tokenizer, self.repeat is None))

    def run(self, console: Console, present: Presenter | None = None) -> RunFolder:
        """Run or resume, in `out`, or in a folder that is named for the config."""
        if reasons := self.idle_keys:
            raise UsageError(" ".join(reasons.values()))
        with hardware.configured(self.device, self.recipe.settings, self.config["threads"]):
            stream = Stream(self.device)
            with stream.current():
                folder = _run_to_end(self.steps(console, present, Process()))
            stream.wait()
        return folder

    def steps(
        self, console: Console, present: Presenter | None, process: Process, side_by_side: int = 1
    ) -> Generator[None, None, RunFolder]:
        """Like `run`, but it pauses after each step, and the caller sets PyTorch up for it.

        `side_by_side` is the number of runs that take turns in the process, with this one.
        """
        with repeating_saved_run(self.repeat is not None):
            # Listing ImageNet takes minutes, longer on some nodes, so the ranks meet afterwards.
            loaded = process.data(self.data_key, self.load_data, self.device)
            join_ranks(self.device, self.config["rank_timeout"])
            data, bench = loaded.on_host, self._workbench(loaded.on_device(), self.device)
            keep_files = self.builder.model_source.keeper(bench)
            experiment = self.kind.experiment(bench, self.method, self.settings)
            reservation = self._reservation(bench, None if self.config["out"] else DEFAULT_PARENT)
            learnt = self._learnt_examples(data, bench, reservation.folder)
            environment = provenance.environment(self.device, bench.recipe.settings)
            environment |= {"backend": self._backend_in_force(bench), "side_by_side": side_by_side}
            notes = (*bench.data.description(), *learnt.notes, *bench.notes, *self.benchmarks.notes)
            for line in (*notes, provenance.describe(environment)):
                console.print(line)
            if side_by_side > 1:
                console.print(f"Up to {side_by_side} runs train side by side in this process.")
            preprocessing = saved_preprocessing(reservation.identity.config)
            recorded = {
                "out": str(reservation.folder.path),
                "working_directory": str(Path.cwd()),
                "environment": environment,
                "scored_images": scored_images(bench.data.test, preprocessing),
                "leaks": learnt.leaks,
                "measures": [asdict(measure) for measure in reservation.measures],
            }
            config = {**reservation.identity.config, **recorded}
            recorder = Recorder(
                reservation, config, learnt.digests, self.wandb, console, keep_files
            )
            precision = bench.recipe.settings.precision
            score = partial(self.benchmarks.score, recorder, self.device, precision)
            runner = StageRunner(recorder, self.checkpoint, process.interruptions, score)
            is_own = partial(is_own_fault, side_by_side=side_by_side, device=self.device)
            with recorder.recording(experiment.stage_lengths(), present, is_own):
                self.benchmarks.score_finished_stages(recorder, self.device, self.recipe.settings)
                yield from experiment.steps(runner)
        return reservation.folder

    def rehearse(
        self, data: Dataset, parent: Path, thoroughly: bool
    ) -> tuple[Reservation, dict[str, int]]:
        """Set up on the CPU without training. Returns its place in `parent` and stage lengths."""
        with repeating_saved_run(self.repeat is not None), _cheapened(self.method) as method:
            bench = self._workbench(data, torch.device("cpu")).with_settings(**_REHEARSAL)
            bench = replace(bench, recipe=replace(bench.recipe, is_rehearsal=True))
            experiment = self.kind.experiment(bench, method, self.settings)
            reservation = self._reservation(bench, parent)
            if thoroughly or self.builder.ancestors:
                self._learnt_examples(data, bench, reservation.folder)
            if thoroughly:
                timeline = experiment.first_trainer().timeline
                Intervals(self.recipe.settings, self.checkpoint, timeline)
            return reservation, experiment.stage_lengths()

    def footprint(self, data: Dataset) -> Footprint:
        with repeating_saved_run(self.repeat is not None):
            return footprint_of(self.builder.workbench(data, torch.device("cpu")))

    def load_data(self) -> Dataset:
        return self.builder.whole_data().holding_out(self.config["data"]["validation"])

    def workbench(self) -> Workbench:
        return self._workbench(self.load_data().to(self.device), self.device)

    def _workbench(self, data: Dataset, device: torch.device) -> Workbench:
        self.benchmarks.check(data)
        return with_targets(self.builder.workbench(data, device), self.method)

    def _backend_in_force(self, bench: Workbench) -> str:
        method, given = self.method, bench.given_masks
        method = methods.fixed(given) if given and method.is_dense else method
        weights = getattr(torch, self.builder.dtype(bench.data))
        return choose_backend(self.device, bench.recipe.settings, method, weights)

    def _learnt_examples(self, data: Dataset, bench: Workbench, folder: RunFolder) -> Learnt:
        """All that this run and its ancestors learn from.

        A leak is refused, unless the run was made before, and is only resumed or repeated.
        """
        learns = bench.timeline.total_steps != 0 or self.recipe.settings.bn_batches > 0
        learns = learns or self.method.needs_calibration or self.method.may_use_loss
        learnt = ranks.on_main(
            lambda: learnt_examples(data, learns, self.builder.ancestors, self.config)
        )
        if not learnt.leaks:
            return learnt
        is_exact = self.repeat is not None and self.repeat.inputs == bench.inputs()
        with repeating_saved_run(is_exact or folder.has_records()):
            for leak in learnt.leaks:
                refuse_in_new_runs(leak)
        return learnt

    def _reservation(self, bench: Workbench, parent: Path | None) -> Reservation:
        """Choose the run's folder: one in `parent` that is named for the config, or else `out`."""
        config = {**self.config, "inputs": bench.inputs()}
        if self.builder.task.is_usual_for(bench.data):  # Naming it makes no other run.
            config["task"] = config["task"] | {"_target_": None}
        if self.builder.architecture.func is models.hf:  # What `auto` has come to makes the run.
            config["model"] = config["model"] | {"dtype": self.builder.dtype(bench.data)}
        choices = "-".join(choice(self.config, group) for group in ("data", "model", "method"))
        stem = f"{self.kind.name}-{choices}-seed{bench.seed}"
        config, names, is_exact = self._as_stored(config, bench, parent, stem)
        identity = Identity(config)
        if self.repeat is not None and not self.repeat.has_other_seed and not is_exact:
            earlier = self.repeat.inputs
            if changed := [key for key in earlier if earlier[key] != config["inputs"].get(key)]:
                warn(f"This is no exact repeat, since inputs have changed: {', '.join(changed)}.")
        on_change, data = self.config["on_code_change"], bench.data
        contents = ranks.on_main(data.fingerprint)  # It may look at each of a million files.
        sources = Sources.now(
            identity,
            None if contents == config["inputs"]["data"] else contents,
            [folder.config() for folder in self.builder.ancestors.values()],
        )
        if parent is None:
            folder = RunFolder(Path(self.config["out"]).expanduser())
        else:
            usual = parent / f"{stem}-{identity.digest}"
            if (in_clear := parent / f"{stem}-{identity.digest_in_clear}").is_dir():
                usual = in_clear
            folder = ranks.on_main(lambda: choose_folder(usual, sources, on_change))
        return Reservation(
            replace(folder, names=names),
            identity,
            sources,
            on_change,
            bench.history,
            data.class_names,
            (*bench.task.measures, *self.benchmarks.measures),
            self.benchmarks.protocols,
        )

    def _as_stored(
        self, config: dict[str, Any], bench: Workbench, parent: Path | None, stem: str
    ) -> tuple[dict[str, Any], StoredNames, bool]:
        """`config` in the form in which its run is stored already, and that run's tensors' names.

        The last value says whether it exactly repeats a run that had earlier names.
        """

        def is_stored(form: dict[str, Any]) -> bool:
            identity, out = Identity(form), Path(config["out"] or "").expanduser()
            digests = {identity.digest, identity.digest_in_clear}
            places = [parent / f"{stem}-{digest}" for digest in digests] if parent else [out]
            runs = [folder for folder in map(RunFolder, places) if folder.is_run()]
            return any(not identity.differences(run.config()) for run in runs)

        if (in_clear := self._with_ancestors_in_clear(config)) != config and is_stored(in_clear):
            config = in_clear
        is_changed = self.repeat is not None and self.repeat.inputs != config["inputs"]
        if parent is None:
            has_runs = RunFolder(Path(config["out"]).expanduser()).is_run()
        else:
            has_runs = any(parent.glob(f"{glob.escape(stem)}-*"))
        # The earlier checksums take another pass over the weights.
        may_be_earlier = self.builder.architecture.func is models.hf and (is_changed or has_runs)
        if not may_be_earlier or is_stored(config):
            return config, StoredNames(), False
        if not (names := earlier_names(bench.inspected_model())):
            return config, StoredNames(), False
        earlier = config | {"inputs": earlier_inputs(bench)}
        is_exact = self.repeat is not None and self.repeat.inputs == earlier["inputs"]
        if is_stored(earlier):
            return earlier, StoredNames(names), is_exact
        return config, StoredNames(), is_exact

    def _with_ancestors_in_clear(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config` as it was stored if the runs that it names then had their secrets in clear."""
        inputs = dict(config["inputs"])
        for role, key in (("start", "start.run"), ("teacher", "distill.teacher")):
            if "experiment" in inputs.get(role, {}):
                with suppress(UsageError):  # Their variables are not set.
                    clear = secrets.revealed("", self.builder.ancestors[key].config())
                    inputs[role] = inputs[role] | {"experiment": Identity(clear).experiment}
        return config | {"inputs": inputs}


def _run_to_end(steps: Generator[None, None, RunFolder]) -> RunFolder:
    with closing(steps):
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return cast(RunFolder, end.value)


@contextmanager
def _cheapened(method: Method) -> Iterator[Method]:
    """The method to rehearse with, so that only the job itself pays for masks such as SynFlow's."""
    if (cheap := method.in_one_iteration()) is method:
        yield method
        return
    with warnings.catch_warnings():  # A single iteration empties layers that the real ones keep.
        warnings.filterwarnings("ignore", message="No weight is left")
        yield cheap
