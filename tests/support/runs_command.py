"""Calling the `runs` command, and seeing what it has left."""

from pathlib import Path

from sparsetrain import runs


def listed(capsys, *arguments):
    """The printed rows by their first cell, with single spaces."""
    capsys.readouterr()
    assert runs.main([str(argument) for argument in arguments]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    return {words[0]: " ".join(words[1:]) for words in lines if words}


def weights_in(folder):
    return sorted(path.parent.name for path in Path(folder).glob("stages/*/weights.safetensors"))
