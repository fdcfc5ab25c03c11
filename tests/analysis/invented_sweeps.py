"""A folder `runs` of made-up seeds, and the report on it."""

from pathlib import Path

from sparsetrain import report
from tests.support.invented_runs import invent, invent_unfinished, method

FORMATS = ("by_sparsity.md", "by_sparsity.tex", "by_sparsity.csv", "results.md", "results.tex")


def invent_seeds(name, changes, outcomes, sparsity=0.9, **result):
    """Each outcome is an accuracy in percent, on both splits, or what became of that seed."""
    for seed, outcome in enumerate(outcomes):
        path = f"runs/{len(list(Path().glob('runs/*')))}"
        own = (method(name, sparsity) if sparsity else {}) | changes
        if isinstance(outcome, str):
            invent_unfinished(path, seed, own, None if outcome == "stopped" else outcome)
        elif outcome is not None:
            scores = dict.fromkeys(("test_accuracy", "validation_accuracy"), outcome / 100)
            invent(path, seed, own, **{"sparsity": sparsity} | scores | result)


def written(*options):
    assert report.main(["runs", *options]) == 0
    return Path("runs/report/by_sparsity.md").read_text()


def is_everywhere(text):
    paths = [*(Path("runs/report", name) for name in FORMATS), Path("runs/report/results.csv")]
    return all(text in path.read_text() for path in (*paths, Path("runs/report.html")))
