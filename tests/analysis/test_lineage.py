"""Nothing is averaged, ranked or paired across different data, starting points or code."""

import random
from pathlib import Path

import pytest

from sparsetrain import UsageError, analysis, report
from sparsetrain.analysis import load_report
from sparsetrain.cli.table_formats import as_markdown
from tests.support import QUICK, run
from tests.support.invented_runs import invent, method
from tests.support.run_files import sheet

pytestmark = pytest.mark.filterwarnings("ignore:These runs were made with different versions")


def sources(**fields):
    usual = {"code": {}, "inherited_code": {}, "data": None, "own_code": {}, "version": "0.2.0"}
    return {"sources": usual | fields}


def start(path, experiment, checksum="c", seed=None):
    origin = {"experiment": experiment, "stage": "train", "seed": seed, "masked": False}
    return {"start.run": path, "inputs.start": origin | {"checksum": checksum}}


def teacher(path, experiment):
    origin = {"model": "net", "experiment": experiment, "stage": "train", "seed": None}
    return {"distill.teacher": path, "inputs.teacher": origin | {"checksum": "c"}}


#: For each way to differ: the changes to a config for version `v`, and the label that shows it.
WAYS = {
    "edited file": (lambda v: {"inputs.data": v}, "inputs.data={}"),
    "other file": (lambda v: {"inputs.data": v + "1", "data.root": v}, "data.root={}"),
    "streamed": (lambda v: sources(data=v), "data.contents={}"),
    "start": (lambda v: start(v, v + "1"), "start.run={}"),
    "replaced start": (lambda v: start("same", v), "inputs.start.experiment={}"),
    "redone start": (lambda v: start("same", "e", v, seed=0), "inputs.start.checksum={}"),
    "weights": (lambda v: {"model.weights": v, "inputs.weights": v + "1"}, "model.weights={}"),
    "teacher": (lambda v: teacher(v, v + "1"), "distill.teacher={}"),
    "images": (lambda v: {"inputs.preprocessing": {"size": v}}, "inputs.preprocessing.size={}"),
    "model": (lambda v: {"model._target_": f"{v}.net"}, "model._target_={}.net"),
    "task": (lambda v: {"task._target_": f"{v}.Task"}, "task._target_={}.Task"),
    "code": (lambda v: sources(code={"my.py": v}), "code.my.py={}"),
    "our code": (lambda v: sources(own_code={"sparsetrain/x": v}), "code.sparsetrain/x={}"),
    "source's code": (lambda v: sources(inherited_code={"my.py": v}), "start_code.my.py={}"),
}


def invent_at(name, accuracy, changes, sparsity=0.9, seeds=(0, 1)):
    for seed in seeds:
        path = f"runs/{len(list(Path().glob('runs/*')))}"
        scores = {"test_accuracy": accuracy, "validation_accuracy": accuracy}
        invent(path, seed, method(name, sparsity) | changes, sparsity=sparsity, **scores)


def paper_table(**options):
    return as_markdown(load_report("runs", **options).by_sparsity).replace("\\", "")


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_two_methods_that_differ_so_are_labelled_and_neither_ranked_nor_paired(way):
    changes, label = WAYS[way]
    invent_at("static", 0.6, changes("old"))
    invent_at("set", 0.8, changes("new"))
    table = paper_table()
    assert "**" not in table
    assert "are not ranked against each other" in table
    assert f"| Static, {label.format('old')} | 60.00" in table
    assert f"| SET, {label.format('new')} | 80.00" in table
    with pytest.raises(UsageError, match="no baseline method=static that fits"):
        load_report("runs", baseline="static")
    with pytest.raises(UsageError, match="nothing to select"):
        load_report("runs", over="method")

    invent_at("static", 0.7, changes("new"))  # Now SET has a rival and a baseline.
    assert paper_table().count("**") == 2
    assert "**80.00" in paper_table()
    rows = load_report("runs", baseline="static").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([0.1])


@pytest.mark.parametrize("way", WAYS)
def test_seeds_and_sparsities_that_differ_so_make_no_mean_and_no_line(way):
    changes = WAYS[way][0]
    invent_at("set", 0.8, changes("old"), seeds=[0])
    invent_at("set", 0.6, changes("new"), seeds=[1])
    assert [len(group.runs) for group in load_report("runs").groups] == [1, 1]
    invent_at("set", 0.5, changes("third"), sparsity=0.99)
    assert len({group.line for group in load_report("runs").groups}) == 3


@pytest.mark.parametrize("way", ["edited file", "streamed", "start", "code"])
def test_a_paired_difference_refuses_them_even_from_separate_groupings(way):
    for name, version in {"static": "old", "set": "new"}.items():
        invent(name, 0, method(name, 0.9) | WAYS[way][0](version))
    (first,), (second,) = (analysis.group_runs(analysis.load_runs(p)) for p in ("set", "static"))
    with pytest.raises(UsageError, match=r"differ in their (data|starting point|code)"):
        analysis.paired_difference(first, second, "test_accuracy")


@pytest.mark.parametrize(
    ("way", "key"),
    [("start", "start.run"), ("weights", "model.weights"), ("teacher", "distill.teacher")],
)
def test_what_the_user_names_may_differ(way, key):
    for version, accuracy in {"old": 0.6, "new": 0.75}.items():
        invent_at("set", accuracy, WAYS[way][0](version))
    rows = load_report("runs", baseline=f"{key}=old").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([0.15])
    assert [group.chosen for group in load_report("runs", over=key).groups] == [{key: "new"}]
    new, old = load_report("runs").groups
    assert analysis.paired_difference(new, old, "test_accuracy", varied=key).count == 2


def test_the_data_may_not_differ_even_if_the_user_names_it():
    for held_out in (0.1, 0.2):
        invent_at("set", 0.5, {"data.validation": held_out, "inputs.data": str(held_out)})
    with pytest.raises(UsageError, match="rank scores on different data"):
        load_report("runs", over="data.validation")
    with pytest.raises(UsageError, match="The nearest differs in its data"):
        load_report("runs", baseline="data.validation=0.1")


def test_augmentation_is_no_other_data_and_nor_is_a_moved_file():
    for flip, accuracy in {True: 0.7, False: 0.6}.items():
        invent_at("set", accuracy, {"data.flip": flip, "data.root": f"copy {flip}"})
    assert "| SET, data.flip=true | **70.00" in paper_table()
    assert load_report("runs", over="data.flip").groups[0].chosen == {"data.flip": True}


def test_a_built_in_baseline_serves_every_version_of_a_users_method():
    invent_at("gmp", 0.5, sources())
    for version, accuracy in {"old": 0.6, "new": 0.7}.items():
        invent_at("mine", accuracy, sources(code={"my.py": version}))
    rows = load_report("runs", baseline="gmp").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([0.2, 0.1])
    assert "**70.00" in paper_table(where="code.my.py!=old")


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ({}, sources(own_code={"sparsetrain/x": "a"}), [2]),
        ({}, sources(code={"my.py": "a"}), [1, 1]),  # Nothing says that the first had this code.
        (sources(own_code={"x": "a"}, version="0.3.0"), sources(own_code={"x": "b"}), [2]),
        (sources(), sources(inherited_code={"sparsetrain/x": "a"}), [1, 1]),
        (sources(version=None), sources(inherited_code={"teacher.py": "a"}), [2]),
    ],
)
def test_what_was_not_recorded_or_came_with_a_release(first, second, counts):
    invent_at("set", 0.5, first, seeds=[0])
    invent_at("set", 0.5, second, seeds=[1])
    assert [len(group.runs) for group in load_report("runs").groups] == counts


def test_given_masks_are_named_and_each_meets_a_method_that_has_none():
    for name, accuracy in {"a.pt": 0.6, "b.pt": 0.7}.items():
        masks = {"method._target_": "sparsetrain.methods.fixed", "method.masks": name}
        invent_at("fixed", accuracy, masks | {"inputs.masks": name[0]})
    invent_at("static", 0.5, {})
    assert "| Fixed, method.masks=b.pt | 70.00" in paper_table()
    rows = load_report("runs", baseline="static").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([0.1, 0.2])


def test_classes_are_not_compared_with_a_dense_network_of_other_data():
    invent("runs/dense", 0, sources(data="old"), test_class_accuracy=[1.0, 1.0])
    changes = method("set", 0.5) | sources(data="new")
    invent("runs/set", 0, changes, sparsity=0.5, test_class_accuracy=[0.5, 0.5])
    assert report.main(["runs"]) == 0
    assert not Path("runs/report/classes.csv").exists()
    with pytest.raises(UsageError, match="different data"):
        analysis.class_accuracy_change(*reversed(load_report("runs").groups))


def test_labels_give_what_was_in_force_and_not_what_was_typed():
    invent("runs/a", 0, {"train.backend": "auto", "environment.backend": "sparse"})
    invent("runs/b", 1, {"train.backend": "sparse", "environment.backend": "sparse"})
    invent("runs/c", 2, {"environment.backend": "sparse", "environment.accumulate": [1, 2]})
    assert report.main(["runs"]) == 0
    rows = sheet("runs/report/results.csv")
    assert {r["train.accumulate"]: r["seeds"] for r in rows} == {"1": "2", "[1, 2]": "1"}
    assert "<td>train.backend</td><td>sparse</td>" in Path("runs/report.html").read_text()


@pytest.mark.slow
def test_real_runs_from_two_starting_points_stand_apart_and_meet_their_own_source():
    for name, lr, sparse in (("a", 0.05, "static"), ("b", 0.01, "set")):
        run(*QUICK, f"optim.lr={lr}", out=name)
        run(*QUICK, f"method={sparse}", f"start.run={name}", out=f"runs/{name}")
    table = paper_table()
    assert "**" not in table
    assert all(row in table for row in ("Static, start.run=a", "SET, start.run=b"))
    rows = load_report("a", "b", "runs", baseline="dense").frame("differences")
    assert rows["baseline"].tolist() == ["dense, optim.lr=0.01", "dense"]


@pytest.mark.parametrize("seed", range(5))
def test_a_cell_is_bold_just_if_it_is_the_best_of_several_with_its_lineage(seed):
    generator, rivals = random.Random(seed), {}
    ways = generator.sample(["edited file", "start", "teacher", "model", "code"], 2)
    accuracies = generator.sample(range(10, 99), 8)
    for number, accuracy in enumerate(accuracies):
        versions, sparsity = generator.choices("xy", k=2), generator.choice([0.5, 0.9])
        first, second = (WAYS[way][0](v) for way, v in zip(ways, versions, strict=True))
        invent_at(f"m{number}", accuracy / 100, first | second, sparsity, seeds=[0])
        rivals.setdefault((*versions, sparsity), []).append(accuracy)
    bold = sorted(float(text) for text in paper_table().split("**")[1::2])
    assert bold == sorted(max(own) for own in rivals.values() if len(own) > 1)
