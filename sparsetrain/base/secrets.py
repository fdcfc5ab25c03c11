"""Keeping passwords and tokens out of all that is stored, shown or sent.

A composed config passes through `concealed`, which puts a reference such as `${oc.env:HF_TOKEN}` in
the place of each secret. So no later code holds a secret that it could store by mistake. Only the
arguments of a target are `revealed`, and text that the target may have made of them is `scrubbed`.

What is surely a secret is no part of a run's identity, so that a rotated token finds its run. What
only may be one could also be a setting, so its reference ends in a digest, which does count.
"""

import enum
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sparsetrain.errors import UsageError

MASK = "***"
#: A secret that was typed, and not read from a variable, gets a variable with this prefix.
TYPED_PREFIX = "SPARSETRAIN_SECRET_"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}(?:#([0-9a-f]{8}))?")

_PASSWORD_NAME = re.compile(
    r"(^|_)((pg)?pass(word|wd|phrase)|secret|authorization|bearer|cookie"
    r"|(api|access|secret|private|auth|account|licen[sc]e)_?key(_id)?)(_?\d+)?$"
)
_TOKEN_NAME = re.compile(
    r"(^|_)(auth|credentials?|secrets|pwd?)$|^pass$"
    r"|(^|(^|_)(api|access|auth|bearer|refresh|session|secret|hf|hub|github)_?)token$"
)
#: These have other meanings too, as in `pool_token`, `second_pass` and `text_key`.
_AMBIGUOUS_NAME = re.compile(r"(token|(^|_)(pass|pat|key))(_?\d+)?$")
#: The group of each is the secret.
_IN_TEXT = (
    # A URL's password. It may hold an @ or a slash, and a port is none.
    re.compile(r"://(?:\$\{[^}]*\}|[^/\s:@{])*:(?!\d+(?:[/?#\s]|$))([^/\s]+|[^@\s]+)@"),
    re.compile(r"https?://((?:\$\{[^}]*\}|[^/\s:@{])+)@"),
    re.compile(r"://([^/\s:@{]{20,}):[^/\s]*@"),  # GitHub takes a token as the user's name.
    re.compile(
        r"[?&;](?:[\w-]*(?:token|secret|password|signature|credential|api_?key)|key|sig|pwd|auth)"
        r"=([^&;\s'\"]+)",
        re.IGNORECASE,
    ),
    # In a database's connection string, or in a line for a shell that names no other variable.
    re.compile(
        r"(?:password|passwd|secret|api_?key|(?:access|auth|hf)_token)="
        r"(?!\$(?!\{oc\.env:))([^&;\s'\"]+)",
        re.IGNORECASE,
    ),
    # The tokens of Hugging Face, GitHub, GitLab, OpenAI, wandb and AWS.
    re.compile(
        r"(?<![\w-])((?:hf|gh[opsu])_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|sk-|wandb_v1_)[\w-]{20,}"
        r"|AKIA[A-Z0-9]{16})"
    ),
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


class _Secrecy(enum.IntEnum):
    NONE = 0
    POSSIBLE = 1
    SURE = 2


def concealed(config: Mapping[str, Any], written: Mapping[str, str] | None = None) -> Any:
    """`config` with references for its secrets.

    `written` has the text of each dotted key that was an interpolation, before that was resolved.
    A config that was stored has none.
    """
    is_stored, written = written is None, written or {}
    ambient = {
        name: value
        for name, value in os.environ.items()
        if _secrecy_by_name(name, value) is _Secrecy.SURE and _looks_random(value)
    }

    def conceal(key: str, value: Any) -> Any:
        if type(value) is int and _PASSWORD_NAME.search(_words(key.rpartition(".")[2])):
            return conceal(key, str(value)) if value > 999 else value
        if not isinstance(value, str) or key.endswith("_target_"):
            return value
        if is_stored and (key, value) in composed:
            return composed[key, value]
        clear = value
        by_key = _Secrecy.NONE if REFERENCE.search(value) else _secrecy_by_key(key, value)
        section = config.get(key.partition(".")[0])
        may_take_secret = key == "data.url" or _is_for_other_code(section)
        for name in _variables_behind(key, written):
            read = os.environ.get(name, "")
            if secrecy := _secrecy_of_variable(name, read, may_take_secret):
                value = _outside_references(value, read, _reference(name, read, secrecy))
        for name, secret in ambient.items():  # The shell has put it there, or an old run has.
            if secret in value:
                value = _outside_references(value, secret, _reference(name, secret, _Secrecy.SURE))
        if by_key:
            value = _taken_out(key, value, by_key)
        else:
            value = _substituted(value, lambda secret: _taken_out(key, secret, _Secrecy.SURE))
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
    text = _substituted(text, lambda secret: secret if REFERENCE.search(secret) else MASK)

    def assignment(found: re.Match[str]) -> str:
        is_secret = _secrecy_by_name(found[1], found[2].strip("'\"")) is _Secrecy.SURE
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


def _variables_behind(key: str, written: Mapping[str, str]) -> list[str]:
    """The variables that a key may have been read from. One that names another key may have any."""
    text = ""
    for place, own in written.items():
        if f"{key}.".startswith(f"{place}."):
            text += " ".join(written.values()) if re.search(r"\$\{[^:}]*\}", own) else own
    names = re.findall(r"oc\.env:\s*['\"]?(\w+)", text)
    return sorted(set(names), key=lambda name: (-len(os.environ.get(name, "")), name))


def _secrecy_by_name(name: str, value: str) -> _Secrecy:
    """Whether a key or a variable of this name holds a secret."""
    words = _words(name)
    if value in ("", MASK, "null", "true", "false") or name in ("PWD", "OLDPWD"):
        return _Secrecy.NONE
    if _PASSWORD_NAME.search(words) or name.startswith(TYPED_PREFIX):
        secrecy = _Secrecy.SURE
    elif re.fullmatch(r"<.*>|\[\w+\]|\W+", value):  # A tokenizer's, such as <pad>.
        return _Secrecy.NONE
    elif _TOKEN_NAME.search(words):  # `token=cls` or `auth=basic` chooses something.
        is_word = re.fullmatch(r"[a-zA-Z]{1,7}|\d{1,5}|\d*\.\d+", value)
        secrecy = _Secrecy.POSSIBLE if is_word else _Secrecy.SURE
    elif not _AMBIGUOUS_NAME.search(words):
        return _Secrecy.NONE
    elif "token" in words and len(value) >= 8:
        secrecy = _Secrecy.SURE if _looks_random(value) else _Secrecy.POSSIBLE
    else:
        secrecy = _Secrecy.POSSIBLE if re.search(r"[A-Za-z0-9]{16}", value) else _Secrecy.NONE
    return _Secrecy.NONE if _is_a_file(value) else secrecy


def _secrecy_by_key(key: str, value: str) -> _Secrecy:
    """All that is under a key such as `credentials` may be secret, whatever its own name."""
    *above, name = (part for part in key.split(".") if not part.isdigit())
    secrecy = _secrecy_by_name(name, value)
    if any(_secrecy_by_name(parent, value) for parent in above):
        return max(secrecy, _Secrecy.POSSIBLE)
    return secrecy


def _secrecy_of_variable(name: str, value: str, may_take_secret: bool) -> _Secrecy:
    """Of our own keys, only a URL takes a secret. For other code's, only the value can tell."""
    if secrecy := _secrecy_by_name(name, value):
        return secrecy
    if (rest := _substituted(value, lambda _: MASK)) != value:
        return _Secrecy.SURE if rest == MASK else _Secrecy.POSSIBLE
    is_plain = (
        len(value) < 8
        or re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|[\[{].*[\]}]", value)
        or value.startswith(("/", "~/", "./", "../"))
        or os.path.lexists(value)
    )
    return _Secrecy.POSSIBLE if may_take_secret and not is_plain else _Secrecy.NONE


def _is_for_other_code(section: object) -> bool:
    if isinstance(section, list):
        return any(map(_is_for_other_code, section))
    if not isinstance(section, Mapping):
        return False
    is_foreign = not str(section.get("_target_") or "sparsetrain.").startswith("sparsetrain.")
    return is_foreign or any(map(_is_for_other_code, section.values()))


def _taken_out(key: str, secret: str, secrecy: _Secrecy) -> str:
    """The reference for a secret that its place in the config gives away."""
    if REFERENCE.search(secret):
        is_sure = secrecy is _Secrecy.SURE
        return REFERENCE.sub(r"${oc.env:\1}", secret) if is_sure else secret
    if secret == MASK:
        return secret
    first = name = TYPED_PREFIX + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    count = 1
    while typed.setdefault(name, secret) != secret:  # A key can have several, as in a sweep.
        name = f"{first}_{(count := count + 1)}"
    return _reference(name, secret, secrecy)


def _reference(variable: str, secret: str, secrecy: _Secrecy) -> str:
    _remember(secret)
    digest = "" if secrecy is _Secrecy.SURE else f"#{_digest(secret)}"
    return f"${{oc.env:{variable}}}{digest}"


def _remember(secret: str) -> None:
    """An error may quote only the password of a secret URL."""
    known.add(secret)
    known.update(inner for pattern in _IN_TEXT for inner in pattern.findall(secret))


def _outside_references(text: str, secret: str, reference: str) -> str:
    either = f"{REFERENCE.pattern}|{re.escape(secret)}"
    return re.sub(either, lambda found: found[0] if found[1] else reference, text)


def _substituted(text: str, replacement: Callable[[str], str]) -> str:
    """`text` with a replacement for each secret that has a telling form or place in a URL."""

    def replace(found: re.Match[str]) -> str:
        before, after = (
            found.string[found.start() : found.start(1)],
            found.string[found.end(1) : found.end()],
        )
        return before + replacement(found[1]) + after

    for pattern in _IN_TEXT:
        text = pattern.sub(replace, text)
    return text


@functools.cache
def _digest(value: str) -> str:
    """Short and slow, so that it tells two settings apart, and is no help in guessing a secret."""
    rest = _substituted(value, lambda _: MASK).encode(errors="surrogateescape")
    return hashlib.pbkdf2_hmac("sha256", rest, b"sparsetrain", 100_000, 4).hex()


def _words(name: str) -> str:
    """`apiKey`, `X-Api-Key` and `API_KEY` all end in `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _looks_random(value: str) -> bool:
    """Whether it is unlikely to be in a config for another reason, as `postgres` could be."""
    is_mixed = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    return len(value) >= (10 if is_mixed else 16) and not value.startswith("/")


def _is_a_file(value: str) -> bool:
    """A key such as `credentials` often names the file that holds them."""
    return "/" in value and os.path.lexists(os.path.expanduser(value))  # noqa: PTH111
