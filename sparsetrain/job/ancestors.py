"""Finding the earlier runs that a config takes weights, masks or a teacher from."""

from pathlib import Path

from sparsetrain.errors import UsageError
from sparsetrain.records.identity import Config
from sparsetrain.records.run_folder import RunFolder, run_folders


def ancestors_of(config: Config) -> dict[str, RunFolder]:
    """Each of those runs, by the key that leads to it."""
    found: dict[str, RunFolder | None] = {}
    for key in ("model.weights", "model.name", "method.masks", "start.run", "distill.teacher"):
        section, _, name = key.partition(".")
        if not isinstance(value := config[section].get(name), str):
            continue
        path = Path(value).expanduser()
        found[key] = enclosing_run(path)
        names_runs = key == "start.run" or (key == "distill.teacher" and path.is_dir())
        if found[key] is None and names_runs and not is_pretrained_folder(path):
            found[key] = run_with_seed(path, config["seed"], key)
    return {key: folder for key, folder in found.items() if folder is not None}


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
