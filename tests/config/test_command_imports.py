"""A command keeps the garbage collector away from its imports, and from nothing else."""

import gc
import sys
import weakref

import pytest

from sparsetrain.cli.imports import lasting_imports


class Cycle:
    def __init__(self):
        self.itself = self


def is_collected_after(block):
    with block:
        watched = weakref.ref(Cycle())
    gc.collect()
    return watched() is None


def test_what_a_command_loads_first_is_exempt_and_later_garbage_is_collected(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    assert not is_collected_after(lasting_imports())
    assert gc.isenabled()
    later = weakref.ref(Cycle())
    gc.collect()
    assert later() is None


def test_a_program_that_has_loaded_pytorch_is_left_as_it_is():
    assert is_collected_after(lasting_imports())


def test_an_error_leaves_the_collector_on(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(ZeroDivisionError), lasting_imports():
        _ = 1 / 0
    assert gc.isenabled()
