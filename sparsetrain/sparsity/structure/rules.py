"""Applying to each step of a forward pass the rule for its operator."""

from collections.abc import Callable

from sparsetrain.sparsity.structure import entrywise_rules, layer_rules, layout_rules
from sparsetrain.sparsity.structure.capture import Capture
from sparsetrain.sparsity.structure.couplings import Couplings, Step, StoredAxis, Value
from sparsetrain.sparsity.structure.groups import Reason

Rule = Callable[[Couplings, Step], None]
_RULES: dict[str, Rule] = {**layout_rules.RULES, **layer_rules.RULES, **entrywise_rules.RULES}
#: These look at a tensor's description, and not at its entries.
INSPECTIONS = ("assert_tensor_metadata", "sym_size", "sym_numel", "is_contiguous")


def apply_rules(found: Couplings, capture: Capture) -> None:
    """Add to `found` what one pass shows, and fill in the axes of the pass's values."""
    for step in capture.steps:
        if step.name in INSPECTIONS:
            continue
        inputs = step.inputs
        for value in inputs:
            _bring_up_to_date(found, value)
        rule = _rule_for(step)
        rule(found, step)
        if step.name in layout_rules.RULES and rule is not layout_rules.concatenate and inputs:
            for result in step.results:
                result.is_statistic = inputs[0].is_statistic
                result.is_normalised = inputs[0].is_normalised
        # These two can return their very input, though their schemas do not say so.
        may_return_input = "dropout" in step.name or step.name == "type_as"
        if step.operator and inputs and (step.operator.returns_alias or may_return_input):
            memory = inputs[0].memory
            memory.writes += bool(step.operator.written)
            for result in step.results:
                result.memory, result.writes = memory, memory.writes
    for value in capture.outputs:
        _bring_up_to_date(found, value)
        found.pin(Reason("output", "output", ""), *value.axes)


def _rule_for(step: Step) -> Rule:
    sizes = [size for value in (*step.inputs, *step.results) for size in value.shape]
    # Rotary embeddings slice off the part that they do not turn, also where it is empty.
    is_empty = step.name != "slice" and any(0 in result.shape for result in step.results)
    if step.operator is None or not step.results or -1 in sizes or is_empty:
        return layer_rules.unknown
    if step.arguments.get("out") is not None:
        return layer_rules.unknown
    if step.name in _RULES:
        return _RULES[step.name]
    if entrywise_rules.SPATIAL.fullmatch(step.name):
        return entrywise_rules.spatial
    is_entrywise = step.operator.is_pointwise and len(step.results) == 1
    return entrywise_rules.entrywise if is_entrywise else layer_rules.unknown


def _bring_up_to_date(found: Couplings, value: Value) -> None:
    if value.tensor is not None and not any(value.axes):
        found.shapes[value.tensor] = value.shape
        value.axes = [found.stored_axis(StoredAxis(value.tensor, d)) for d in range(value.ndim)]
    if value.writes != value.memory.writes:
        # It was written to through a view, so what was known of its zeros no longer holds.
        value.axes = entrywise_rules.passed_on(value.axes, keeps_zeros=False)
        value.writes = value.memory.writes
