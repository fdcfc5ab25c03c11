"""Reading a `torch.distributed.checkpoint` that version 0.1 wrote."""

import io
from functools import reduce
from operator import getitem
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import ReadItem

from sparsetrain.records.migrations import stock_key


class UpgradingPlanner(DefaultLoadPlanner):
    """Pass one as `planner=` to `torch.distributed.checkpoint.load`, for a checkpoint of any age.

    That function reads only the keys that the model has today, and a masked weight had another.
    """

    def set_up_planner(self, state_dict: Any, metadata: Any = None, *args: Any, **kw: Any) -> None:
        super().set_up_planner(state_dict, metadata, *args, **kw)
        saved = metadata.state_dict_metadata
        # The base of an adapter was not saved in the optimizer's state, and stays as it is.
        for key in [key for key in self.state_dict if ".weights|" in key and key not in saved]:
            del self.state_dict[key]
        for old in saved:
            if (new := stock_key(old)) in saved or new not in self.state_dict:
                continue
            value, path = self.state_dict.pop(new), self.mappings.pop(new)
            if old in self.state_dict:  # The weight will be computed from the stored one.
                del self._at(path[:-1])[path[-1]]
            else:
                self.state_dict[old], self.mappings[old] = value, path

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        super().load_bytes(read_item, value)
        path = self.mappings[read_item.dest_index.fqn]
        if path[-1] == "params":  # An optimizer's group lists its parameters by name.
            self._at(path)[:] = [stock_key(n) if isinstance(n, str) else n for n in self._at(path)]

    def _at(self, path: tuple[Any, ...]) -> Any:
        return reduce(getitem, path, self.original_state_dict)
