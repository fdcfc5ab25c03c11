"""Which runs start from, or learn from, the stages of other runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.records.identity import Identity
from sparsetrain.records.listing import Entry

_WEIGHTS_FILE = "stages/*/weights.safetensors"


class Dependents:
    """Even a finished run depends on its source, since its command reads those weights again."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        # A run names its source by identity, which still holds after either has been moved.
        self._by_identity: dict[tuple[str, int, str], list[Entry]] = defaultdict(list)
        self._by_folder_name: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            for role in ("start", "teacher"):
                origin = entry.run.config.get("inputs", {}).get(role, {})
                if "experiment" in origin:
                    seed = (
                        entry.run.config["seed"] if origin.get("seed") is None else origin["seed"]
                    )
                    self._by_identity[origin["experiment"], seed, origin["stage"]].append(entry)
            for key in ("model.weights", "distill.teacher"):
                path = Path(str(entry.settings.get(key)))
                if path.match(_WEIGHTS_FILE):
                    self._by_folder_name[path.parents[2].name, path.parent.name].append(entry)

    def by_stage(self, source: Entry) -> dict[str, list[Entry]]:
        """For each of the source's stages that some run needs, those runs."""
        experiment = Identity(source.run.config).experiment
        # A path that was typed from inside the source's folder has no name of a folder in it.
        names = ("", "..", source.run.path.absolute().name)
        found = {}
        for stage in (path.name for path in source.run.path.glob("stages/*/")):
            users = list(self._by_identity.get((experiment, source.run.config["seed"], stage), ()))
            users += [
                each for name in names for each in self._by_folder_name.get((name, stage), ())
            ]
            if users:
                found[stage] = users
        return found
