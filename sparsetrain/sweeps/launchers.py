"""Handing jobs to one of Hydra's launcher plugins."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import joblib
import torch
from hydra import compose, initialize
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from joblib.externals.loky import BrokenProcessPool, get_reusable_executor
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsetrain.base import accelerators, secrets
from sparsetrain.config.binding import check_type
from sparsetrain.config.composing import quoted
from sparsetrain.errors import UsageError, check_at_least, suggest
from sparsetrain.sweeps import job_server
from sparsetrain.sweeps.grouping import SIDE_BY_SIDE, Group, Sharing, asked_count, grouped
from sparsetrain.sweeps.launch_folder import Launch
from sparsetrain.sweeps.worker import Groups, LocalWorker, SubmititWorker
from sparsetrain.training.hardware import choose_device

_MOST_POOLS = 4
_MOST_PROCESSES = 10_000
_QUEUE_SECONDS = 15
#: Seconds before each try. A busy controller often times out.
_SQUEUE_PAUSES = (0, 2, 8, 30, 120)
_DEFAULT_ARRAY_SIZE = 1001
#: The variable that limits a process to some GPUs of a kind.
_VISIBILITY = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
# Hydra would otherwise write files for each job, and take over logging.
_QUIET = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null")


@dataclass(frozen=True)
class Capacity:
    """How many of a sweep's jobs train at once, and on what. The default is this process."""

    workers: int = 1
    """The processes that have GPUs or cores of their own at one time."""
    ranks: int = 1
    threads: int | None = None
    """Those of each rank, unless the config or PyTorch decides."""
    is_this_process: bool = True
    on_this_machine: bool = True


class Launcher:
    """Made from a file of conf/launcher. Keys other than ours are those of Hydra's plugin."""

    on_this_machine = True

    def __init__(self, section: Mapping[str, Any]) -> None:
        self._settings = dict(section)
        self._plugin = self._settings.pop("plugin")
        self._ranks = self._count("ranks") or self._settings.get("gpus_per_node") or 1
        del self._settings["ranks"]
        self._asked = asked_count(self._settings)
        self._settings.pop(SIDE_BY_SIDE, None)
        if self._ranks > 1 and (self._asked or 1) > 1:
            raise UsageError(
                f"launcher.side_by_side={self._asked} needs jobs of one process, and these have "
                f"{self._ranks} ranks. Leave the key out, or set launcher.ranks=1."
            )

    def side_by_side(self, configs: Sequence[Mapping[str, Any]]) -> int | None:
        """How many runs share a process. None stands for as many as suit a CUDA device."""
        if self._asked is None and self._ranks == 1 and self._has_cuda_to_share(configs):
            return None
        return self._asked or 1

    def groups(self, terms: Sequence[Sharing], configs: Sequence[Mapping[str, Any]]) -> list[Group]:
        """Deal out the jobs with these terms. `configs` are those of all of the sweep's."""
        raise NotImplementedError

    def _has_cuda_to_share(self, configs: Sequence[Mapping[str, Any]]) -> bool:
        """Whether each process has a CUDA device to itself, and jobs would have to wait for one."""
        raise NotImplementedError

    def queued(self, launches: Sequence[Path]) -> set[str]:
        """The job arrays of those launches that a cluster still holds."""
        return set()

    def wait_for(self, launches: Sequence[Path]) -> None:
        while self.queued(launches):
            time.sleep(_QUEUE_SECONDS)

    def run(self, launch: Launch, groups: Groups, configs: Sequence[Mapping[str, Any]]) -> None:
        """Run these jobs until each has ended. `configs` are those of all of the sweep's."""
        raise NotImplementedError

    def capacity(self, configs: Sequence[Mapping[str, Any]]) -> Capacity:
        """`configs` are those of all of the sweep's jobs."""
        raise NotImplementedError

    def _count(self, key: str) -> int | None:
        count: int | None = self._settings.setdefault(key, None)
        check_type(f"launcher.{key}", count, int | None)
        check_at_least(f"launcher.{key}", 1 if count is None else count, 1)
        if count is not None and count > _MOST_PROCESSES:
            raise UsageError(f"launcher.{key}={count} is over the limit of {_MOST_PROCESSES:,}.")
        return count

    @contextmanager
    def _configured(self, folder: Path, settings: Mapping[str, Any]) -> Iterator[DictConfig]:
        overrides = [f"hydra/launcher={self._plugin}", quoted(f"hydra.sweep.dir={folder}"), *_QUIET]
        with initialize(None, job_name="sparsetrain", version_base="1.3"):
            config = compose(overrides=overrides, return_hydra_config=True)
            known = [key for key in config.hydra.launcher if key != "_target_"]
            for key, value in settings.items():
                if key not in known:
                    advice = suggest(key, [*known, "ranks", SIDE_BY_SIDE])
                    raise UsageError(f"There is no key 'launcher.{key}' here. {advice}")
                try:
                    OmegaConf.update(config.hydra.launcher, key, value, force_add=True)
                except OmegaConfBaseException as error:
                    reason = str(error).splitlines()[0]
                    raise UsageError(f"launcher.{key} cannot be {value!r}: {reason}.") from None
            yield config

    def _check(self, settings: Mapping[str, Any]) -> None:
        with self._configured(Path("unused"), settings):
            pass

    def _launch(
        self, worker: LocalWorker | SubmititWorker, groups: Sequence[int], **settings: Any
    ) -> None:
        with self._configured(worker.launch.path / "hydra", self._settings | settings) as config:
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
            plugin = Plugins.instance().instantiate_launcher(
                hydra_context=context, task_function=worker, config=config
            )
            jobs = [[f"+number={number}"] for number in groups]
            for outcome in plugin.launch(jobs, initial_job_idx=0):
                outcome.return_value  # noqa: B018 It raises what the worker raised.


class Joblib(Launcher):
    def __init__(self, section: Mapping[str, Any]) -> None:
        super().__init__(section)
        if self._settings.get("n_jobs") == -1:  # joblib's way to say "as many as fit".
            self._settings["n_jobs"] = None
        self._workers = self._count("n_jobs")
        self._check(self._settings | {"n_jobs": 1})

    def run(self, launch: Launch, groups: Groups, configs: Sequence[Mapping[str, Any]]) -> None:
        slots = [slot | secrets.typed for slot in self.slots(configs)]
        with ExitStack() as stack:
            locks = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparsetrain-")))
            is_forked = job_server.CAN_FORK and self._ranks == 1  # Several ranks need torchrun.
            server = stack.enter_context(job_server.serving()) if is_forked else None
            worker = LocalWorker(
                launch, groups, self._ranks, Path.cwd(), slots, locks, os.getpid(), server
            )
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, launch.stop))
            for _ in range(_MOST_POOLS):  # A dead worker takes its pool along. The jobs resume.
                left = [group for group in groups if worker.left(group)]
                if left and launch.stop_signal() is None:
                    with suppress(BrokenProcessPool):
                        self._launch(worker, left, n_jobs=min(len(slots), len(left)), batch_size=1)
            get_reusable_executor(reuse=True).shutdown()  # Its workers hold our signal handlers.

    def groups(self, terms: Sequence[Sharing], configs: Sequence[Mapping[str, Any]]) -> list[Group]:
        workers = len(self.slots(configs))
        # Without GPUs to spread over, only `n_jobs` asks for more processes than the jobs fill.
        return grouped(terms, workers if self._workers or _gpus(configs)[1] else 1, workers)

    def _has_cuda_to_share(self, configs: Sequence[Mapping[str, Any]]) -> bool:
        workers = len(self.slots(configs))
        return is_on_cuda(configs) and len(configs) > workers <= max(len(_gpus(configs)[1]), 1)

    def capacity(self, configs: Sequence[Mapping[str, Any]]) -> Capacity:
        slots, (_, gpus) = self.slots(configs), _gpus(configs)
        threads = int(slots[0]["OMP_NUM_THREADS"])
        fitting = max((len(gpus) or joblib.cpu_count() // threads) // self._ranks, 1)
        workers = min(len(slots), fitting)
        return Capacity(workers, ranks=self._ranks, threads=threads, is_this_process=False)

    def slots(self, configs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
        """For each worker, the variables that give it its own GPUs and share of the cores.

        They depend on the whole sweep, so that a resumed job gets as many threads as before.
        """
        cores, (variable, gpus) = joblib.cpu_count(), _gpus(configs)
        asked = max(config["threads"] or 0 for config in configs) or _threads_in_environment()
        if gpus and self._ranks > len(gpus):
            raise UsageError(
                f"launcher.ranks={self._ranks} needs more than the {len(gpus)} GPUs here."
            )
        fitting = max((len(gpus) or cores // (asked or 1)) // self._ranks, 1)
        workers = min(self._workers or fitting, len(configs))
        threads = asked or max(cores // (workers * self._ranks), 1)
        slots = [
            {"OMP_NUM_THREADS": str(threads), "SPARSETRAIN_JOBS": str(workers)}
            for _ in range(workers)
        ]
        for index, slot in enumerate(slots if variable else ()):
            first = index % fitting * self._ranks
            slot[variable] = ",".join(gpus[first : first + self._ranks])
        return slots


class Submitit(Launcher):
    def __init__(self, section: Mapping[str, Any]) -> None:
        super().__init__(section)
        self.on_this_machine = self._plugin == "submitit_local"
        if importlib.util.find_spec("hydra_plugins.hydra_submitit_launcher") is None:
            raise UsageError(f'{self._plugin} needs the slurm extra: pip install ".[slurm]".')
        self._check(self._settings)
        if any(self._settings.get(key, 1) != 1 for key in ("nodes", "tasks_per_node")):
            raise UsageError(
                "A job is one task on one node. For several GPUs, set launcher.gpus_per_node."
            )

    def queued(self, launches: Sequence[Path]) -> set[str]:
        ours = {job for launch in launches for job in _submitted(launch)}
        return ours & _slurm_queue() if ours and not self.on_this_machine else set()

    def run(self, launch: Launch, groups: Groups, configs: Sequence[Mapping[str, Any]]) -> None:
        if not self.on_this_machine and shutil.which("sbatch") is None:
            raise UsageError("There is no sbatch here. Launch from a node of the Slurm cluster.")
        threads = max((self._settings.get("cpus_per_task") or 1) // self._ranks, 1)
        environment = {"OMP_NUM_THREADS": str(threads)}
        size = len(groups) if self.on_this_machine else _largest_slurm_array()
        items = list(groups.items())
        for first in range(0, len(items), size):  # Each array starts once the last one has ended.
            array = dict(items[first : first + size])
            self._run_array(SubmititWorker(launch, array, self._ranks, Path.cwd(), environment))

    def groups(self, terms: Sequence[Sharing], configs: Sequence[Mapping[str, Any]]) -> list[Group]:
        return grouped(terms, 1 if self._asked else self.capacity(configs).workers, None)

    def _has_cuda_to_share(self, configs: Sequence[Mapping[str, Any]]) -> bool:
        # The nodes' GPUs cannot be seen from here, and each process checks for itself.
        has_gpu = not self.on_this_machine and bool(self._settings.get("gpus_per_node"))
        return has_gpu and len(configs) > self.capacity(configs).workers

    def capacity(self, configs: Sequence[Mapping[str, Any]]) -> Capacity:
        here = self.on_this_machine  # Then all jobs start at once, and share one device.
        workers = 1 if here else self._settings.get("array_parallelism") or len(configs)
        return Capacity(workers, ranks=self._ranks, is_this_process=False, on_this_machine=here)

    def _run_array(self, worker: SubmititWorker) -> None:
        from submitit.core.utils import UncompletedJobError

        launch, earlier = worker.launch, _submitted(worker.launch.path)
        try:
            # The worker is pickled into a file, so secrets go by the environment that jobs inherit.
            with mock.patch.dict(os.environ, secrets.typed):
                self._launch(
                    worker, list(worker.groups), submitit_folder=str(launch.path / "submitit")
                )
        except UncompletedJobError as error:  # Raised at the first such job, while others run.
            if _submitted(launch.path) == earlier:
                raise UsageError(f"Slurm refused the jobs: {error}") from None
            self.wait_for([launch.path])
            for process in _submitted(launch.path) if self.on_this_machine else ():
                with suppress(ChildProcessError):
                    os.waitpid(int(process), 0)


def make_launcher(section: Mapping[str, Any]) -> Launcher | None:
    """Make the launcher, or return None if the jobs are to run in this process."""
    kinds = {"joblib": Joblib, "submitit_local": Submitit, "submitit_slurm": Submitit}
    plugin = section.get("plugin")
    if plugin == "basic":
        asked_count(section)
        if others := sorted(section.keys() - {"plugin", SIDE_BY_SIDE}):
            raise UsageError(f"launcher=basic has no key {others[0]!r}. Choose launcher=joblib.")
        return None
    if plugin not in kinds:
        raise UsageError(f"launcher.plugin cannot be {plugin!r}. Choose basic, {', '.join(kinds)}.")
    return kinds[plugin](section)


def is_on_cuda(configs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the jobs would all train on CUDA devices of this machine."""
    default = accelerators.registered() or torch.device("cpu")
    names = {default.type if config["device"] == "auto" else config["device"] for config in configs}
    return all(name.startswith("cuda") for name in names)


def _threads_in_environment() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdigit() else 0


def _submitted(launch: Path) -> set[str]:
    """The ids of a launch's job arrays, as submitit's file names give them."""
    return {path.name.partition("_")[0] for path in launch.glob("submitit/*_submitted.pkl")}


def _gpus(configs: Sequence[Mapping[str, Any]]) -> tuple[str, list[str]]:
    """The variable that gives a worker its own GPUs, if there is one, and the GPUs to share out.

    A job that names its own, such as cuda:1, keeps them all in view.
    """
    names = {config["device"] for config in configs}
    if any(":" in name for name in names):
        return "", []
    kinds = {choose_device(name).type for name in names} - {"cpu"}
    if not kinds:
        return "", []
    if (variable := _VISIBILITY.get(kind := kinds.pop())) is None:
        return "", ["0"]  # Every worker would use the first device, so one is the default.
    count, visible = accelerators.count(torch.device(kind)), os.environ.get(variable)
    return variable, visible.split(",")[:count] if visible else [str(n) for n in range(count)]


def _slurm_queue() -> set[str]:
    for pause in _SQUEUE_PAUSES:
        time.sleep(pause)
        command = ["squeue", "--me", "-h", "-o", "%F"]
        listing = subprocess.run(command, capture_output=True, text=True)
        if not listing.returncode:
            return set(listing.stdout.split())
    raise UsageError(f"squeue failed, so earlier jobs may still run: {listing.stderr.strip()}")


def _largest_slurm_array() -> int:
    """Slurm's default, where `scontrol` does not say."""
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
        if found := re.search(r"^MaxArraySize\s*=\s*(\d+)", shown.stdout, re.MULTILINE):
            return max(int(found[1]), 1)
    return _DEFAULT_ARRAY_SIZE
