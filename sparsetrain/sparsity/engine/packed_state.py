"""The form in which a Sparsifier's state travels inside its optimizer's state dict.

It is one flat mapping. A JSON string, the record, holds all that is no tensor, and each tensor is
under the key `section|name`. The structure must not vary, since `torch.distributed.checkpoint`
loads only into a state of the same structure.
"""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import shapes_of
from sparsetrain.sparsity.stepping.carried_state import KEY, Carried

STATE_FORMAT = 1
_RECORD = "record"
_SEPARATOR = "|"


def pack(record: Mapping[str, Any], sections: Mapping[str, Mapping[str, Tensor]]) -> Carried:
    tensors = {
        f"{section}{_SEPARATOR}{name}": tensor
        for section, held in sections.items()
        for name, tensor in held.items()
    }
    return {_RECORD: json.dumps(record), **tensors}


def record_of(carried: Carried) -> dict[str, Any]:
    return dict(json.loads(carried[_RECORD]))


def section_of(carried: Carried, section: str) -> dict[str, Tensor]:
    start = section + _SEPARATOR
    return {key.removeprefix(start): each for key, each in carried.items() if key.startswith(start)}


def check_format(state: Mapping[str, Any]) -> None:
    if state.get("format") != STATE_FORMAT:
        raise UsageError(
            f"This is no Sparsifier state of format {STATE_FORMAT}: its format is "
            f"{state.get('format')!r}. If a newer sparsetrain wrote it, upgrade."
        )


def check_method(state: Mapping[str, Any], method: Method, remedy: str = "") -> None:
    """Refuse a state from another method. One that does not name its method passes."""
    if (saved := state["method"]) not in (None, method.description()):
        raise UsageError(
            f"The state was saved under another method or sparsity: ({saved}) there, and "
            f"({method.description()}) now. {remedy}".strip()
        )


def is_to_be_loaded(carried: Carried, method: Method, masked: Mapping[str, Tensor]) -> bool:
    """Decide whether to load or to ignore the Sparsifier's state that an optimizer carries.

    State from the same method is loaded. State from another is ignored, so that one optimizer can
    go from method to method. It is refused where ignoring it would lose saved masks, or restart a
    schedule in the middle of a run.
    """
    record = record_of(carried)
    check_format(record)
    if record["method"] == method.description():
        masks = section_of(carried, "masks")
        if record["has_masks"] and shapes_of(masks) != shapes_of(masked):
            differing = shapes_of(masks).items() ^ shapes_of(masked).items()
            raise UsageError(f"The saved masks are for other tensors: see {min(differing)[0]!r}.")
        return True
    if record["has_masks"] or (record["updates_masks"] and method.updates_masks):
        remedy = f"To keep only the optimizer's own state, delete {KEY!r} from its first group."
        check_method(record, method, remedy)
    return False
