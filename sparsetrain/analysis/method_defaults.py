"""The settings outside its own section that a method brings along, as conf/ gives them.

A saved config does not say what was typed, so a value that equals the default counts as brought.
"""

from sparsetrain.records.settings import Settings

_DECAY = "optim.weight_decay"
_TOP_KAST_DECAY = 1e-4
_ADAM = {"optim.lr": 0.001, "optim.betas": [0.9, 0.999], "optim.eps": 1e-8, _DECAY: 0}


def brought_keys(own: Settings, other: Settings) -> set[str]:
    """The keys in which `own` may differ from `other` only because it has another method."""
    if own.get("method") == other.get("method"):
        return set()
    if own.get("method.explore") is True:
        return {_DECAY} if (own.get(_DECAY), other.get(_DECAY)) == (_TOP_KAST_DECAY, 0) else set()
    has_adam_alone = own.get("optim") == "adam" != other.get("optim")
    if own.get("method") == "variational_dropout" and has_adam_alone:
        unknown_to_adam = {key for key in other if key.startswith("optim.") and key not in own}
        at_default = {key for key, value in _ADAM.items() if own.get(key) == value}
        return {"optim", "optim._target_", *unknown_to_adam, *at_default}
    return set()
