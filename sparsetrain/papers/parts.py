"""Choosing some of a paper's claims and seeds, and finding the stages that those need."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparsetrain.config.composing import Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments.kinds import experiment_of
from sparsetrain.experiments.lottery import LotterySettings, stage_name
from sparsetrain.papers.claims import FOLDER, Claim, Paper, describe_stage
from sparsetrain.papers.overrides import describe_job
from sparsetrain.papers.record import listed
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.planning import PlannedJob

_WHOLE_NUMBERS = re.compile(r"\s*\d{1,18}\s*(,\s*\d{1,18}\s*)*", re.ASCII)


@dataclass(frozen=True)
class Part:
    """With no claims, it has every stage, also those that no claim reads. With no seeds, all."""

    claims: Sequence[Claim] = ()
    seeds: Collection[int] = ()

    def stages_of(self, job: Mapping[str, Any], stages: Iterable[str]) -> list[str]:
        """Those of a job's stages whose results are wanted. `job` is from `describe_job`."""
        if self.seeds and job["seed"] not in self.seeds:
            return []
        return [
            stage
            for stage in stages
            if not self.claims or any(c.needs(describe_stage(job, stage)) for c in self.claims)
        ]

    def check_is_in(self, jobs: Sequence[PlannedJob]) -> None:
        """Refuse seeds that the sweep lacks, and claims for which nothing would run."""
        described = [(describe_job(job.overrides, job.config["seed"]), job.stages) for job in jobs]
        self.check_seeds({job["seed"] for job, _ in described})
        for claim in self.claims:
            if not any(replace(self, claims=[claim]).stages_of(*job) for job in described):
                raise UsageError(
                    f"With these overrides and seeds, the sweep has no stage for the claim "
                    f"{claim.text!r}. Choose another, or leave them out."
                )

    def check_seeds(self, known: Collection[int]) -> None:
        if others := set(self.seeds).difference(known):
            raise UsageError(
                f"This sweep has no {listed('seed', others)}, only {listed('seed', known)}. A "
                "paper's seeds are fixed, so that none is picked for its result. Others run with "
                "seed=, and make no reproduction."
            )


def choose_part(
    name: str,
    paper: Paper,
    overrides: Sequence[str],
    claims: Sequence[str],
    seeds: Sequence[str],
    composer: Composer,
) -> tuple[Part, list[str]]:
    """Read `--claims` and `--seeds`. Returns the part, and the overrides of the whole sweep.

    A `seed=` that names only seeds of the paper's means the same as `--seeds`.
    """
    chosen = [claim for text in claims for claim in _claims_named(text, paper)]
    for text in seeds:
        if not _WHOLE_NUMBERS.fullmatch(text):
            raise UsageError(f"--seeds takes whole numbers, such as 0,1, and not {text!r}.")
    numbers = {int(word) for text in seeds for word in text.split(",")}
    others = [word for word in overrides if key_of(word) != "seed"]
    if len(others) < len(overrides):
        typed, own = (_seeds_in(name, words, composer) for words in (overrides, others))
        if typed <= own:
            if numbers:
                raise UsageError("Choose among the paper's seeds with --seeds or seed=, not both.")
            return Part(chosen, [int(seed) for seed in typed]), others
    return Part(chosen, numbers), list(overrides)


def narrowed(job: PlannedJob, stages: Collection[str]) -> PlannedJob:
    """The job that goes only as far as it must for these stages. It has the same folder."""
    if (smaller := smallest_lottery(job.config, stages)) is None:
        return job
    if (names := list(smaller.stage_names())) == list(job.stages):
        return job
    keys = {key: getattr(smaller, key) for key in ("rounds", "controls", "control_rounds")}
    config = {**job.config, "lottery": job.config["lottery"] | keys}
    return replace(job, config=config, stages={name: job.stages[name] for name in names})


def smallest_lottery(config: Mapping[str, Any], stages: Collection[str]) -> LotterySettings | None:
    """The fewest rounds and controls that give these stages. Other experiments only run whole."""
    if not isinstance(whole := experiment_of(config), LotterySettings):
        return None
    wanted = [
        (round, control)
        for round in range(whole.rounds + 1)
        for control in (None, *whole.controls_in(round))
        if stage_name(round, control) in stages
    ]
    return replace(
        whole,
        rounds=max(round for round, _ in wanted),
        controls=[control for control in whole.controls if any(control == c for _, c in wanted)],
        control_rounds=sorted({round for round, control in wanted if control}) or None,
    )


def _claims_named(text: str, paper: Paper) -> list[Claim]:
    if not paper.claims:
        raise UsageError("This paper has no claims to choose from. Leave out --claims.")
    if named := [claim for claim in paper.claims if claim.text.casefold() == text.casefold()]:
        return named
    choices = f"Give numbers from 1 to {len(paper.claims)}, such as --list shows."
    if not _WHOLE_NUMBERS.fullmatch(text):
        nearest = suggest(text, [claim.text for claim in paper.claims])
        raise UsageError(f"There is no claim {text!r}. {choices} {nearest}")
    numbers = [int(word) for word in text.split(",")]
    if wrong := {number for number in numbers if not 1 <= number <= len(paper.claims)}:
        raise UsageError(f"There is no {listed('claim', wrong)}. {choices}")
    return [paper.claims[number - 1] for number in numbers]


def _seeds_in(name: str, overrides: Sequence[str], composer: Composer) -> set[str]:
    """The seeds of a sweep's jobs, as text, since a typed one has not been checked yet."""
    seeds = set()
    for job in make_grid([f"+sweep={FOLDER}{name}", *overrides], composer).jobs:
        typed = [word.partition("=")[2] for word in job if key_of(word) == "seed"]
        seeds.add(typed[-1] if typed else str(composer.compose(job)["seed"]))
    return seeds
