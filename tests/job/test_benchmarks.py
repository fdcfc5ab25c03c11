"""Zero-shot scores, on a task in local files, against log-likelihoods worked out here."""

import json
import math
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import sparsetrain as st
from sparsetrain import analysis, runs, sweep
from sparsetrain.base import ranks
from sparsetrain.config.consent import needing_consent
from sparsetrain.data.texts.tokenizing import Pretrained
from sparsetrain.job.benchmarks import harness
from sparsetrain.records.wandb_mirror import WandbMirror
from sparsetrain.run import main
from sparsetrain.training.trainer import Trainer
from tests.support.hub_folders import WORDS, saved_gpt2

TEXT = ("data=text", "data.train=words.txt", "data.length=8", "model=hf", "model.name=gpt2")
RUN = ("+exp=train", *TEXT, "train.steps=1", "wandb.mode=disabled", "device=cpu")
PRUNED = ("method=magnitude", "method.sparsity=0.3")
TOY = ("benchmarks.tasks=[toy]", "benchmarks.include_path=tasks")


def words(count, draw):
    return " ".join(draw.choices(WORDS[2:], k=count))


def write_task(name="toy", **changes):
    Path("tasks").mkdir(exist_ok=True)
    files = {"data_files": {"test": str(Path("toy.jsonl").resolve())}}
    task = {
        **{"task": name, "dataset_path": "json", "test_split": "test"},
        "dataset_kwargs": files | {"cache_dir": str(Path("datasets").resolve())},
        **{"output_type": "multiple_choice", "doc_to_text": "question"},
        **{"doc_to_choice": "choices", "doc_to_target": "answer", "num_fewshot": 2},
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        "metadata": {"version": 3.0},
    }
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(task | changes))


@pytest.fixture(autouse=True)
def examples():
    draw = random.Random(0)
    found = [
        {"question": words(3, draw), "choices": [words(2, draw) for _ in "abc"], "answer": n % 3}
        for n in range(21)
    ]
    Path("toy.jsonl").write_text("\n".join(map(json.dumps, found)))
    Path("words.txt").write_text(words(400, draw))
    write_task()
    saved_gpt2()
    return found


@torch.no_grad()
def accuracies(model, examples):
    """The share of right answers by log-likelihood, and by that for each character."""
    right = np.zeros(2)
    for example in examples:
        likelihoods = []
        for choice in example["choices"]:
            tokens = torch.tensor(
                [WORDS.index(w) for w in f"{example['question']} {choice}".split()]
            )
            chances = model(tokens[None]).logits[0, 2:-1].log_softmax(-1)
            likelihoods.append(float(chances.gather(1, tokens[3:, None]).sum()))
        normed = np.divide(likelihoods, list(map(len, example["choices"])))
        right += np.argmax([likelihoods, normed], 1) == example["answer"]
    return pytest.approx(list(right / len(examples)))


def scores(result):
    return [result["test_toy_acc"], result["test_toy_acc_norm"]]


def finished(*arguments, out="out"):
    assert not main([*arguments, f"out={out}"])
    return analysis.load_runs(out)[0]


def likelihoods(model, *pairs):
    requests = [SimpleNamespace(args=pair, doc_id=n) for n, pair in enumerate(pairs)]
    with harness.language_model(model, Pretrained("gpt2"), False, 2, "fp32") as answering:
        return [likelihood for likelihood, _ in answering.loglikelihood(requests)]


def test_equal_logits_give_n_tokens_a_log_likelihood_of_minus_n_ln_v():
    model = saved_gpt2().train()
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    found = likelihoods(model, ("good", " film"), ("not so", " very good plot"), ("", "bad"))
    assert found == pytest.approx([-n * math.log(len(WORDS)) for n in (1, 3, 1)])
    assert model.training
    assert not model.lm_head.weight.any()  # lm-eval would have tied it to the embedding.


def test_masked_and_baked_models_agree_and_the_generators_are_left_alone():
    model, pair = saved_gpt2(), ("good film", " not so bad")
    dense = likelihoods(model, pair)
    st.sparsify(model, None, st.methods.magnitude(0.5))
    assert likelihoods(model, pair) == likelihoods(st.bake(model), pair) != dense

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, task = states(), harness.load_benchmarks(("toy",), None, "tasks")["toy"]
    with harness.language_model(model, Pretrained("gpt2"), False, 2, "fp32") as answering:
        assert task.scores(answering)
        with torch.no_grad():
            model.transformer.ln_f.bias.fill_(math.nan)
        assert not task.scores(answering)
    assert states() == before


def test_each_stage_of_a_lottery_is_scored_and_trains_as_it_would_have(examples, monkeypatch):
    sent = []
    monkeypatch.setattr(WandbMirror, "log", lambda _, number, row: sent.append((number, row)))
    lottery = ("+exp=lottery", *RUN[1:], "lottery.rounds=1", "lottery.controls=[]")
    run = finished(*lottery, *TOY)
    assert sent == list(enumerate(run.rows()))
    plain = finished(*lottery, out="plain")
    for stage, result in run.stages.items():
        assert (
            scores(result) == scores(run.rows(stage)[-1]) == accuracies(run.model(stage), examples)
        )
        assert result["test_loss"] == plain.stages[stage]["test_loss"]
    protocol = result["benchmarks"]["toy"]
    assert (protocol["version"], protocol["limit"], protocol["examples"]) == ("3.0", None, 21)
    assert protocol["lm_eval"] == harness.lm_eval().__version__
    assert "toy acc_norm" in Path("out/report.html").read_text()


def test_a_finished_run_gains_scores_without_training_and_keeps_them(examples, monkeypatch, capsys):
    model = finished(*RUN, *PRUNED).model()
    monkeypatch.delattr(Trainer, "steps")
    run = finished(*RUN, *PRUNED, *TOY, "benchmarks.limit=7")
    assert scores(run.result()) == scores(run.rows()[-1]) == accuracies(model, examples[:7])
    run = finished(*RUN, *PRUNED, *TOY)
    assert scores(run.result()) == accuracies(model, examples)
    monkeypatch.delattr(harness, "language_model")
    for more in (TOY, ()):
        again = finished(*RUN, *PRUNED, *more)
        assert (again.result(), again.measures) == (run.result(), run.measures)
    capsys.readouterr()
    monkeypatch.setenv("COLUMNS", "300")
    assert not runs.main(["out"])
    assert "test toy acc" in capsys.readouterr().out


def test_a_continued_run_is_scored_with_its_parents_tokenizer_and_a_limit_of_all(examples):
    finished(*RUN, out="parent")
    other = json.loads(Path("gpt2/tokenizer.json").read_text())
    other["model"]["vocab"] |= dict(zip(WORDS[2:], range(len(WORDS) - 1, 1, -1), strict=True))
    Path("gpt2/tokenizer.json").write_text(json.dumps(other))
    run = finished(*RUN, *TOY, "start.run=parent", "benchmarks.limit=1.0")
    assert scores(run.result()) == accuracies(run.model(), examples)
    assert run.result()["benchmarks"]["toy"]["examples"] == len(examples)


def test_the_digest_follows_how_answers_are_marked_and_averaged():
    def digest(weight_by_size=True, **changes):
        write_task(**changes)
        mean = {"metric": "acc", "weight_by_size": weight_by_size}
        group = {"group": "all", "task": ["toy"], "aggregate_metric_list": [mean]}
        Path("tasks/all.yaml").write_text(yaml.safe_dump(group))
        return harness.load_benchmarks(("all",), 2, "tasks")["all"].protocol["digest"]

    median = [{"metric": "acc", "aggregation": "median", "higher_is_better": True}]
    others = [digest(doc_to_target="{{2 - answer}}"), digest(metric_list=median), digest(False)]
    assert len({digest(), digest(), *others}) == 4


def test_a_finished_sweep_gains_scores_and_other_protocols_are_not_averaged():
    grid = [*RUN, "seed=0,1", "out=sweep", "launcher=basic"]
    assert not sweep.main(grid)
    assert not sweep.main([*grid, *TOY])
    both = analysis.load_runs("sweep")
    (group,) = analysis.group_runs(both)
    assert group.stat("test_toy_acc").count == 2
    assert "test toy acc" in Path("sweep/report.html").read_text()
    finished(*RUN, *TOY, "seed=1", "benchmarks.limit=5", out=group.runs[1].path)
    with pytest.warns(UserWarning, match="different versions of the benchmark toy"):
        groups = analysis.group_runs(analysis.load_runs("sweep"))
    labels = [group.settings["benchmark.toy"].partition(",")[0] for group in groups]
    assert labels == ["21 examples", "5 examples under a limit of 5"]


def test_groups_generation_and_edited_examples():
    write_task(
        "2-words",
        output_type="generate_until",
        doc_to_target="{{choices[0]}}",
        doc_to_choice=None,
        metric_list=[{"metric": "exact_match"}],
        generation_kwargs={"until": ["\n"], "max_gen_toks": 2},
    )
    group = {"group": "all", "task": ["toy"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/all.yaml").write_text(yaml.safe_dump(group | {"metadata": {"version": 2}}))
    tasks = harness.load_benchmarks(("all", "2-words"), 2, "tasks")
    with harness.language_model(saved_gpt2(), Pretrained("gpt2"), False, 2, "fp32") as answering:
        found = [list(task.scores(answering)) for task in tasks.values()]
    assert found == [["test_all_acc"], ["test_task_2_words_exact_match"]]
    Path("toy.jsonl").write_text(
        Path("toy.jsonl").read_text().replace('"answer": 0', '"answer": 1')
    )
    edited = harness.load_benchmarks(("all",), 2, "tasks")["all"]
    assert edited.protocol["digest"] != tasks["all"].protocol["digest"]


def test_ranks_share_the_examples(monkeypatch):
    model, pairs = saved_gpt2(), [("good", f" {word}") for word in WORDS[2:7]]
    alone, shares = likelihoods(model, *pairs), {0: [(0.0, False)] * 3}
    monkeypatch.setattr(ranks, "world_size", lambda: 2)

    def gathered(own):
        shares[ranks.rank()] = own
        return [shares[0], shares[1]]

    monkeypatch.setattr(ranks, "gathered", gathered)
    for rank in (1, 0):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        found = likelihoods(model, *pairs)
    assert (found, len(shares[0]), len(shares[1])) == (pytest.approx(alone), 3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["benchmarks.tasks=[tyo]"], "lm-eval has no task 'tyo'. Did you mean 'toy'?"),
        (["benchmarks.tasks=[absent]"], "The benchmark absent cannot be loaded."),
        (["benchmarks.tasks=[broken]"], "The benchmark broken cannot be loaded."),
        (["benchmarks.tasks=[unsafe]"], "would run code that the model writes"),
        (["benchmarks.tasks=[to_y,to-y]"], "would both be recorded as test_to_y_acc"),
        (["+exp=curve"], "would score only the dense network"),
        (["benchmarks.tasks=[]"], "benchmarks.include_path does nothing without benchmarks.tasks"),
        (["benchmarks.include_path=none"], "is no folder"),
        (["benchmarks.limit=2.5"], "a count of examples or a fraction"),
        (["data.tokenizer=bytes"], "reads bytes or characters"),
        (["model=gpt"], "needs a language model of transformers"),
        (["data=labelled_text", "data.train=a.csv"], "needs a model that predicts the next token"),
        ([], 'pip install ".[benchmarks]"'),
    ],
)
def test_a_mistake_is_refused_before_training(arguments, message, capsys, monkeypatch):
    write_task("absent", dataset_kwargs={"data_files": {"test": "absent.jsonl"}})
    write_task("broken", doc_to_text="{{no_such_column}}")
    write_task("to_y")
    write_task("to-y")
    write_task("unsafe", unsafe_code=True)
    Path("a.csv").write_text(
        "text,label\n" + "".join(f"{w} film,{len(w) % 2}\n" for w in WORDS[2:9] * 2)
    )
    # Listing lm-eval's own tasks is slow.
    manager = harness.lm_eval("tasks").TaskManager
    monkeypatch.setattr(manager.__init__, "__defaults__", (None, None, False, None))
    if not arguments:
        monkeypatch.setitem(sys.modules, "lm_eval", None)
    chosen = {word.partition("=")[0]: word for word in (*RUN, *TOY, *arguments)}
    if "model=gpt" in arguments:
        del chosen["model.name"]
    assert main([*chosen.values(), "out=out"])
    assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("out").exists()


def test_another_persons_task_folder_needs_consent():
    section = {"tasks": ["ai2_arc", "a.b"], "limit": 5, "include_path": None}
    assert not needing_consent({"benchmarks": section})
    asked = needing_consent({"benchmarks": section | {"include_path": "tasks"}})
    assert asked == [("benchmarks.include_path", "tasks")]
