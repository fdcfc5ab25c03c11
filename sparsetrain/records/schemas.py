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
