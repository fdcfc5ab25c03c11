"""What a result was made from, beyond its identity: code, and the contents of streamed data.

These stay out of the digest in a folder's name, so that a command can find its run after an edit,
and ask what to do. Runs that differ in them alone get a suffix to that name.
"""

import glob
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from sparsetrain import __version__
from sparsetrain.errors import UsageError
from sparsetrain.records.identity import Config, Identity, digest_of
from sparsetrain.records.own_code import OUR_MODELS, own_digests
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.user_code import code_digests

logger = logging.getLogger(__name__)
OnCodeChange = Literal["stop", "new", "keep"]
DATA_FILES = "the data's files"
_SEVERAL = "+"


@dataclass(frozen=True)
class Sources:
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each of the user's files."""
    inherited_code: dict[str, str] = field(default_factory=dict)
    """The same for the runs that this one started or learnt from. Of sparsetrain's own code, it
    has the folders that were otherwise then."""
    data: str | None = None
    """A checksum of the data's contents, or None if the identity has it, or it is unknown."""
    own_code: dict[str, str] = field(default_factory=dict)
    """A digest of each folder of sparsetrain's that results depend on."""
    version: str | None = None
    """The release that `own_code` is of. If it is None, `inherited_code` may be incomplete too."""

    @classmethod
    def of(cls, config: Config) -> "Sources | None":
        """Read a saved run's sources, or return None if it did not record them."""
        if (saved := config["sources"]) is None:
            return None
        return cls(**{name: saved[name] for name in cls.__dataclass_fields__})

    @classmethod
    def now(cls, identity: Identity, data: str | None, ancestors: Iterable[Config]) -> "Sources":
        """The sources of a run that this process would make, from these earlier runs."""
        own = cls(code_digests(identity.values.values()), {}, data, own_digests(), __version__)
        inherited: dict[str, set[str]] = {}
        for earlier in filter(None, map(cls.of, ancestors)):
            edited = {name: earlier.own_code.get(name, "none") for name in own._own_edits(earlier)}
            for name, digests in (
                *earlier.inherited_code.items(),
                *(earlier.code | edited).items(),
            ):
                inherited.setdefault(name, set()).update(digests.split(_SEVERAL))
        joined = {name: _SEVERAL.join(sorted(inherited[name])) for name in sorted(inherited)}
        return cls(own.code, joined, data, own.own_code, own.version)

    def changed_files(self, earlier: "Sources") -> list[str]:
        return [*_differing(self.code, earlier.code), *self._own_edits(earlier)]

    def has_other_data(self, other: "Sources") -> bool:
        return None not in (self.data, other.data) and self.data != other.data

    def differences(self, other: "Sources") -> list[str]:
        """The names of what is known to differ. Runs may be averaged only if there is none."""
        inherited = _differing(self.inherited_code, other.inherited_code)
        if None in (self.version, other.version):
            inherited = [
                n for n in inherited if n in self.inherited_code and n in other.inherited_code
            ]
        data = [DATA_FILES] if self.has_other_data(other) else []
        return list(dict.fromkeys([*self.changed_files(other), *inherited, *data]))

    def _own_edits(self, other: "Sources") -> list[str]:
        """An upgrade is no edit: a release keeps what the runs of earlier ones mean."""
        return _differing(self.own_code, other.own_code) if self.version == other.version else []


def edited_architecture(saved: Config, model: Config) -> list[str]:
    """The files behind a bound `model` section that have changed since a run was trained."""
    if (then := Sources.of(saved)) is None:
        return []
    now = Sources.now(Identity({"model": model}), None, ())
    return [
        name
        for name in now.changed_files(then)
        if (name in now.code and name in then.code) or name == OUR_MODELS
    ]


def choose_folder(usual: Path, sources: Sources, on_change: OnCodeChange) -> RunFolder:
    """The folder of the run with these sources: `usual`, or one that has a suffix to its name."""
    variants = usual.parent.glob(f"{glob.escape(usual.name)}-{'[0-9a-f]' * 6}")
    runs = [folder for folder in map(RunFolder, (usual, *sorted(variants))) if folder.is_run()]
    recorded = {folder: _recorded(folder) for folder in runs}
    same_data = {
        folder: saved
        for folder, saved in recorded.items()
        if saved is not None and not sources.has_other_data(saved)
    }
    same_code = [folder for folder, saved in same_data.items() if not sources.changed_files(saved)]
    unrecorded = [folder for folder, saved in recorded.items() if saved is None]
    if same_code or unrecorded:
        return [*same_code, *unrecorded][0]
    if same_data and on_change != "new":  # `check_sources` then refuses it, or keeps it.
        return max(same_data, key=lambda folder: (folder.path / "config.yaml").stat().st_mtime)
    if not RunFolder(usual).is_run():
        return RunFolder(usual)
    if not same_data:
        logger.info("The data's files have changed since %s was made, so this is a new run.", usual)
    return RunFolder(usual.with_name(f"{usual.name}-{digest_of(asdict(sources))[:6]}"))


def check_sources(folder: RunFolder, sources: Sources, on_change: OnCodeChange) -> str | None:
    """Refuse to go on with a run that other code or other files made, unless the user says so.

    Returns a line for the user, if the run will count as the present code's without being so known.
    """
    if not (folder.is_run() and folder.has_records()):
        return None
    if (saved := Sources.of(folder.config())) is None:
        if present := ", ".join([*sources.code, *([DATA_FILES] if sources.data else [])]):
            return (
                f"{folder.path} did not record its code and files. It is taken to be of the "
                f"present {present}. If not, move it away and run again."
            )
    elif sources.has_other_data(saved):
        raise UsageError(
            f"The data's files have changed since {folder.path} was made, and it was left as it "
            "is. Choose another out=, or leave it out to get a new folder."
        )
    elif changed := ", ".join(sources.changed_files(saved)):
        fact = f"{changed} changed since {folder.path} was made"
        if on_change == "new":
            raise UsageError(f"{fact}, and out= names that folder. Choose another out=.")
        if on_change == "stop":
            raise UsageError(
                f"{fact}. Add on_code_change=new for a new run beside it, or on_code_change=keep "
                "if the edit cannot change its results."
            )
        return f"{fact}. It is kept, and now counts as this code's."
    return None


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def _recorded(folder: RunFolder) -> Sources | None:
    """A damaged run counts as unrecorded. It is then chosen, and its damage is reported."""
    with suppress(UsageError, OSError):
        return Sources.of(folder.config())
    return None
