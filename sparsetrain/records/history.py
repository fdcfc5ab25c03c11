"""What a run takes over from the run that it starts from, apart from tensors."""

from dataclasses import dataclass, field

from sparsetrain.records.run_folder import Result

#: The part of a result's totals that an earlier run spent. It is None in a result
#: whose totals leave that part out.
INHERITED_FLOPS = "inherited_training_flops"


@dataclass(frozen=True)
class History:
    steps: int = 0
    flops: int = 0
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each of the user's files that the earlier runs depended on."""

    def totals(self) -> Result:
        """Where the totals of the run's first stage begin."""
        return {
            "total_steps": self.steps,
            "total_training_flops": self.flops,
            INHERITED_FLOPS: self.flops,
        }

    def is_missing_from(self, result: Result) -> bool:
        return result[INHERITED_FLOPS] is None

    def added_to(self, result: Result) -> Result:
        return result | {key: (result[key] or 0) + part for key, part in self.totals().items()}
