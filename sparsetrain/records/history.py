"""What the run that this one starts from has cost."""

from dataclasses import dataclass

from sparsetrain.records.run_folder import Result

#: The part of a result's totals that earlier runs spent, or None if its totals leave that out.
INHERITED_FLOPS = "inherited_training_flops"


@dataclass(frozen=True)
class History:
    steps: int = 0
    flops: int | None = 0
    """None if the earlier run's own totals were incomplete."""

    def totals(self) -> Result:
        """Where the totals of the run's first stage begin."""
        return {"total_steps": self.steps, "total_training_flops": self.flops or 0}

    def is_missing_from(self, result: Result) -> bool:
        return result[INHERITED_FLOPS] is None and self.flops is not None

    def added_to(self, result: Result) -> Result:
        totals = {key: result[key] + part for key, part in self.totals().items()}
        return result | totals | {INHERITED_FLOPS: self.flops}
