"""What the released manual shows still exists, and takes the arguments that it took.

`samples/manual_names.txt` lists each name under `sparsetrain`, with its parameters. An `=` marks
those that may be left out. Take a line out only together with an upgrade step in the changelog.
"""

import dataclasses
import inspect
import pkgutil

import pytest
import torch

import sparsetrain as st
from tests.support import ROOT
from tests.support.small_models import batch, mlp, sgd, train

LINES = (ROOT / "tests/samples/manual_names.txt").read_text(encoding="utf-8").splitlines()


def check_call(function, listed, is_method):
    """Check that calls by position and by keyword, with all arguments or the fewest, still fit."""
    signature = inspect.signature(function)
    if is_method:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    leading = listed[: listed.index("*")] if "*" in listed else listed
    positional = [name.rstrip("=") for name in leading]
    assert list(signature.parameters)[: len(positional)] == positional
    keywords = {name.rstrip("="): None for name in listed[len(leading) + 1 :]}
    signature.bind(*positional, **keywords)
    signature.bind(**{name: None for name in listed if name[-1] not in "=*"})


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_a_name_of_the_manual_exists_with_its_arguments(line):
    path, is_called, arguments = line.partition("(")
    *parents, name = ["sparsetrain", *path.split(".")]
    parent = pkgutil.resolve_name(".".join(parents))
    if is_called:
        listed = arguments.rstrip(")").replace(",", " ").split()
        check_call(getattr(parent, name), listed, is_method=inspect.isclass(parent))
    else:
        fields = dataclasses.fields(parent) if dataclasses.is_dataclass(parent) else ()
        declared = {*(field.name for field in fields), *inspect.get_annotations(parent)}
        assert hasattr(parent, name) or name in declared


def test_what_the_library_returns_has_the_attributes_of_the_manual():
    optimizer = sgd(model := mlp())
    sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.5, at=1))
    freezer = st.freeze(model, optimizer, frozen={"0.bias": torch.ones(12, dtype=torch.bool)})
    editor = st.edit_grads(model, optimizer, lambda _, gradient: gradient)
    train(model, optimizer, 1)
    report = sparsifier.report(example=batch(model)[0])
    findings = st.audit(model, optimizer, lambda: train(model, optimizer, 1))
    for returned, names in (
        (sparsifier.last_update, "step pruned grown"),
        (freezer, "frozen set invert remove"),
        (editor, "remove"),
        (report, "masked_sparsity sparsity parameter_sparsity effective_sparsity"),
        (report, "flops dense_flops effective_flops empty_layers layers"),
        (report.layers[0], "name kept total connected connected_inputs dead_units flops kernel"),
        (findings, "drifts no_gradient not_in_optimizer changed_buffers"),
    ):
        assert [name for name in names.split() if not hasattr(returned, name)] == []
