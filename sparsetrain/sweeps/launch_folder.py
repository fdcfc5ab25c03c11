"""The folder through which a sweep and its workers talk, for as long as one launch lasts."""

import re
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from sparsetrain.base.locks import locked

_PREFIX = ".launch-"
#: The sweep holds this lock, so the folder of one that was killed can be told from one in use.
_LOCK = "lock"
_OWN_NAME = re.compile(
    r"\d+\.(json|status|waiting|(taken|live)-\d+|process|log)|\.\d+\.(json|process)\..*"
    rf"|stop-\d+|hydra|submitit|{_LOCK}"
)


@dataclass(frozen=True)
class Entry:
    """A job, as a worker and its processes know it."""

    number: int
    name: str
    """That of its folder."""
    most: int = 1
    memory: int | None = None
    """These two are those of its `Sharing`."""
    is_common: bool = False
    """Whether other groups may take it."""


@dataclass(frozen=True)
class Launch:
    """A job goes by its number."""

    path: Path
    logs: Path

    def config(self, job: int) -> Path:
        return self.path / f"{job}.json"

    def status(self, job: int) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.path / f"{job}.status").read_text())
        return None

    def record(self, job: int, status: int) -> None:
        with suppress(FileNotFoundError):  # The job has outlived its sweep.
            (self.path / f"{job}.status").write_text(str(status))

    def offer(self, job: int) -> None:
        """Let whichever group comes first take a job."""
        (self.path / f"{job}.waiting").touch()

    def take(self, job: int, group: int) -> bool:
        """Whether an offered job is this group's. A rename succeeds for only one of them."""
        taken = self.path / f"{job}.taken-{group}"
        with suppress(FileNotFoundError):
            (self.path / f"{job}.waiting").rename(taken)
        return taken.exists()

    def is_open_to(self, job: int, group: int) -> bool:
        return any((self.path / f"{job}.{name}").exists() for name in ("waiting", f"taken-{group}"))

    def live_mark(self, job: int, group: int) -> Path:
        """A process makes this file as it starts the job, so that a crash can be traced."""
        return self.path / f"{job}.live-{group}"

    def process_file(self, group: int) -> Path:
        """It tells a group's next process what to run."""
        return self.path / f"{group}.process"

    def process_log(self, group: int) -> Path:
        """What a shared process prints outside its jobs' turns."""
        return self.path / f"{group}.log"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def lock(self, name: str) -> Path:
        return self.logs / f".{name}.lock"

    def stop(self, number: int, _frame: object = None) -> None:
        """Have the running jobs save a checkpoint, and no others start. It handles signals."""
        with suppress(FileNotFoundError):
            (self.path / f"stop-{number}").touch()

    def stop_signal(self) -> int | None:
        stops = (n for n in (signal.SIGINT, signal.SIGTERM) if (self.path / f"stop-{n}").exists())
        return next(stops, None)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


@contextmanager
def new_launch(home: Path) -> Iterator[Launch]:
    with ExitStack() as stack:
        with _among_launches(home):
            path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
            stack.enter_context(locked(path / _LOCK))
        yield Launch(path.absolute(), (home / "logs").absolute())


def earlier_launches(home: Path) -> list[Path]:
    return [path for path in home.glob(f"{_PREFIX}????????") if path.is_dir()]


def remove_ended(launches: Sequence[Path], asked_slurm: bool) -> None:
    """Remove what killed sweeps have left.

    Jobs on Slurm outlive their sweep, so their folder stays unless the caller has waited for them.
    """
    for path in launches:
        with suppress(Timeout, OSError), _among_launches(path.parent):
            may_be_queued = not asked_slurm and any(path.glob("submitit/*_submission.sh"))
            is_ours = all(_OWN_NAME.fullmatch(entry.name) for entry in path.iterdir())
            if is_ours and not may_be_queued and not path.is_symlink():
                with locked(path / _LOCK, timeout=0) as is_held:
                    pass
                if is_held:
                    shutil.rmtree(path)


def with_company(most: int) -> str:
    """How a job's log says that it resumes."""
    return "alone" if most == 1 else f"with at most {most} runs at a time"


def warnings_file(logs: Path, job: str) -> Path:
    """It has a line for each warning in the job's log."""
    return logs / f".{job}.warnings"


@contextmanager
def _among_launches(home: Path) -> Iterator[None]:
    """Keeps a new folder from being removed before its sweep has locked it."""
    (home / "logs").mkdir(parents=True, exist_ok=True)
    with locked(home / "logs/.launches.lock"):
        yield
