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
_OWN_NAME = re.compile(rf"\d+\.(json|status)|\.\d+\.json\..*|stop-\d+|hydra|submitit|{_LOCK}")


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


def warnings_file(logs: Path, job: str) -> Path:
    """It has a line for each warning in the job's log."""
    return logs / f".{job}.warnings"


@contextmanager
def _among_launches(home: Path) -> Iterator[None]:
    """Keeps a new folder from being removed before its sweep has locked it."""
    (home / "logs").mkdir(parents=True, exist_ok=True)
    with locked(home / "logs/.launches.lock"):
        yield
