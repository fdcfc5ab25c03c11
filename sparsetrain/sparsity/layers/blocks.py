"""Finding the repeated blocks that a network is built of."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import is_conv_or_linear

_LISTS = (nn.ModuleList, nn.Sequential)


def block_names(model: nn.Module, globs: str | Sequence[str] | None = None) -> list[str]:
    """Name the modules that the globs match or, without globs, the model's repeated blocks.

    Those are found in its ModuleLists and Sequentials. If it has none, each conv or linear layer
    but the last counts as a block.
    """
    if globs is None:
        layers = [
            n.rpartition(".")[0] for n, s in find_slots(model).items() if is_conv_or_linear(s)
        ]
        return list(_listed_blocks(model, "")) or layers[:-1]
    names, chosen = [name for name, _ in model.named_modules() if name], set()
    for glob in [globs] if isinstance(globs, str) else globs:
        # A star stands for one level, so that `layers.*` does not reach inside the layers.
        found = [n for n in names if fnmatchcase(n, glob) and n.count(".") == glob.count(".")]
        if not found:
            raise UsageError(f"{glob!r} matches no module. {suggest(glob, names)}")
        chosen.update(found)
    return [name for name in names if name in chosen]


def _listed_blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the innermost members of lists that hold more than one conv or linear layer."""
    is_list = isinstance(module, _LISTS)
    for name, child in module.named_children():
        if name == "experts":  # They run side by side, as one part of a block.
            continue
        inside = list(_listed_blocks(child, f"{prefix}{name}."))
        layers = sum(map(is_conv_or_linear, find_slots(child).values()))
        # A block may keep its own parts in a list, as T5's do. Such parts differ in their class,
        # which tells them from repeated blocks.
        kinds = {
            type(child.get_submodule(block.removeprefix(f"{prefix}{name}."))) for block in inside
        }
        if inside and (len(kinds) == 1 or not is_list or isinstance(child, _LISTS)):
            yield from inside
        elif is_list and layers > 1 and not isinstance(child, nn.ModuleList):
            yield prefix + name
