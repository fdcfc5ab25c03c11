"""A copy of the local record in wandb. Once its settings are accepted, no fault here stops a run.

It goes where the run's `wandb` keys say, or else where wandb's own settings do.
"""

import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from sparsetrain.base import files
from sparsetrain.base.secrets import scrubbed
from sparsetrain.errors import UsageError, check_at_least, warn
from sparsetrain.records.identity import Config
from sparsetrain.records.metrics_log import Row
from sparsetrain.records.run_folder import WANDB_ID, Result

_AXES = ("round", "step", "epoch", "total_step")
DEFAULT_PROJECT = "sparsetrain"
#: wandb's own names for our keys.
_OWN_NAMES = {"project": "project", "name": "run_name", "group": "run_group", "tags": "run_tags"}


@dataclass(frozen=True)
class WandbSettings:
    """`auto`, None and no tags leave the choice to wandb's own settings."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    timeout: float = 60

    def __post_init__(self) -> None:
        check_at_least("wandb.timeout", self.timeout, 1)
        if self.mode != "disabled" and self.project not in (None, DEFAULT_PROJECT):
            _check_with_wandb("project", project=self.project)
        if self.mode != "disabled" and self.tags:
            _check_with_wandb("tags", run_tags=tuple(self.tags))

    def resolved_mode(self) -> str:
        if self.mode in ("offline", "disabled"):
            return self.mode
        if self.mode == "auto" and (mode := own_settings().mode) in (
            "offline",
            "dryrun",
            "disabled",
        ):
            return str(mode).replace("dryrun", "offline")
        if _is_logged_in():
            return "online"
        if "online" in (self.mode, os.environ.get("WANDB_MODE")):
            warn(
                "wandb logs offline, since you are not logged in. Run wandb login, and then wandb "
                "sync to upload this run."
            )
        return "offline"

    def destination(self) -> str:
        """Where an online run goes, in words."""
        own = own_settings()
        entity = self.entity or own.entity
        owner = f"the entity {entity}" if entity else "your default entity"
        project = self.project or own.project or DEFAULT_PROJECT
        return f"{own.base_url}, project {project} of {owner}"


def own_settings() -> Any:
    """What wandb's settings files, its variables and `wandb.setup` say now."""
    import wandb
    from wandb.sdk import wandb_setup  # Slow to import, and not needed when disabled.

    try:
        own = wandb_setup.singleton().settings.clone()
        # wandb reads both only once, and a notebook may have gone offline since.
        own.quiet = True
        own.update_from_system_settings()
        own.update_from_env_vars(dict(os.environ))
    except (wandb.errors.UsageError, ValueError) as error:
        raise UsageError(
            f"wandb does not take its own settings: {_reason(error)}. Correct the WANDB_ "
            "variables, or add wandb.mode=disabled."
        ) from None
    return own


def upload_notice(destination: str) -> str:
    return f"wandb: uploading to {destination} (wandb.mode=offline uploads nothing)"


def with_defaults(section: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """A `wandb` section with these values where neither it nor wandb's own settings have one."""
    return dict(section) | {
        key: value
        for key, value in defaults.items()
        if value and not section[key] and not _is_set_in_wandb(key, section["mode"])
    }


def for_repeat(stored: Mapping[str, Any], is_same_run: bool) -> dict[str, Any]:
    """A stored `wandb` section, which may be another person's, to run its config again.

    It can keep uploads off, but it cannot turn them on or choose whose account gets them.
    """
    mode = stored.get("mode") if stored.get("mode") in ("offline", "disabled") else "auto"
    unset: dict[str, Any] = {
        "mode": mode,
        "tags": [],
        **dict.fromkeys(("entity", "project", "name", "group")),
    }
    labels = {key: stored.get(key) for key in _OWN_NAMES if key != "name" or is_same_run}
    return with_defaults({**stored, **unset}, **labels)


def _is_set_in_wandb(key: str, mode: str) -> bool:
    return mode != "disabled" and bool(getattr(own_settings(), _OWN_NAMES[key]))


def _check_with_wandb(key: str, **setting: Any) -> None:
    """Later, wandb would refuse the whole run."""
    import wandb

    try:
        wandb.Settings(**setting)
    except (wandb.errors.UsageError, ValueError) as error:
        raise UsageError(f"wandb does not take this wandb.{key}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{first['loc'][0]}: {first['msg']}"


def _is_logged_in() -> bool:
    """Ask wandb's own search for credentials. `wandb.login` would also wait for the server."""
    try:
        from wandb.sdk.lib.wbauth import authenticate_session

        found = authenticate_session(
            host=own_settings().base_url, source="sparsetrain", prompt=False, update_session=False
        )
    except Exception as error:
        warn(f"wandb logs offline, since its login cannot be read: {error}")
        return False
    return found is not None


class WandbMirror:
    """wandb's own step is the row's number in metrics.jsonl, which never goes back.

    Charts use the axes of `define_metric`. On a resume, the rows that wandb lacks are sent again.
    """

    def __init__(self, settings: WandbSettings, folder: Path, measures: Sequence[str]) -> None:
        """`measures` are the keys that are charted against sparsity."""
        self._settings, self._measures = settings, measures
        self._folder = folder
        #: The folder that holds `wandb/`.
        self._root = Path(os.environ.get("WANDB_DIR") or folder).expanduser().absolute()
        self._command = [scrubbed(word) for word in sys.argv]
        self._run: Any = None
        self._next_row = 0
        self._superseded: list[Path] = []
        self._failed = False

    def start(self, config: Config, earlier_rows: Iterable[Row]) -> str | None:
        """Returns a line that says where the run is uploaded to, if it is."""
        if (mode := self._settings.resolved_mode()) == "disabled":
            return None
        # wandb's folder may hold other projects' runs. Ours are those that end in our id.
        if (id_file := self._folder / WANDB_ID).is_file():
            pattern = f"wandb/offline-run-*-{glob.escape(id_file.read_text())}"
            self._superseded = list(self._root.glob(pattern))
        if mode == "online":
            with self._guarded("It logs offline instead"):
                self._open_online(config)
        is_online = self._run is not None
        if not is_online:
            with self._guarded():
                if self._failed:
                    _release(id_file.read_text())
                self._open(config, "offline")
        for number, row in enumerate(earlier_rows):
            self.log(number, row)
        return upload_notice(self._run.url) if is_online else None

    def log(self, number: int, row: Row) -> None:
        if self._run is not None and not self._failed and number >= self._next_row:
            with self._guarded():
                self._run.log(_wandb_row(row, self._measures), step=number, commit=True)

    def finish(self, results: Sequence[Result], curve: Path, succeeded: bool) -> None:
        if self._run is None:
            return
        import wandb

        with self._guarded():
            if main := [result for result in results if result["control"] is None]:
                keys = main[-1].keys() & {"sparsity", *self._measures}
                # By itself the summary has each key's last value, and a control is logged last.
                place = {"stage": main[-1]["name"], "round": main[-1]["round"]}
                self._run.summary.update(place | {key: main[-1][key] for key in keys})
            if succeeded and curve.exists():
                self._run.summary["curve"] = wandb.Image(str(curve))
        with self._guarded():
            self._run.finish(exit_code=0 if succeeded else 1)
            if not self._failed:  # The new offline run holds every row of the earlier ones.
                for folder in set(self._superseded) - {Path(self._run.dir).parent}:
                    _remove_offline_run(folder)
        self._run = None

    def _open_online(self, config: Config) -> None:
        """The server never takes the id of a run that was deleted, so that run gets a new one."""
        import wandb

        try:
            self._open(config, "online")
        except wandb.Error as error:
            if "deleted" not in str(error):
                raise
            warn("This run was deleted in wandb, and is sent as a new one.")
            (self._folder / WANDB_ID).unlink()
            self._open(config, "online")

    def _open(self, config: Config, mode: Literal["online", "offline"]) -> None:
        import wandb  # Slow to import, and not needed when disabled.

        settings, id_file = self._settings, self._folder / WANDB_ID
        if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:
            files.write_text(id_file, os.environ["WANDB_RUN_ID"])  # An agent has made the run.
        elif not id_file.exists():
            files.write_text(id_file, uuid.uuid4().hex[:12])
        own = own_settings()
        self._run = wandb.init(
            mode=mode,
            dir=self._root,
            id=id_file.read_text(),
            resume="allow" if mode == "online" else None,
            project=settings.project or own.project or DEFAULT_PROJECT,
            entity=settings.entity or own.entity,
            name=settings.name or own.run_name or self._folder.absolute().name,
            group=settings.group or own.run_group,
            tags=list(settings.tags or own.run_tags or ()),
            config=dict(config),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                **_repository_without_token(own, self._root),
                symlink=False,  # It would replace another project's latest-run and debug.log.
                silent=mode == "offline" or own.silent,
                init_timeout=settings.timeout,
                finish_timeout=settings.timeout,
                finish_timeout_raises=True,
            ),
        )
        self._next_row, self._failed = self._run.step, False
        for axis in _AXES:
            self._run.define_metric(axis, hidden=True)
        self._run.define_metric("*", step_metric="total_step")
        self._run.define_metric("final/*", step_metric="final/sparsity")

    @contextmanager
    def _guarded(
        self, then: str = "The run goes on, and its folder has every row"
    ) -> Iterator[None]:
        """Every call of wandb's is in this block. It reads `sys.argv` to record the command."""
        command, sys.argv = sys.argv, self._command
        try:
            yield
        except Exception as error:
            self._failed = True
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            warn(f"wandb failed ({reason}). {then}.")
        finally:
            sys.argv = command


def _release(run_id: str) -> None:
    """Free the id that a failed attempt holds. `wandb.teardown` would end all other runs too."""
    from wandb.sdk import wandb_setup

    wandb_setup.singleton().ensure_service().inform_finish(run_id)


def _repository_without_token(own: Any, root: Path) -> dict[str, Any]:
    """wandb records the git remote, and leaves in a token that stands in the user's place."""
    from wandb.sdk.lib.gitlib import GitRepo

    for folder in () if own.disable_git or own.git_remote_url else (own.git_root, root, Path.cwd()):
        if folder and Path(folder).is_dir():
            repository = GitRepo(str(folder), own.git_remote)
            if (url := repository.remote_url) and scrubbed(url) != url:
                return {"git_remote_url": scrubbed(url), "git_commit": repository.last_commit}
    return {}


def _remove_offline_run(folder: Path) -> None:
    """Remove an offline run, and any link to it, such as wandb's latest-run."""
    for path in list(folder.parent.iterdir()):
        if path.is_symlink() and path.resolve().is_relative_to(folder.resolve()):
            path.unlink()
    shutil.rmtree(folder)


def _wandb_row(row: Row, measures: Sequence[str]) -> Row:
    """Controls get their own prefix, so that their curves lie beside the main line's."""
    prefix = f"{row['control']}/" if row["control"] else ""
    values = {
        prefix + key: value
        for key, value in row.items()
        if key not in _AXES and isinstance(value, int | float) and not isinstance(value, bool)
    }
    values |= {f"{prefix}layer_sparsity/{name}": s for name, s in row["layer_sparsity"].items()}
    for change in ("pruned", "grown") if row["mask_updates"] else ():
        counts = [update[change] for update in row["mask_updates"]]
        values[f"{prefix}{change}_per_update"] = sum(counts) / len(counts)
    if row["final"]:
        values["final/sparsity"] = row["sparsity"]
        values |= {f"final/{prefix.replace('/', '_')}{k}": row[k] for k in measures if k in row}
    return {"stage": row["stage"], **{axis: row[axis] for axis in _AXES}, **values}
