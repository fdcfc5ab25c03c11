"""A paper's claims, which stand in its sweep file, and their verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from sparsetrain.analysis.groups import Stat
from sparsetrain.config.composing import Composer
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sweeps.grid import read_sweep_file

FOLDER = "papers/"
Values = Sequence[Mapping[str, Any]]
"""A row for each stage and seed: the job's overrides by key, and the stage's numbers."""
Selector = dict[str, str]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Claim(_Strict):
    """A number from the stage `of`, perhaps `minus` or `over` another's, for each seed."""

    text: str
    of: Selector
    minus: Selector | None = None
    over: Selector | None = None
    published: float
    bound: Literal["within", "at_least", "at_most"] = "within"
    # By default, the paper's.
    tolerance: pydantic.NonNegativeFloat
    measure: str
    source: str
    finding: str | None = None
    """What the investigation of a miss found."""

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
    title: str
    cost: str
    notes: str | None = None
    measure: str = "test_accuracy"
    test_examples: int | None = None
    """Guards against a stand-in for the data."""
    untrained: Untrained | None = None
    claims: list[Claim] = []


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    ours: Stat | None

    @property
    def held(self) -> bool:
        return self.ours is not None and self.claim.holds(self.ours.mean)


def paper_names(composer: Composer) -> list[str]:
    return [n.removeprefix(FOLDER) for n in composer.options("sweep") if n.startswith(FOLDER)]


def load_paper(name: str, composer: Composer) -> Paper:
    if name not in (names := paper_names(composer)):
        raise UsageError(f"There is no paper {name!r}. {suggest(name, names)}")
    section = read_sweep_file(FOLDER + name, composer).get("paper")
    if not isinstance(section, dict):
        raise UsageError(f"sweep/{FOLDER}{name}.yaml has no paper section.")
    shared = {key: section.pop(key) for key in ("source", "tolerance") if key in section}
    shared["measure"] = section.get("measure", "test_accuracy")
    if isinstance(claims := section.get("claims"), list):
        section["claims"] = [shared | each if isinstance(each, dict) else each for each in claims]
    try:
        paper = Paper.model_validate(section)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("paper", *first["loc"])))
        raise UsageError(f"In sweep/{FOLDER}{name}.yaml, {place}: {first['msg']}.") from None
    for claim in (each for each in paper.claims if each.minus and each.over):
        raise UsageError(f"The claim {claim.text!r} has both minus and over. Give one of them.")
    return paper


def judge(claim: Claim, values: Values) -> Verdict:
    ours = selected(claim, claim.of, values)
    if (other := claim.minus or claim.over) is not None:
        theirs = selected(claim, other, values)
        ours = {
            seed: ours[seed] - theirs[seed] if claim.minus else ours[seed] / theirs[seed]
            for seed in ours
            if seed in theirs
        }
    return Verdict(claim, Stat.of(list(ours.values())) if ours else None)


def selected(claim: Claim, selector: Selector, values: Values) -> dict[int, float]:
    """The claim's measure by seed. A selector means the main line unless it names a control."""
    found = {}
    for row in values:
        wanted = {"control": None, **selector}
        if claim.measure in row and all(_same(row.get(k), v) for k, v in wanted.items()):
            if row["seed"] in found:
                raise UsageError(f"The claim {claim.text!r} matches several stages of one seed.")
            found[row["seed"]] = row[claim.measure]
    return found


def _same(first: Any, second: Any) -> bool:
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return bool(first == second)
