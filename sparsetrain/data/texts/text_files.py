"""Finding the files that a key names, and reading one a piece at a time."""

import codecs
import glob
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from sparsetrain.errors import UsageError, described, import_extra, refuse_in_new_runs

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_GZIP_START = b"\x1f\x8b"
_ON_THE_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")
_BYTES_PER_PIECE = 2**18


def existing_files(
    train: str | None, test: str | None, subset: str | None
) -> dict[str, list[Path]]:
    """Find the files that these keys of `data` name, by role."""
    if subset is not None:
        refuse_in_new_runs("data.subset does nothing without a data.name.")
    names = {"train": train, "test": test}
    return {key: _files_named(key, name) for key, name in names.items() if name}


def names_files(choice: str) -> bool:
    """Whether a `data.train` or `data.test` is a file or a glob, and not the name of a split."""
    path = Path(choice).expanduser()
    return "/" in choice or "*" in choice or (bool(path.suffix) and path.is_file())


def _files_named(key: str, name: str) -> list[Path]:
    if name.startswith("hf://"):
        return [_downloaded(key, name)]
    if (path := Path(name).expanduser()).is_dir():
        raise UsageError(f"data.{key}={path} is a folder. Name a file, or set data.name={path}.")
    if path.is_file():
        return [path]
    found = glob.glob(str(path), recursive=True)  # noqa: PTH207 (It may be absolute.)
    matches = map(Path, sorted(set(found)))
    if not (shards := [shard for shard in matches if shard.is_file()]):
        raise UsageError(f"data.{key}={path} is missing.")
    return shards


def _downloaded(key: str, address: str) -> Path:
    if (parts := _ON_THE_HUB.fullmatch(address)) is None:
        raise UsageError(f"data.{key}={address} should read hf://datasets/OWNER/NAME/FILE.")
    hub = import_extra("huggingface_hub", "text", "A file on the Hugging Face hub")
    try:
        return Path(hub.hf_hub_download(parts[1], parts[3], repo_type="dataset", revision=parts[2]))
    except Exception as error:  # The hub's errors derive from those of its HTTP client.
        raise UsageError(
            f"data.{key}={address} cannot be fetched. Set data.{key} to a copy of that file. "
            f"{described(error)}"
        ) from None


def format_of(path: Path) -> str:
    return Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, which may be gzipped."""
    if format_of(path) in _SPREADSHEETS:
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
    if format_of(path) in _ARCHIVES:
        raise UsageError(f"{path} is an archive. Unpack it, or compress the one file with gzip.")
    with path.open("rb") as file:
        # The name cannot tell, since a browser may unpack a download and leave its name.
        is_gzipped = file.peek().startswith(_GZIP_START)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(f"{path} is a damaged or incomplete gzip file: {error}.") from None


def text_pieces(path: Path) -> Iterator[str]:
    """Yield the text of a file in UTF-8 or UTF-16, with each line ending as a newline."""
    with opened(path) as file:
        raw, line = file.read(_BYTES_PER_PIECE), 1
        is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        codec = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")()
        decoder, is_start = io.IncrementalNewlineDecoder(codec, translate=True), True
        while True:
            try:
                piece = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                line += len(error.object[: error.start + 1].splitlines()) - 1
                raise UsageError(
                    f"{path} is not UTF-8 text (line {line:,}). Save it as UTF-8."
                ) from None
            # So is UTF-32, and UTF-16 without its byte-order mark.
            if is_start and piece[:1000].count("\0") > len(piece[:1000]) / 4:
                raise UsageError(f"{path} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
            yield piece
            if not raw:
                return
            raw, line, is_start = file.read(_BYTES_PER_PIECE), line + piece.count("\n"), False


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """The same lines as `"".join(pieces).split("\\n")`."""
    begun: list[str] = []
    for piece in pieces:
        first, *others = piece.split("\n")
        begun.append(first)
        if others:
            yield "".join(begun)
            begun = [others.pop()]
            yield from others
    yield "".join(begun)
