"""Finding the earlier runs that a config takes weights, masks or a teacher from."""

from collections.abc import Collection
from pathlib import Path

from sparsetrain.errors import UsageError
from sparsetrain.job.export_lineage import ExportedRun, exported_run
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import RunFolder, run_folders

Ancestor = RunFolder | ExportedRun


def ancestors_of(config: Config) -> dict[str, Ancestor]:
    """Each of those runs, or the export that stands in for it, by the key that leads to it."""
    found: dict[str, Ancestor | None] = {}
    for key in ("model.weights", "model.name", "method.masks", "start.run", "distill.teacher"):
        section, _, name = key.partition(".")
        if not isinstance(value := config[section].get(name), str):
            continue
        if key == "model.name" and config["model"].get("pretrained") is False:
            continue  # Only the architecture is taken from there.
        path = Path(value).expanduser()
        run, export = enclosing_run(path), None if key == "start.run" else exported_run(path)
        # An export knows best whose it is, since the run around it may have been redone.
        is_complete = export is not None and export.learnt_examples() is not None
        found[key] = export if is_complete or run is None else run
        names_runs = key == "start.run" or (key == "distill.teacher" and path.is_dir())
        if found[key] is None and names_runs and not is_pretrained_folder(path):
            found[key] = run_with_seed(path, config["seed"], key)
    return {key: folder for key, folder in found.items() if folder is not None}


def recorded_stages(config: Config, inputs: Config, typed: Collection[str]) -> dict[str, str]:
    """By section, the stage that a saved config took by default, as its `inputs` record.

    The default is the source's last stage, which is another one once that run has been extended.
    """
    stages = {}
    for key, origin in (("start.run", "start"), ("distill.teacher", "teacher")):
        section, _, name = key.partition(".")
        recorded, source = inputs.get(origin, {}), config[section].get(name)
        is_default = config[section].get("stage") is None and f"{section}.stage" not in typed
        if not (is_default and "stage" in recorded and isinstance(source, str)):
            continue
        if not Path(source).expanduser().is_dir():
            continue
        if key in typed:  # It may name the same run in a new place, or another run.
            run = ancestors_of(config).get(key)
            if not isinstance(run, RunFolder):
                continue
            if Identity(run.config()).experiment != recorded["experiment"]:
                continue
        stages[section] = recorded["stage"]
    return stages


def enclosing_run(path: Path) -> RunFolder | None:
    """The run that wrote a file of a stage or an export, also through a link."""
    if not path.exists():
        return None
    for folder in path.resolve().parents:
        if folder.name in ("stages", "exports") and RunFolder(folder.parent).is_run():
            return RunFolder(folder.parent)
    return None


def is_pretrained_folder(path: Path) -> bool:
    """Whether `save_pretrained` wrote this folder."""
    return (path / "config.json").is_file() and not RunFolder(path).is_run()


def run_with_seed(path: Path, seed: int, key: str) -> RunFolder:
    """The run folder itself or, in a folder of runs, the one with this seed."""
    found = run_folders(path)
    if RunFolder(path) in found:
        return RunFolder(path)
    matching, faults = [], []
    for folder in found:
        try:
            if folder.config()["seed"] == seed:
                matching.append(folder)
        except (UsageError, OSError) as error:
            faults.append(str(error))
    if len(matching) != 1:
        raise UsageError(
            f"{key}={path} holds {len(matching)} runs with seed {seed}. Name one run's "
            f"folder, or a folder with one run for each seed. {' '.join(faults)}".strip()
        )
    return matching[0]
