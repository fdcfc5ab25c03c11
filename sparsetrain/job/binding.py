"""Checking a whole composed config, and binding its sections into a job."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, get_type_hints

from sparsetrain import methods, models
from sparsetrain.base.seeds import derive_seed, seeded
from sparsetrain.config.binding import Section, bind, bind_target, check_type, load_target
from sparsetrain.config.limits import check_numbers
from sparsetrain.errors import UsageError, check_at_least, repeating_saved_run, suggest
from sparsetrain.experiments.adapters import LoraSettings
from sparsetrain.experiments.kinds import KINDS, SINGLE_RUN, Kind, kind_of, kinds_in
from sparsetrain.experiments.single_run import SingleRunSettings
from sparsetrain.experiments.workbench import MaskSelection
from sparsetrain.job import sections
from sparsetrain.job.ancestors import recorded_stages
from sparsetrain.job.benchmarks.stage_scores import bind_benchmarks
from sparsetrain.job.config_keys import TopLevel
from sparsetrain.job.expected_inputs import PREPROCESSING_KEYS, is_pretrained
from sparsetrain.job.fixed_masks import FixedMasks
from sparsetrain.job.job import Job, Repeat
from sparsetrain.job.model_dtype import DtypeChoice
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.job.workbench_builder import WorkbenchBuilder
from sparsetrain.records.identity import is_circumstance
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import implied_sparsity
from sparsetrain.tasks.distillation import DistillSettings
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.trainer import Recipe


def bind_job(composed: Mapping[str, Any]) -> Job:
    """Check all that can be checked without the data and the device, and fill in the defaults."""
    config = copy.deepcopy(dict(composed))
    typed, saved_inputs = frozenset(config.pop("typed", ())), config.pop("inputs", None)
    changes = [key for key in typed if not is_circumstance(key)]
    repeat = None
    if saved_inputs is not None and changes in ([], ["seed"]):
        repeat = Repeat(saved_inputs, has_other_seed=bool(changes))
    _check_top_level(config)
    # Binding calls a user's factories and builds their parts, which may draw random numbers.
    with repeating_saved_run(repeat is not None), seeded(derive_seed(config["seed"], "binding")):
        return _bound(config, typed, repeat, saved_inputs or {})


def _bound(
    config: dict[str, Any], typed: frozenset[str], repeat: Repeat | None, saved_inputs: Section
) -> Job:
    untyped = config.get("untyped", [])
    _follow_typed_keys(config, typed)
    check_numbers(config)
    check_at_least("rank_timeout", config["rank_timeout"], 0.1)
    kind = kind_of(config)
    own_section = config[kind.name] if kind.has_section else {}
    if kind is not SINGLE_RUN and config["train"].get("flops") is not None:
        raise UsageError(
            f"train.flops is for +exp=train. The stages of a {kind.name} run differ in cost, so "
            "give their length in train.epochs or train.steps."
        )
    for section, stage in recorded_stages(config, saved_inputs, typed).items():
        config[section]["stage"] = stage
    start = bind(StartSettings, "start", config["start"])()
    distill = bind(DistillSettings, "distill", config["distill"])()
    architecture = sections.bind_model(config["model"], untyped)
    _check_starting_point(
        config["model"], start, is_pretrained(architecture.func, config["model"]), typed
    )
    has_classifier = config["model"]["weights"] or is_pretrained(architecture.func, config["model"])
    if "model.match_classes" in typed and not (has_classifier or distill.teacher):
        raise UsageError("model.match_classes does nothing without a pretrained classifier.")
    fixed_masks = None
    if kind.sparsity_from is None and load_target("method", config["method"]) is methods.fixed:
        fixed_masks = bind(FixedMasks, "method", config["method"], own=["_target_"])()
    if fixed_masks and start.zeros is not None and "start.zeros" in typed:
        raise UsageError("start.zeros does nothing under method=fixed, which brings the masks.")
    # Those masks join the starting point, where a dense method keeps them as they are.
    method = Method() if fixed_masks else _method(config["method"], kind, untyped)
    settings = bind(TrainSettings, "train", config["train"])()
    lora = bind(LoraSettings, "lora", config["lora"])()
    lora.check_combines(method, kind is SINGLE_RUN)
    trains_weights = method.rule.trains_weights and lora.rank is None
    dtype_choice = DtypeChoice(settings, trains_weights, method.may_use_loss)
    if architecture.func is models.hf:
        dtype_choice.check(config["model"]["dtype"])
    builder = WorkbenchBuilder(
        config=config,
        fixed_masks=fixed_masks,
        data_source=sections.bind_data(config),
        architecture=architecture,
        task=sections.bind_task(config["task"]),
        recipe=Recipe(
            settings,
            sections.bind_optimizer(config["optim"], untyped),
            bind_target("schedule", config["schedule"], untyped=untyped)(),
            sections.bind_callbacks(config["callbacks"]),
        ),
        selection=bind(MaskSelection, "masks", config["masks"])(),
        start=start,
        distill=distill,
        prunes=not method.is_dense,
        dtype_choice=dtype_choice,
        typed=typed,
    )
    return Job(
        config=config,
        method=method,
        builder=builder,
        repeat=repeat,
        checkpoint=bind(CheckpointSettings, "checkpoint", config["checkpoint"])(),
        wandb=bind(WandbSettings, "wandb", config["wandb"])(),
        benchmarks=bind_benchmarks(config),
        kind=kind,
        settings=SingleRunSettings(lora)
        if kind is SINGLE_RUN
        else bind(kind.settings, kind.name, own_section)(),
    )


def _check_top_level(config: dict[str, Any]) -> None:
    required = get_type_hints(TopLevel)
    hints = required | {kind.name: dict[Any, Any] for kind in KINDS if kind.has_section}
    if "exp" in config:
        raise UsageError(
            "The experiment file's keys landed under 'exp', where they would do nothing. Make "
            "'# @package _global_' its first line."
        )
    for key, value in config.items():
        if key not in hints:
            raise UsageError(f"There is no key {key!r}. {suggest(str(key), hints)}")
        check_type(key, value, hints[key])
    for key in required:
        if key not in config and key not in ("untyped", "typed_preprocessing"):
            raise UsageError(f"The config needs {key!r}.")
    if len(kinds_in(config)) > 1:
        raise UsageError(
            "A run is a lottery or an instability analysis, not both, and a scan is neither. For a "
            "ticket's instability, set start.run to the lottery's folder and start.take=ticket."
        )


def _follow_typed_keys(config: dict[str, Any], typed: frozenset[str]) -> None:
    """Let what the user has typed win over the keys that would otherwise outrank it."""
    lengths = ("epochs", "steps", "flops")  # Each takes the place of those before it.
    train = config["train"]
    given = [name for name in lengths if f"train.{name}" in typed and train.get(name) is not None]
    if given:
        train |= dict.fromkeys(lengths[lengths.index(given[-1]) + 1 :])
    if chosen := {key for key in PREPROCESSING_KEYS if f"data.{key}" in typed}:
        config["typed_preprocessing"] = sorted({*chosen, *config.get("typed_preprocessing", ())})


def _check_starting_point(
    model: Section, start: StartSettings, is_pretrained: bool, typed: frozenset[str]
) -> None:
    if model["weights"] is not None and start.run is not None:
        raise UsageError("model.weights and start.run both say where to start. Give one of them.")
    if model["weights"] is not None or start.run is not None or is_pretrained:
        return
    if model["new_classifier"]:
        raise UsageError("model.new_classifier does nothing without model.weights or start.run.")
    if start.zeros is not None and "start.zeros" in typed:
        raise UsageError("start.zeros does nothing without model.weights or start.run.")


def _method(section: Section, kind: Kind, untyped: list[str]) -> Method:
    if kind.sparsity_from is not None:
        keys, which_methods = kind.sparsity_from
        if section.get("sparsity") is not None:
            raise UsageError(
                f"method.sparsity={section['sparsity']} would do nothing in the {kind.name}. Its "
                f"sparsity follows from {keys}."
            )
        create = bind_target("method", section, own=["sparsity"], untyped=untyped)
        if "sparsity" not in inspect.signature(create).parameters:
            raise UsageError(which_methods)
        method = create(sparsity=implied_sparsity(section.get("pattern"), 0.5))  # It is set later.
    else:
        method = bind_target("method", section, untyped=untyped)()
    if not isinstance(method, Method):
        raise UsageError(f"method._target_ must return a Method, not {type(method).__name__}.")
    return method
