"""Linear mode connectivity (Frankle, Dziugaite, Roy and Carbin 2020)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sparsetrain import methods
from sparsetrain.base.seeds import derive_seed, seeded_generator
from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.experiments.method_fit import check_can_start
from sparsetrain.experiments.stage_log import Stage
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.models.weights import load_weights
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.training.trainer import Trainer

TRUNK, _FIRST, _SECOND = "trunk", "copy_1", "copy_2"
Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class InstabilitySettings:
    """conf/exp/instability.yaml explains each field."""

    at: Duration = 0
    data_seeds: Sequence[int] = (1, 2)
    points: int = 30
    train_examples: int = 10_000

    has_tickets = False

    def __post_init__(self) -> None:
        check_at_least("instability.points", self.points, 3)
        check_at_least("instability.train_examples", self.train_examples, 1)
        if len(self.data_seeds) != 2:
            raise UsageError("instability.data_seeds needs two seeds, one for each copy.")

    def stage_names(self) -> Iterator[str]:
        yield from (TRUNK, _FIRST, _SECOND)

    def line_name(self, control: str | None) -> str | None:
        return "first copy" if control is None else "second copy"

    def is_preliminary(self, stage: str) -> bool:
        return stage == TRUNK


def errors_between(
    first: Weights, second: Weights, error: Callable[[Weights], float], points: int = 30
) -> list[float]:
    """Evaluate networks on the straight line between two sets of weights.

    Args:
        first: The state dict at one end.
        second: The state dict at the other. Tensors of whole numbers stay as in `first`.
        error: Gives the error of the network with a state dict.
        points: The number of evenly spaced points, with both ends among them.

    Examples:
        >>> from sparsetrain import analysis
        >>> first, second = {"w": torch.tensor(-1.0)}, {"w": torch.tensor(1.0)}
        >>> analysis.errors_between(first, second, lambda state: 1 - float(state["w"]) ** 2, 3)
        [0.0, 1.0, 0.0]
    """
    check_at_least("points", points, 2)
    if first.keys() != second.keys():
        raise UsageError(f"Only one state dict has {sorted(first.keys() ^ second.keys())[0]!r}.")
    return [
        error(
            {
                name: one.lerp(second[name].to(one), alpha) if one.is_floating_point() else one
                for name, one in first.items()
            }
        )
        for alpha in (index / (points - 1) for index in range(points))
    ]


def instability(errors: Sequence[float]) -> float:
    """How far the highest error on a path lies above the mean of its ends.

    Args:
        errors: The errors along the path, as `errors_between` gives them.

    Reference:
        Frankle et al. 2020, [Linear Mode Connectivity and the Lottery Ticket
        Hypothesis](https://arxiv.org/abs/1912.05671).

    Examples:
        >>> from sparsetrain import analysis
        >>> analysis.instability([0.25, 1.0, 0.75])
        0.5
    """
    return max(errors) - (errors[0] + errors[-1]) / 2


class Instability:
    """A trunk trains to one step. Two copies go on from there, each in its own data order."""

    def __init__(self, bench: Workbench, method: Method, settings: InstabilitySettings) -> None:
        if not (method.is_dense or method.is_one_shot):
            raise UsageError(
                "Both copies need the same masks throughout. Choose method=dense, one that prunes "
                "at the start, such as static or snip, or a ticket with start.run."
            )
        check_can_start(bench, method)
        self._bench, self._method, self._settings = bench, bench.starting(method), settings
        self._total = bench.timeline.total_steps or 0
        self._at = bench.timeline.steps(settings.at, "instability.at")
        if self._at >= self._total:
            raise UsageError(
                f"instability.at={settings.at} is step {self._at:,}, which leaves nothing of a run "
                f"of {self._total:,} steps for the copies."
            )

    def stage_lengths(self) -> dict[str, int]:
        return {TRUNK: self._at, **dict.fromkeys((_FIRST, _SECOND), self._total - self._at)}

    def first_trainer(self) -> Trainer:
        # The copies go on from the trained weights themselves, not from an average of them.
        bench = self._bench.with_settings(weight_average=None, average_start=0)
        return bench.trainer(bench.initial_model(), self._method, stop=self._at)

    def steps(self, runner: StageRunner) -> Iterator[None]:
        trunk = yield from runner.run(Stage(TRUNK, control=TRUNK), self.first_trainer)
        first = Stage(_FIRST, parent=trunk)
        second = replace(first, name=_SECOND, control="copy", measure=partial(self._path, runner))
        for stage, data_seed in zip((first, second), self._settings.data_seeds, strict=True):
            yield from runner.run(stage, partial(self._copy, runner, data_seed))

    def _copy(self, runner: StageRunner, data_seed: int) -> Trainer:
        bench = self._bench.with_settings(
            data_seed=derive_seed(self._bench.seed, "copy", data_seed)
        )
        masks = {name: m for name, m in runner.load(TRUNK, "masks").items() if not m.all()}
        model = bench.model_with(runner.load(TRUNK, "weights"))
        return bench.trainer(model, methods.fixed(masks), round=1, start=self._at)

    def _path(self, runner: StageRunner, trainer: Trainer) -> Result:
        train = trainer.data.train
        assert train is not None
        order = torch.randperm(len(train), generator=seeded_generator(0, "instability"))
        sample = train.subset(order[: self._settings.train_examples].sort().values)
        model = trainer.result()
        second = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
        first = runner.load(_FIRST, "weights")

        def error(weights: Weights, on: str) -> float:
            load_weights(model, weights)
            trainer.settle_batch_norm(model)
            split = sample if on == "train" else trainer.data.test
            leading = trainer.task.measures[0]
            scores = trainer.evaluate_on(model, split).scores
            if leading.key not in scores:
                raise UsageError(
                    f"The {leading.label} is not finite at a point between the two copies, so "
                    "their instability is not a number. Part them later, with instability.at."
                )
            return leading.error(scores[leading.key])

        paths = {
            on: errors_between(first, second, partial(error, on=on), self._settings.points)
            for on in ("test", "train")
        }
        batch_norm = "reestimated" if trainer.settings.bn_batches else "interpolated"
        return {
            **{f"{on}_instability": instability(errors) for on, errors in paths.items()},
            "interpolation": {
                "batch_norm": batch_norm,
                **{f"{on}_error": paths[on] for on in paths},
            },
        }
