"""Digests of sparsetrain's own code, since researchers edit their checkout of it."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sparsetrain.base import files
from sparsetrain.records.user_code import nodes_of_code

_PACKAGE = Path(__file__).parents[1]
#: These start, record and show runs. An edit to them changes no result.
_WITHOUT_EFFECT = (
    *("analysis", "cli", "config", "deploy", "integrations", "papers", "records", "sweeps"),
    *("__init__", "__main__", "errors", "export", "report", "reproduce", "run", "runs", "sweep"),
)
OUR_MODELS = "sparsetrain/models"


@functools.cache
def own_digests(package: Path = _PACKAGE) -> dict[str, str]:
    """A digest of each folder's modules. One for each file would fill most of a config.yaml."""
    by_folder: dict[str, list[bytes]] = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package).with_suffix("").parts
        is_module = all(part.isidentifier() for part in parts)  # Unlike an editor's backup.
        if is_module and parts[0] not in _WITHOUT_EFFECT:
            name = "/".join(parts[:-1]) or path.name
            by_folder.setdefault(f"sparsetrain/{name}", []).append(path.read_bytes())
    return {name: _cached_digest(sources) for name, sources in sorted(by_folder.items())}


def _cached_digest(sources: list[bytes]) -> str:
    """Parsing the whole package takes a second, which every run would pay."""
    cached = files.cache_folder() / "code" / hashlib.sha256(b"\0".join(sources)).hexdigest()
    with suppress(OSError, UnicodeError):
        return cached.read_text()
    facts = [fact for source in sources for fact in _facts(source)]
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
    with suppress(OSError):
        files.write_text(cached, digest)
    return digest


def _facts(source: bytes) -> Iterator[object]:
    """The syntax tree in a form that every Python gives alike, as `ast.unparse` does not."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # A draft that nothing imports.
        yield source
        return
    for node in nodes_of_code(tree):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value:
                yield name, len(value)
            elif value is not None and value != []:
                yield name, isinstance(value, ast.AST) or value
