"""Keeping passwords and tokens out of all that is stored, shown or sent.

A composed config passes through `concealed`, which puts a reference such as `${oc.env:HF_TOKEN}` in
the place of each secret. So no later code holds a secret that it could store by mistake. Only the
arguments of a target are `revealed`, and text that the target may have made of them is `scrubbed`.

What is surely a secret is no part of a run's identity, so that a rotated token finds its run. What
only may be one could also be a setting, so its reference ends in a digest, which does count.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sparsetrain.base import secret_forms as forms
from sparsetrain.base.secret_forms import MASK as MASK
from sparsetrain.base.secret_forms import REFERENCE as REFERENCE
from sparsetrain.base.secret_forms import TYPED_PREFIX, Secrecy
from sparsetrain.errors import UsageError

#: A variable, and the text that stands in for it, perhaps after further variables.
_FALLBACK = re.compile(
    r"""oc\.env:\s*(\w+)\s*,(?=\s*(?:\$\{oc\.env:\s*\w+\s*,\s*)*"""
    r"""(?:'([^']+)'|"([^"]+)"|((?:(?!\$\{)[^}])+?))\s*\})"""
)
#: `key=value` in a command, or `key:value` in one of Hydra's mappings.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]+)(?:=|:(?![\s/]))"""
    r"""('[^']*'|"[^"]*"|(?<==)[^\s{'"$=][^\s'"]*|[^\s{'"$=:][^\s}'"]*)"""
)
#: A shorter value would be found in other text by chance.
_SHORTEST_TO_FIND = 6

#: The secrets that were typed in this process, by the variable that stands for each.
typed: dict[str, str] = {}
#: Every secret that this process has met.
known: set[str] = set()
#: What each key and value became in a command, for a stored config that has it in clear.
composed: dict[tuple[str, str], str] = {}


def concealed(config: Mapping[str, Any], written: Mapping[str, str] | None = None) -> Any:
    """`config` with references for its secrets.

    `written` has the text of each dotted key that was an interpolation, before that was resolved.
    A config that was stored has none.
    """
    is_stored, written = written is None, written or {}
    ambient = {
        name: value
        for name, value in os.environ.items()
        if forms.secrecy_by_name(name, value) is Secrecy.SURE and forms.looks_random(value)
    }

    # Whoever names a folder after a variable takes it for a setting.
    settings = [
        name
        for name in _variables_in(_written_behind("out", written))
        if os.environ.get(name, "") in str(config.get("out"))
    ]

    def conceal(key: str, value: Any) -> Any:
        if type(value) is int and forms.names_a_password(key.rpartition(".")[2]):
            return conceal(key, str(value)) if value > 999 else value
        if not isinstance(value, str) or key.endswith("_target_"):
            return value
        if is_stored and (key, value) in composed:
            return composed[key, value]
        clear = value
        by_key = Secrecy.NONE if REFERENCE.search(value) else forms.secrecy_by_key(key, value)
        text, may_take_secret = _written_behind(key, written), _may_take_secret(key, config)
        for name in _variables_in(text):
            read = os.environ.get(name, "")
            is_suspect = may_take_secret and name not in settings
            if secrecy := forms.secrecy_of_variable(name, read, is_suspect):
                value = _outside_references(value, read, _reference(name, read, secrecy))
                is_decoded_part = "oc.decode" in text and value in read
                if is_decoded_part and is_suspect and not forms.is_harmless(value):
                    by_key = max(by_key, Secrecy.POSSIBLE)
        for found in _FALLBACK.finditer(text):
            fallback = found[found.lastindex or 0]
            if secrecy := forms.secrecy_by_name(found[1], fallback):
                _remember(fallback)  # It is in the command, even if the variable is set.
                if found[1] not in os.environ and fallback in value:
                    value = _outside_references(value, fallback, _taken_out(key, fallback, secrecy))
        for name, secret in ambient.items():  # The shell has put it there, or an old run has.
            if secret in value:
                value = _outside_references(value, secret, _reference(name, secret, Secrecy.SURE))
        if by_key:
            value = _taken_out(key, value, by_key)
        else:
            value = forms.substituted(value, lambda secret: _taken_out(key, secret, Secrecy.SURE))
        if value != clear:
            composed[key, clear] = value
        return value

    def follow(key: str, value: Any) -> Any:
        """Conceal what `${data.token}` has copied from another key."""
        if key in written and isinstance(value, str):
            for found in references:
                secret = typed.get(found[1], os.environ.get(found[1], ""))
                if len(secret) >= _SHORTEST_TO_FIND:
                    value = _outside_references(value, secret, found[0])
        return value

    result = map_leaves(config, "", conceal)
    references = list(REFERENCE.finditer(repr(result)))
    return map_leaves(result, "", follow)


def revealed(key: str, value: Any) -> Any:
    """The value of a config's key with its secrets put back, for the code that needs them."""

    def secret_of(key: str, reference: re.Match[str]) -> str:
        name, digest = reference.groups()
        if (secret := typed.get(name, os.environ.get(name))) is None:
            raise UsageError(
                f"{key} holds a secret, which was not stored. Set the environment variable {name}, "
                "or type the key again."
            )
        if digest not in (None, _digest(secret)):
            raise UsageError(
                f"{key} was made with another value of the environment variable {name}. Set that "
                "value again, or type the key for a new run."
            )
        _remember(secret)
        return secret

    def reveal(key: str, value: Any) -> Any:
        is_text = isinstance(value, str)
        return REFERENCE.sub(functools.partial(secret_of, key), value) if is_text else value

    return map_leaves(value, key, reveal)


def keys_with_sure_secrets(config: Mapping[str, Any]) -> list[str]:
    keys = []

    def note(key: str, value: Any) -> None:
        if isinstance(value, str) and any(not found[2] for found in REFERENCE.finditer(value)):
            keys.append(key)

    map_leaves(config, "", note)
    return keys


def masked(text: str) -> str:
    """What counts of a value for a run's identity: not which variable holds its secrets."""
    return REFERENCE.sub(lambda found: f"{MASK}#{found[2]}" if found[2] else MASK, text)


def could_stand_for(masked_text: object, clear: object) -> bool:
    """Whether a masked value is what becomes of one that was stored in clear."""
    if isinstance(masked_text, list) and isinstance(clear, list) and len(masked_text) == len(clear):
        return all(map(could_stand_for, masked_text, clear))
    if not (isinstance(masked_text, str) and isinstance(clear, str)):
        return masked_text == clear
    parts = re.split(rf"{re.escape(MASK)}(?:#([0-9a-f]{{8}}))?", masked_text)
    found = re.fullmatch("(.+)".join(map(re.escape, parts[::2])), clear)
    return found is not None and all(
        digest is None or secret == f"{MASK}#{digest}" or digest == _digest(secret)
        for digest, secret in zip(parts[1::2], found.groups(), strict=True)
    )


def scrubbed(text: str) -> str:
    """A message or a command without the secrets that we have met, or can tell by their form."""
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_TO_FIND:
            text = text.replace(secret, MASK)
    text = forms.substituted(text, lambda secret: secret if REFERENCE.search(secret) else MASK)

    def assignment(found: re.Match[str]) -> str:
        is_secret = forms.secrecy_by_name(found[1], found[2].strip("'\"")) is Secrecy.SURE
        if is_secret and not REFERENCE.search(found[2]):
            return found[0].removesuffix(found[2]) + MASK
        return found[0].removesuffix(found[2]) + _ASSIGNMENT.sub(assignment, found[2])

    return _ASSIGNMENT.sub(assignment, text)


def scrub_error(raised: BaseException) -> None:
    """Scrub an error and its causes in place, since a traceback shows them all."""
    waiting: list[BaseException | None] = [raised]
    seen = set()
    while waiting:
        if (error := waiting.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        error.args = tuple(scrubbed(part) if isinstance(part, str) else part for part in error.args)
        for name in ("filename", "strerror", "msg"):  # Some errors make their text of these.
            if isinstance(text := getattr(error, name, None), str) and scrubbed(text) != text:
                setattr(error, name, scrubbed(text))
        waiting += [error.__cause__, error.__context__]


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        scrub_error(error)
        raise


def map_leaves(value: Any, key: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy of nested mappings and lists. `change` gets each other value, with its dotted key."""
    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {name: map_leaves(item, f"{prefix}{name}", change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, f"{key}.{n}", change) for n, item in enumerate(value)]
    return change(key, value)


def _written_behind(key: str, written: Mapping[str, str]) -> str:
    """The interpolations that gave a key its value: its own, and those of keys that they name."""
    places = [place for place in written if f"{key}.".startswith(f"{place}.")]
    for place in places:  # The list grows. A name may be relative, so its last part must do.
        for name in re.findall(r"([\w-]+)[.\d\[\]]*\s*[,}]", written[place]):
            places += [p for p in written if name in p.split(".") and p not in places]
    return " ".join(written[place] for place in places)


def _variables_in(text: str) -> list[str]:
    """The one with the longest value comes first, since that value may hold another's."""
    names = re.findall(r"oc\.env:\s*['\"]?(\w+)", text)
    return sorted(set(names), key=lambda name: (-len(os.environ.get(name, "")), name))


def _may_take_secret(key: str, config: Mapping[str, Any]) -> bool:
    """Of our own keys, only a mirror's address does. Any argument of other code may."""
    section = key.partition(".")[0]
    if section == "launcher":  # Its other keys go to Slurm as they are.
        return key.startswith("launcher.setup")
    is_ours = key in ("model.weights", "data.hold_out_by")
    return key == "data.url" or (not is_ours and _is_for_other_code(config.get(section)))


def _is_for_other_code(section: object) -> bool:
    if isinstance(section, list):
        return any(map(_is_for_other_code, section))
    if not isinstance(section, Mapping):
        return False
    is_foreign = not str(section.get("_target_") or "sparsetrain.").startswith("sparsetrain.")
    return is_foreign or any(map(_is_for_other_code, section.values()))


def _taken_out(key: str, secret: str, secrecy: Secrecy) -> str:
    """The reference for a secret that its place in the config gives away."""
    if REFERENCE.search(secret):
        is_sure = secrecy is Secrecy.SURE
        return REFERENCE.sub(r"${oc.env:\1}", secret) if is_sure else secret
    if secret == MASK:
        return secret
    first = name = TYPED_PREFIX + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    count = 1
    while typed.setdefault(name, secret) != secret:  # A key can have several, as in a sweep.
        name = f"{first}_{(count := count + 1)}"
    return _reference(name, secret, secrecy)


def _reference(variable: str, secret: str, secrecy: Secrecy) -> str:
    _remember(secret)
    digest = "" if secrecy is Secrecy.SURE else f"#{_digest(secret)}"
    return f"${{oc.env:{variable}}}{digest}"


def _remember(secret: str) -> None:
    """An error may quote only the password of a secret URL."""
    known.update([secret, *forms.secrets_in(secret)])


def _outside_references(text: str, secret: str, reference: str) -> str:
    either = f"{REFERENCE.pattern}|{re.escape(secret)}"
    return re.sub(either, lambda found: found[0] if found[1] else reference, text)


@functools.cache
def _digest(value: str) -> str:
    """Short and slow, so that it tells two settings apart, and is no help in guessing a secret."""
    rest = forms.substituted(value, lambda _: MASK).encode(errors="surrogateescape")
    return hashlib.pbkdf2_hmac("sha256", rest, b"sparsetrain", 100_000, 4).hex()
