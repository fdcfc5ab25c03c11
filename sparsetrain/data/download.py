"""Fetching a dataset's files."""

import base64
import hashlib
import http.client
import logging
import socket
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.base.files import atomic, cache_folder, remove_leftovers
from sparsetrain.base.locks import locked
from sparsetrain.base.secrets import scrubbed
from sparsetrain.errors import UsageError

_TIMEOUT_SECONDS = 30
#: All mirrors are tried in up to three rounds. These are the seconds to wait before each.
_PAUSES = (0, 1, 4)
logger = logging.getLogger(__name__)


def data_root(root: str | None) -> Path:
    """Return the folder to read from and download to: `root`, or else one in our cache."""
    if root is None:
        return cache_folder() / "data"
    path = Path(root).expanduser()
    if not path.absolute().parent.is_dir():  # More likely a typo than a wish for a download.
        raise UsageError(f"The folder {path} does not exist. Point data.root at your data.")
    return path


def fetch(mirrors: Sequence[str], name: str, md5: str, folder: Path) -> None:
    """Put the file `name` in `folder` from the first mirror that has it intact."""
    folder.mkdir(parents=True, exist_ok=True)
    failures: dict[str, object] = {}
    with locked(folder / f".{name}.lock"):  # Ranks and parallel jobs download once.
        if (folder / name).exists():
            return
        remove_leftovers(folder, name.__eq__)
        urls = [_address(mirror, name) for mirror in mirrors]
        for pause in _PAUSES:
            time.sleep(pause if urls else 0)
            for url in urls:
                logger.info("Downloading %s to %s", scrubbed(url), folder)
                try:
                    _download(url, md5, folder / name)
                    return
                except (OSError, ValueError, http.client.HTTPException) as error:
                    failures[url] = error
            urls = [url for url in urls if not _is_final(failures[url])]
    reasons = scrubbed("; ".join(f"{url}: {error}" for url, error in failures.items()))
    raise UsageError(
        f"{name} is not in {folder}, and downloading it failed ({reasons}). Point "
        "data.root at a folder that has the files, or data.url at a mirror."
    )


def _address(mirror: str, name: str) -> str:
    base, mark, query = mirror.partition("?")
    return f"{base.rstrip('/')}/{name}{mark}{query}"


def _request(url: str) -> urllib.request.Request:
    """Send a user and a password from the address to its host, and to none that it redirects to."""
    parts = urllib.parse.urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    if not credentials:
        return urllib.request.Request(url)
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    user, _, password = credentials.partition(":")
    encoded = base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}")).decode()
    request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return request


def _is_final(error: object) -> bool:
    """Whether another try would end in the same way, as it does for a file that is not there."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code < 500 and error.code not in (408, 429)
    return isinstance(getattr(error, "reason", None), socket.gaierror | FileNotFoundError)


def _download(url: str, md5: str, target: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    response = urllib.request.urlopen(_request(url), timeout=_TIMEOUT_SECONDS)
    with response, atomic(target) as file:
        while chunk := response.read(1 << 20):
            digest.update(chunk)
            file.write(chunk)
        if digest.hexdigest() != md5:
            raise ValueError("the checksum does not match")
