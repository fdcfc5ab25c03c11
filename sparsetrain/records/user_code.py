"""The user's own modules that a config depends on, each with a digest of its code."""

import ast
import functools
import hashlib
import importlib.metadata
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sparsetrain.errors import warn
from sparsetrain.records.notebook_code import notebook_digests

_IMPORT_PATH = re.compile(r"([^\W\d][\w.]*)[.:][\w.]+")


@dataclass(frozen=True)
class _Source:
    digest: str
    imports: tuple[str, ...] = ()
    """Dotted names that it imports, anywhere in the file. Some are modules, and some are not."""


#: For each imported module, its spec and its source as they were when we first met it.
_first_seen: dict[str, tuple[ModuleSpec, _Source]] = {}


def code_digests(values: Iterable[object]) -> dict[str, str]:
    """By file name, for the modules that these config values name and all that those import.

    Call it once the config is bound, since only a name whose package has been imported is taken
    for an import path. Libraries that were installed from a package index are left out.
    """
    paths = [found for text in _texts(values) if (found := _IMPORT_PATH.fullmatch(text))]
    waiting = [path[1] for path in paths if path[1].partition(".")[0] in sys.modules]
    seen, digests = set(), notebook_digests(path[0] for path in paths)
    while waiting:
        for spec in _users_modules_along(waiting.pop()):
            if spec.name not in seen and spec.has_location and spec.origin is not None:
                seen.add(spec.name)
                path = Path(spec.origin)
                name = _file_name(spec, path)
                source = _running_source(spec, path, name)
                digests[name] = source.digest
                waiting += source.imports
    return dict(sorted(digests.items()))


def _texts(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list):
            yield from _texts(value)
        elif isinstance(value, str):
            yield value


def _users_modules_along(dotted: str) -> Iterator[ModuleSpec]:
    """Each module that importing `dotted` would run, found without running any."""
    top, *rest = dotted.split(".")
    if top == "sparsetrain" or top in sys.stdlib_module_names:
        return
    spec = _top_level_spec(top)
    if spec is None or _is_library(spec):
        return
    yield spec
    for part in rest:
        below = list(spec.submodule_search_locations or ())
        if (found := PathFinder.find_spec(part, below)) is None:
            return
        # The finder would import the parent of a dotted name, so the spec is put together here.
        name, folders = f"{spec.name}.{part}", [str(Path(folder, part)) for folder in below]
        spec = ModuleSpec(name, None, origin=found.origin)
        spec.has_location = found.has_location
        if found.submodule_search_locations is not None:
            spec.submodule_search_locations = folders
        yield spec


def _top_level_spec(name: str) -> ModuleSpec | None:
    if name not in sys.modules:
        return find_spec(name)
    module = sys.modules[name]
    spec: ModuleSpec | None = getattr(module, "__spec__", None)
    if spec is None and (file := getattr(module, "__file__", None)):  # A script has no spec.
        spec = ModuleSpec(name, None, origin=file)
        spec.has_location = True
    return spec


def _is_library(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    paths = sysconfig.get_paths()
    homes = [paths["stdlib"], paths["purelib"], *site.getsitepackages(), site.getusersitepackages()]
    installed = any(Path(place).is_relative_to(home) for home in homes)
    installed |= not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)
    return installed and spec.name not in _installed_from_source()


@functools.cache
def _installed_from_source() -> set[str]:
    """The packages that pip took from a folder or a repository. They change without a version."""
    return {
        file.parts[0].removesuffix(".py")
        for distribution in importlib.metadata.distributions()
        if re.search(r'"(dir|vcs)_info"', distribution.read_text("direct_url.json") or "")
        for file in distribution.files or ()
    }


def _file_name(spec: ModuleSpec, path: Path) -> str:
    """The file's path from its top-level package on, which is the same on every machine."""
    depth = spec.name.count(".") + (spec.submodule_search_locations is not None) + 1
    return "/".join(path.parts[-depth:])


def _running_source(spec: ModuleSpec, path: Path, name: str) -> _Source:
    """Python goes on running a module as it was imported, whatever becomes of its file."""
    imported = getattr(sys.modules.get(spec.name), "__spec__", None)
    known_spec, known = _first_seen.get(spec.name, (None, None))
    source = _parsed(path.read_bytes(), spec.parent) if path.is_file() else _Source("missing")
    if imported is None:
        return source
    if known is None or known_spec is not imported:  # Importing it again gives it a new spec.
        _first_seen[spec.name] = imported, source
        return source
    if source != known:
        warn(f"{name} has changed since this process imported it, and the older code still runs.")
    return known


@functools.lru_cache(maxsize=4096)
def _parsed(content: bytes, package: str) -> _Source:
    """Comments, docstrings, blank lines and formatting make no difference to the digest."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # A compiled extension, or a file that nothing has run yet.
        return _Source(_digest(content))
    imports: list[str] = []
    for node in nodes_of_code(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import that leads nowhere.
                module = resolve_name("." * node.level + (node.module or ""), package)
                imports += [f"{module}.{alias.name}" for alias in node.names]
    return _Source(_digest(ast.unparse(tree).encode()), tuple(imports))


def nodes_of_code(tree: ast.AST) -> Iterator[ast.AST]:
    """Walk a syntax tree, and remove its docstrings on the way."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
        yield node
        waiting.extend(ast.iter_child_nodes(node))


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
