"""Finding lm-eval's tasks, and letting it question a model that it cannot alter."""

import functools
import hashlib
import inspect
import io
import json
import logging
import math
import numbers
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain.base import ranks
from sparsetrain.base.measures import Measure
from sparsetrain.base.out_of_memory import if_memory_runs_out, is_out_of_memory
from sparsetrain.base.seeds import seeded
from sparsetrain.data.texts.tables import silenced
from sparsetrain.data.texts.tokenizing import Pretrained
from sparsetrain.errors import UsageError, described, import_extra, suggest
from sparsetrain.records.benchmark_scores import Protocol

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: The metrics that are shares of the examples. Others, such as F1, have no one scale in lm-eval.
_SHARES = re.compile(r"acc(_\w+)?|exact_match")
#: What a stand-in for a model answers to each kind of request.
_STAND_IN_ANSWERS = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0}
#: The settings of a task that turn the same answers to the same requests into another score.
_MARKING_KEYS = ("doc_to_target", "process_results", "filter_list", "metric_list")


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A task, or a group of tasks that has scores of its own."""

    name: str
    tasks: Mapping[str, Any]
    """As lm-eval's `evaluate` takes them."""
    protocol: Protocol
    measures: Mapping[str, Measure]
    """By lm-eval's key for each, such as `acc,none`."""

    @if_memory_runs_out("That was in a benchmark. Lower benchmarks.batch_size.")
    def scores(self, model: "Answering") -> dict[str, float]:
        """The scores by their recorded keys. As in any evaluation, only finite ones are kept."""
        with _blaming(f"The stage is saved, but it cannot be scored on {self.name}."):
            found = _evaluated(model, self.tasks, self.protocol["limit"])["results"][self.name]
        values = {m.on("test").key: float(found.get(k, math.nan)) for k, m in self.measures.items()}
        # A model that has diverged would otherwise be given the share of the first answers.
        return {k: v for k, v in values.items() if math.isfinite(v) and model.was_finite}


def lm_eval(*module: str) -> Any:
    return import_extra(".".join(["lm_eval", *module]), "benchmarks", "benchmarks.tasks")


def load_benchmarks(
    names: tuple[str, ...], limit: float | None, include_path: str | None
) -> Mapping[str, Benchmark]:
    """Fetch these tasks, groups and tags, and go through their examples with no model."""
    # The jobs of a sweep ask for the same ones. Only a user's own files may change meanwhile.
    load = _built_in_benchmarks if include_path is None else _benchmarks
    return load(names, limit, include_path)


def _benchmarks(
    names: tuple[str, ...], limit: float | None, include_path: str | None
) -> Mapping[str, Benchmark]:
    found: dict[str, Benchmark] = {}
    with _contained():
        manager = _manager(names, include_path)
    for name in names:
        if name not in manager.all_tasks:
            raise UsageError(
                f"lm-eval has no task {name!r}. {suggest(name, manager.all_tasks)} For a task of "
                "your own, set benchmarks.include_path to the folder of its file."
            )
    for name in names:
        remedy = "Check its file, or that the Hugging Face hub or your cache of it has its data."
        with _blaming(f"The benchmark {name} cannot be loaded. {remedy}"), _contained():
            loaded = manager.load([name])
        group = loaded["groups"].get(name)
        parts = {own: {"tasks": {own: task}} for own, task in loaded["tasks"].items()}
        for own, tasks in ({name: loaded} if group and group.has_aggregation else parts).items():
            found[own] = _tried(own, tasks, limit)
    _check_keys_differ(found.values())
    return found


def _check_keys_differ(benchmarks: Iterable[Benchmark]) -> None:
    labels: dict[str, str] = {}
    for measure in (measure for own in benchmarks for measure in own.measures.values()):
        if (other := labels.setdefault(measure.key, measure.label)) != measure.label:
            raise UsageError(
                f"The scores {other!r} and {measure.label!r} would both be recorded as "
                f"test_{measure.key}. Rename one of them in its task's file."
            )


_built_in_benchmarks = functools.lru_cache(maxsize=1)(_benchmarks)


def _manager(names: Sequence[str], include_path: str | None) -> Any:
    manager = lm_eval("tasks").TaskManager
    if include_path is None:
        return manager()
    # Listing lm-eval's own thousands of files takes many seconds, and is often needless.
    folder = str(Path(include_path).expanduser())
    own = manager(include_path=folder, include_defaults=False)

    def is_own(name: object) -> bool:
        if not isinstance(name, str) or name not in own.all_tasks:
            return False
        return name not in own.all_groups or all(map(is_own, own.task_index[name].cfg["task"]))

    return own if all(map(is_own, names)) else manager(include_path=folder)


def _tried(name: str, tasks: Mapping[str, Any], limit: float | None) -> Benchmark:
    """Learn a task's measures, and digest its examples, by scoring a stand-in for a model."""
    for task in tasks["tasks"].values():
        task.set_config(key="num_fewshot", value=0)
        if getattr(task, "UNSAFE_CODE", False):
            raise UsageError(f"The benchmark {name} would run code that the model writes.")
    digest = hashlib.sha256()

    def stand_in(kind: str, requests: list[Any]) -> list[Any]:
        for request in requests:  # The example itself holds the right answer.
            digest.update(_spelt([request.args, request.doc]))
        return [_STAND_IN_ANSWERS.get(kind, "")] * len(requests)

    with _blaming(f"lm-eval cannot score a model on {name}."):
        trial = _evaluated(Answering(stand_in), tasks, limit)
    measures = {
        key: _measure(name, key, trial["higher_is_better"].get(name, {}))
        for key, value in trial["results"][name].items()
        if "," in key and "_stderr," not in key and isinstance(value, numbers.Real)
    }
    if not measures:
        raise UsageError(f"The benchmark {name} has no metric that is a single number.")
    group = tasks.get("groups", {}).get(name)
    digest.update(_spelt([sorted(trial["versions"].items()), _marking(tasks)]))
    protocol = {
        "version": str(trial["versions"][name] if group is None else group.version),
        "limit": limit,
        "examples": sum(counts["effective"] for counts in trial["n-samples"].values()),
        "lm_eval": lm_eval().__version__,
        "digest": digest.hexdigest()[:8],
        "measures": [measure.key for measure in measures.values()],
    }
    return Benchmark(name, tasks, protocol, measures)


def _marking(tasks: Mapping[str, Any]) -> dict[str, Any]:
    """How each task marks the answers, and how each group averages its members' scores."""
    rules: dict[str, Any] = {
        name: [getattr(task.config, key) for key in _MARKING_KEYS]
        for name, task in tasks["tasks"].items()
    }
    for name, group in tasks.get("groups", {}).items():
        rules[name] = [asdict(mean) for mean in group.aggregate_metric_list or ()]
    return dict(sorted(rules.items()))


def _spelt(value: object) -> bytes:
    """The same bytes in every process, so with a function's source in place of its address."""

    def in_words(part: Any) -> str:
        if inspect.isfunction(part):
            with suppress(OSError):
                return inspect.getsource(part)
        return type(part).__name__

    return json.dumps(value, default=in_words).encode()


def _measure(task: str, key: str, higher_is_better: Mapping[str, bool | None]) -> Measure:
    metric, _, answer_filter = key.partition(",")
    words = [task, metric, *([] if answer_filter == "none" else [answer_filter])]
    name = re.sub(r"\W", "_", "_".join(words))
    return Measure(
        name if name.isidentifier() else f"task_{name}",
        " ".join(words),
        ".2%" if _SHARES.fullmatch(metric) else ".4g",
        higher_is_better.get(metric) is not False,
    )


@contextmanager
def language_model(
    model: nn.Module, tokenizer: Pretrained, forces_bos: bool, batch_size: int, precision: str
) -> Iterator["Answering"]:
    """The model as lm-eval questions it, with no chat template. It may change the tokenizer."""
    if (forces_bos or tokenizer.needs_bos) and not tokenizer.start:
        tokenizer.of_transformers.add_bos_token = True
    starts = (tokenizer.bos, tokenizer.of_transformers.eos_token_id, tokenizer.padding)
    with _contained():
        harnessed = lm_eval("models", "huggingface").HFLM(
            _Shielded(model),
            backend="causal",
            tokenizer=tokenizer.of_transformers,
            batch_size=batch_size,
            prefix_token_id=next(token for token in starts if token is not None),
            softmax_dtype=torch.float32,
            mixed_precision_dtype=_AUTOCAST.get(precision),
        )

    def answers(kind: str, requests: list[Any]) -> list[Any]:
        # An example's choices stay on one rank, where they can share a forward pass.
        count = ranks.world_size()
        own = [request for request in requests if request.doc_id % count == ranks.rank()]
        found: list[Any] = getattr(harnessed, kind)(own) if own else []
        shares = [iter(share) for share in ranks.gathered(found)]
        return [next(shares[request.doc_id % count]) for request in requests]

    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield Answering(answers, harnessed.device)


class _Shielded:
    """Stands for a model. Given a real module, lm-eval would tie its head to its embedding."""

    def __init__(self, model: Any) -> None:
        self._model, self.config, self.generate = model, model.config, model.generate
        self.device = model.device

    def __call__(self, tokens: torch.Tensor) -> Any:
        return self._model(input_ids=tokens, use_cache=False)


class Answering:
    """What `evaluate` needs of a model. To lm-eval, each rank is a whole run by itself."""

    rank, world_size = 0, 1

    def __init__(
        self, answers: Callable[[str, list[Any]], list[Any]], device: torch.device | None = None
    ) -> None:
        self._answers, self.device, self.was_finite = answers, device, True

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        found = self._answers("loglikelihood", requests)
        self.was_finite &= not any(math.isnan(likelihood) for likelihood, _ in found)
        return found

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._answers("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._answers("generate_until", requests)


def _evaluated(model: Answering, tasks: Mapping[str, Any], limit: float | None) -> Any:
    model.was_finite, evaluate = True, lm_eval("evaluator").evaluate
    with _contained(model.device):
        return evaluate(model, tasks, limit=limit, bootstrap_iters=0, log_samples=False)


@contextmanager
def _contained(device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators as lm-eval's command does, hide its progress bars, and undo both."""
    log = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        stack.enter_context(seeded(1234, device))
        random.seed(0)
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(silenced(import_extra("datasets", "benchmarks", "benchmarks.tasks")))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _blaming(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A task runs its own templates and code.
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(f"{fault} {described(error)}") from None
