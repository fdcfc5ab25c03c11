"""What the files of a run folder must hold, so that a damaged one is named when it is read.

They describe today's format, since a file is migrated before it is checked. Other keys pass.
"""

from collections.abc import Callable
from typing import Annotated, Any

import pydantic

from sparsetrain.base.files import DamagedFileError
from sparsetrain.base.measures import CLASSIFICATION_MEASURES

_Share = Annotated[float, pydantic.Field(ge=0, le=1)]
_Cost = Annotated[float, pydantic.Field(ge=0)]
_SCORES = pydantic.TypeAdapter(dict[str, pydantic.FiniteFloat])


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class _Choice(_Strict):
    target: str = pydantic.Field(alias="_target_")
    sparsity: float | None = None


class _Origin(_Strict):
    experiment: str
    stage: str


class _Inputs(_Strict):
    data: str
    input_shape: list[pydantic.PositiveInt]
    classes: pydantic.PositiveInt
    start: _Origin = _Origin(experiment="", stage="")


class _Sources(_Strict):
    code: dict[str, str]
    inherited_code: dict[str, str]
    data: str | None
    own_code: dict[str, str]
    version: str | None


class _Measure(_Strict):
    model_config = pydantic.ConfigDict(extra="forbid")

    key: str
    label: str
    format: str
    higher_is_better: bool


class _Environment(_Strict):
    ranks: int
    backend: str | list[str]
    tf32: bool | list[bool]
    accumulate: int | list[int]
    repeatable: bool
    nondeterministic_operations: list[str]


class _Failure(_Strict):
    reason: str
    diverged: bool


class RunConfig(_Strict):
    """`config.yaml`: the resolved config, and what the run has added to it.

    A run is finished when each of its `stages` has a `result.json` or is in `skipped_stages`.

    Attributes:
        inputs: Checksums and sizes of the data, the starting weights and masks, and the teacher.
        sources: Digests of the user's `code`, the ancestors' `inherited_code`, sparsetrain's
            `own_code` at its `version`, and the contents of the `data`.
        environment: The versions, commit and hardware, the settings that were in force, how many
            runs ran `side_by_side`, and whether the run is `repeatable`.
        scored_images: The test images' `preprocessing`, for an `hf` export's image processor.
        working_directory: Where the run's relative paths start.
        measures: What the task reports.
        concluded: Whether the report has been written too.
        leaks: A sentence for each overlap of splits that a resumed or repeated run has.
        failure: The `reason` why the last attempt ended early, and whether it `diverged`.
    """

    seed: int
    data: _Choice
    model: _Choice
    method: _Choice
    optim: _Choice
    schedule: _Choice
    train: dict[str, Any]
    inputs: _Inputs
    environment: _Environment
    working_directory: str | None
    scored_images: dict[str, Any] | None
    stages: list[str]
    skipped_stages: list[str]
    concluded: bool
    leaks: list[str]
    failure: _Failure | None
    sources: _Sources | None
    measures: list[_Measure] = pydantic.Field(min_length=1)


class _Layer(_Strict):
    kept: pydantic.NonNegativeInt
    total: pydantic.PositiveInt
    units: pydantic.PositiveInt = 1
    dead_units: pydantic.NonNegativeInt = 0


class _Interpolation(_Strict):
    test_error: list[float] = pydantic.Field(min_length=2)
    train_error: list[float] = pydantic.Field(min_length=2)


class _Point(_Strict):
    layer: str | None
    target: _Share
    sparsity: _Share
    inference_flops: _Cost


class _Calibration(_Strict):
    data: str
    examples: int
    order: str
    input_shape: list[int]


class _OfAStage(_Strict):
    round: int
    control: str | None
    sparsity: _Share
    total_training_flops: _Cost


class _Benchmark(_Strict):
    version: str
    limit: float | None
    examples: int
    lm_eval: str
    digest: str
    measures: list[str]


class StageResult(_OfAStage):
    """A stage's `result.json`. docs/formats.md has the main keys, and these are the others.

    Commands read `summary.json` in its place only for a copy of a run that has no `stages` folder.

    Attributes:
        measures: The keys of the task's measures, including any whose value was not finite.
        test_examples: The size of the test split. A language model has `test_tokens` too.
        test_class_accuracy: A list by class index, with null for a class that the split lacks.
        early_stop_validation_loss: The loss at `early_stop_step`. The leading measure is recorded
            likewise, as in `early_stop_validation_accuracy`.
        ever_active: The share of the weights that any of the stage's masks kept.
        interpolation: In `copy_2`, the lists `test_error` and `train_error`, and `batch_norm`.
            `test_instability` and `train_instability` stand beside it.
        full_width_inference_flops: For `small_dense`, the FLOPs before the network was narrowed.
        effective_inference_flops: The FLOPs without dead channels, or null.
        inherited_training_flops: The part of the total that the runs behind `start.run` spent, or
            null if the total leaves them out.
        groups: As in the sparsifier's report, if channels or heads are pruned. So are
            `unit_sparsity`, `shrunk_sparsity` and `shrunk_parameters`.
        calibration: Its `data`, `split`, `examples`, `order` and `input_shape`.
        scan: For each point, the `layer` or null, the `target`, `sparsity`, FLOPs and scores.
        examples_per_second: The throughput without evaluations. For text, `tokens_per_second`.
        callbacks: The last value that the callbacks returned under each name.
        parameters: The number of the model's parameters.
        layers: Each also has its `units`, `dead_units` and `connected_inputs`.
        empty_layers: The layers that keep no weight.
    """

    name: str
    measures: list[str]
    inherited_training_flops: _Cost | None
    test_examples: int
    callbacks: dict[str, Any] = {}
    inference_flops: _Cost
    dense_inference_flops: _Cost
    training_flops: _Cost
    steps: int
    total_steps: int
    masked_sparsity: _Share
    empty_layers: list[str]
    layers: dict[str, _Layer]
    interpolation: _Interpolation | None = None
    scan: list[_Point] = []
    calibration: _Calibration | None = None
    benchmarks: dict[str, _Benchmark] = {}
    effective_inference_flops: _Cost | None = None
    full_width_inference_flops: _Cost | None = None
    shrunk_sizes: dict[str, dict[str, int | list[int]]] = {}

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _check_scores(cls, content: Any, check_the_rest: Callable[[Any], "StageResult"]) -> Any:
        result = check_the_rest(content)
        if result.measures == [measure.key for measure in CLASSIFICATION_MEASURES]:
            _ClassifierScores.model_validate(content)
        keys = content.keys() & {f"test_{key}" for key in result.measures}
        _SCORES.validate_python({key: content[key] for key in keys}, strict=True)
        return result


class _ClassifierScores(_Strict):
    test_accuracy: _Share
    test_class_accuracy: list[_Share | None] = []


class ClassNames(_Strict):
    names: list[str]


class Summary(_Strict):
    stages: list[StageResult]


class LoggedRow(_OfAStage):
    """A row of `metrics.jsonl`, the one file that is not written whole.

    A row that a crash cut short is dropped on resume. Beside the keys in docs/formats.md, a row has
    `total_step`, `layer_sparsity` and `wall_seconds`. Each of its `mask_updates` has the `step`,
    and the counts `pruned` and `grown`.
    """

    stage: str
    step: int
    test_accuracy: float = 0


def check(schema: type[pydantic.BaseModel], content: object, place: object, remedy: str) -> None:
    try:
        schema.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            fault = f"it lacks {key}"
        else:
            fault = f"{key or 'its content'} cannot be {first['input']!r:.60}"
        raise DamagedFileError(f"{place} is damaged: {fault}. {remedy}".strip()) from None
