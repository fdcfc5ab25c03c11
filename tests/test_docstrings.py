"""The examples in docstrings run, and every public function is documented in full."""

import doctest
import importlib
import inspect
import re
import shlex

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.config.composing import compose_config
from sparsetrain.job.binding import bind_job
from tests.support import ROOT

MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("sparsetrain/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
PACKAGES = ("", ".parts", ".deploy", ".analysis", ".data", ".models", ".tasks", ".training")
PUBLIC_FUNCTIONS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (importlib.import_module(f"sparsetrain{each}") for each in PACKAGES)
    for name in package.__all__
    if inspect.isfunction(getattr(package, name))
}
METHODS_WITHOUT_A_PAPER = {"dense", "fixed", "random"}


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_a_modules_examples_run(name):
    """An example sees these three names, and none of its module's own."""
    names = {"torch": torch, "nn": nn, "st": st}
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    for test in doctest.DocTestFinder().find(importlib.import_module(name), globs=names):
        runner.run(test, out=report.append)
    assert runner.tries > 0, "The module has examples, but doctest finds none of them."
    assert runner.failures == 0, "".join(report)


def section(docstring, title):
    """The indented lines under a Google-style heading, or nothing if there is no such heading."""
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)+)", docstring, re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", st.methods.__all__)
def test_a_method_documents_its_arguments_an_example_and_its_paper(name):
    method = getattr(st.methods, name)
    docstring = inspect.getdoc(method)
    arguments = re.findall(r"^    (\w+): \S", section(docstring, "Args"), re.MULTILINE)
    assert arguments == list(inspect.signature(method).parameters)
    assert f"st.methods.{name}(" in section(docstring, "Examples")
    has_link = re.search(r"\[[^\]]+\]\(https://\S+\)", section(docstring, "Reference"))
    assert bool(has_link) == (name not in METHODS_WITHOUT_A_PAPER)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_a_public_function_documents_its_arguments_and_an_example(name):
    """An example that needs a download is a command, and only its config is checked."""
    docstring = inspect.getdoc(function := PUBLIC_FUNCTIONS[name])
    arguments = re.findall(r"^    \**(\w+): \S", section(docstring, "Args"), re.MULTILINE)
    assert arguments == list(inspect.signature(function).parameters)
    examples = section(docstring, "Examples")
    commands = re.findall(r"-m sparsetrain\.run (.*)", examples)
    for line in commands:
        bind_job(compose_config(shlex.split(line)))
    assert commands or ">>> " in examples
