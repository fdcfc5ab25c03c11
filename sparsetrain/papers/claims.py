"""A paper's claims, which stand in its sweep file, and their verdicts."""

import fnmatch
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from sparsetrain.base.measures import Measure, by_recorded_key, check_selects_fairly
from sparsetrain.base.stats import Stat
from sparsetrain.cli.table_formats import as_text
from sparsetrain.config.composing import Composer
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sweeps.grid import read_sweep_file

FOLDER = "papers/"
Values = Sequence[Mapping[str, Any]]
"""A row for each stage and seed: the job's overrides by key, and the stage's numbers."""
Selector = dict[str, str]
CLAIMABLE = (
    *("early_stop_step", "sparsity", "effective_sparsity", "ever_active"),
    *("test_instability", "train_instability", "inference_flops", "training_flops"),
    *("total_training_flops", "inference_flops_share", "training_flops_share"),
)
#: What a claim can say of one layer, from that layer's part of a stage's entry.
LAYER_MEASURES: dict[str, Callable[[Mapping[str, Any]], float]] = {
    "sparsity": lambda layer: 1 - layer["kept"] / layer["total"],
    "connected_units": lambda layer: layer["units"] - layer["dead_units"],
    "connected_inputs": lambda layer: layer["connected_inputs"],
}


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Claim(_Strict):
    """A number from the stage `of`, perhaps `minus` or `over` another's, for each seed."""

    text: str
    of: Selector
    minus: Selector | None = None
    over: Selector | None = None
    best: str | None = None
    """A measure, whose best mean chooses among the stages that a glob in `of` matches."""
    best_is_highest: bool = True
    """Filled in from the task's measure."""
    layer: str | None = None
    """The tensor that the measure is of, if it is not of the whole network."""
    published: float
    bound: Literal["within", "at_least", "at_most", "no_worse"] = "within"
    """`no_worse` means `at_least` if a higher measure is better, and otherwise `at_most`."""
    tolerance: pydantic.NonNegativeFloat
    measure: str | None
    source: str
    """The source, the tolerance and the measure may each be given once, for the whole paper."""
    finding: str | None = None
    """What the investigation of a miss found."""

    @property
    def key(self) -> str:
        """What the claimed number is called in a record's values."""
        return f"{self.layer}/{self.measure}" if self.layer else str(self.measure)

    @property
    def selectors(self) -> list[Selector]:
        return [selector for selector in (self.of, self.minus, self.over) if selector is not None]

    def needs(self, stage: Mapping[str, Any]) -> bool:
        """Whether the claim reads this stage, which is given as by `describe_stage`."""
        return any(_matches(stage, selector) for selector in self.selectors)

    def holds(self, ours: float) -> bool:
        excess = round(ours - self.published, 10)  # So that a value on the limit is inside it.
        return (self.bound == "at_most" or excess >= -self.tolerance) and (
            self.bound == "at_least" or excess <= self.tolerance
        )


class Untrained(_Strict):
    """What FLOPs need to know of the data."""

    input_shape: tuple[int, int, int]
    classes: int


class Paper(_Strict):
    """The `paper` section of a sweep file. The recipe is in `exp/papers/NAME.yaml`, and settings
    that only one method takes are in `recipe/exp/papers/NAME-METHOD.yaml`.
    """

    title: str
    cost: str
    notes: str | None = None
    """Text for the record's page, such as how the recipe departs from the authors'."""
    measure: str | None = None
    """What the claims and the figure go by: by default the task's leading measure, on test."""
    test_examples: int | None = None
    """The size of the real test set, so that a run on other data does not count."""
    latency_batch_size: pydantic.PositiveInt | None = None
    """If given, the record has the time that each run's last network takes for such a batch."""
    untrained: Untrained | None = None
    """If given, as in `{input_shape: [3, 224, 224], classes: 1000}`, nothing trains. FLOPs are
    counted from the masks and the schedule, and claims may name them as shares of dense:
    `inference_flops_share` and `training_flops_share`."""
    claims: list[Claim] = []

    def for_task(self, measures: Sequence[Measure]) -> "Paper":
        """Check the claims against a task's measures, and fill in the defaults from those."""
        known = by_recorded_key(measures)
        leading = next(iter(known))
        named = [
            (self.measure, list(known)),
            *((c.best, list(known)) for c in self.claims),
            *((c.measure, [*known, *CLAIMABLE]) for c in self.claims if not c.layer),
            *((c.measure or leading, list(LAYER_MEASURES)) for c in self.claims if c.layer),
        ]
        for key, choices in named:
            if key is not None and key not in choices:
                raise UsageError(f"There is no measure {key!r} here. {suggest(key, choices)}")
        claims = []
        for claim in self.claims:
            key, bound = claim.measure or leading, claim.bound
            if bound == "no_worse":
                if key not in known:
                    raise UsageError(f"{key} has no better side. Use at_least or at_most.")
                bound = "at_least" if known[key].higher_is_better else "at_most"
            if claim.best is not None:
                check_selects_fairly(claim.best)
            highest = claim.best is None or known[claim.best].higher_is_better
            filled = {"measure": key, "bound": bound, "best_is_highest": highest}
            claims.append(claim.model_copy(update=filled))
        return self.model_copy(update={"measure": self.measure or leading, "claims": claims})


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    ours: Stat | None
    chosen: str | None = None
    """The stage that `claim.best` chose."""
    lacking_seeds: Sequence[int] = ()
    """The seeds that have no such number, as when it was not finite. The rest may be the lucky."""
    open_seeds: Sequence[int] = ()
    """The seeds for which a stage that the claim needs has yet to run."""

    @property
    def is_judged(self) -> bool:
        return self.ours is not None and not self.lacking_seeds and not self.open_seeds

    @property
    def held(self) -> bool:
        return self.ours is not None and self.is_judged and self.claim.holds(self.ours.mean)


def paper_names(composer: Composer) -> list[str]:
    return [n.removeprefix(FOLDER) for n in composer.options("sweep") if n.startswith(FOLDER)]


def load_paper(name: str, composer: Composer) -> Paper:
    if name not in (names := paper_names(composer)):
        raise UsageError(f"There is no paper {name!r}. {suggest(name, names)}")
    section = read_sweep_file(FOLDER + name, composer).get("paper")
    if not isinstance(section, dict):
        raise UsageError(f"sweep/{FOLDER}{name}.yaml has no paper section.")
    shared = {key: section.pop(key) for key in ("source", "tolerance") if key in section}
    shared["measure"] = section.get("measure")
    if isinstance(claims := section.get("claims"), list):
        section["claims"] = [shared | c if isinstance(c, dict) else c for c in claims]
    try:
        paper = Paper.model_validate(section)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("paper", *first["loc"])))
        raise UsageError(f"In sweep/{FOLDER}{name}.yaml, {place}: {first['msg']}.") from None
    for claim in paper.claims:
        if claim.minus and claim.over:
            raise UsageError(f"The claim {claim.text!r} has both minus and over. Give one of them.")
    return paper


def describe_stage(job: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """What a selector can match: the job's overrides by key, and the stage's name."""
    return {**job, "stage": stage}


def check_selectors(paper: Paper, stages: Values) -> None:
    for claim in paper.claims:
        for selector in claim.selectors:
            if not (rows := _matching(selector, stages)):
                raise UsageError(
                    f"The claim {claim.text!r} names no stage of the sweep: {selector}"
                )
            if claim.best and selector is claim.of:
                selector = selector | {"stage": rows[0]["stage"]}
            _by_seed(claim, selector, stages)


def judge(claim: Claim, values: Values, remaining: Values = ()) -> Verdict:
    """Judge by the seeds that need none of the `remaining` stages."""
    open_seeds = sorted({stage["seed"] for stage in remaining if claim.needs(stage)})
    values = [row for row in values if row["seed"] not in open_seeds]

    def measured(selector: Selector) -> dict[int, float]:
        rows = _by_seed(claim, selector, values)
        return {seed: row[claim.key] for seed, row in rows.items() if claim.key in row}

    chosen = _best_stage(claim, values)
    ours = measured(claim.of if chosen is None else claim.of | {"stage": chosen})
    if (other := claim.minus or claim.over) is not None:
        theirs, combine = measured(other), operator.sub if claim.minus else operator.truediv
        ours = {seed: combine(ours[seed], theirs[seed]) for seed in ours if seed in theirs}
    lacking = sorted(_seeds_of(claim.of, values) - ours.keys())
    mean = Stat.of(list(ours.values())) if ours else None
    return Verdict(claim, mean, chosen, lacking, open_seeds)


def _seeds_of(selector: Selector, values: Values) -> set[int]:
    """The seeds of the jobs that a selector names, whichever stages those reached."""
    jobs = {key: written for key, written in selector.items() if key != "stage"}
    return {row["seed"] for row in _matching(jobs, values)}


def _best_stage(claim: Claim, values: Values) -> str | None:
    if claim.best is None:
        return None
    scores: dict[str, list[float]] = {}
    for row in _matching(claim.of, values):
        own = scores.setdefault(row["stage"], [])
        own += [row[claim.best]] if claim.best in row else []
    if scores and not any(scores.values()):
        raise UsageError(f"The claim {claim.text!r} needs {claim.best}. Set data.validation.")
    most = max(map(len, scores.values()), default=0)  # A stage with fewer seeds could win by luck.
    whole = [stage for stage, own in scores.items() if len(own) == most]
    choose = max if claim.best_is_highest else min
    return choose(whole, key=lambda stage: statistics.fmean(scores[stage]), default=None)


def _matching(selector: Selector, values: Values) -> list[Mapping[str, Any]]:
    return [row for row in values if _matches(row, selector)]


def _matches(row: Mapping[str, Any], selector: Selector) -> bool:
    return all(
        fnmatch.fnmatchcase(row[key], written) if key == "stage" else _same(row.get(key), written)
        for key, written in selector.items()
    )


def _by_seed(claim: Claim, selector: Selector, values: Values) -> dict[int, Mapping[str, Any]]:
    rows = _matching(selector, values)
    by_seed = {row["seed"]: row for row in rows}
    if len(by_seed) < len(rows):
        raise UsageError(f"The claim {claim.text!r} matches several stages of one seed.")
    return by_seed


def _same(value: Any, written: str) -> bool:
    try:
        return float(value) == float(written)
    except (TypeError, ValueError):
        return as_text(value) == written
