"""Telling a password or a token from a setting, by its name, its form or its place in a text."""

import enum
import os
import re
from collections.abc import Callable, Iterator

MASK = "***"
#: A secret that was typed, and not read from a variable, gets a variable with this prefix.
TYPED_PREFIX = "SPARSETRAIN_SECRET_"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}(?:#([0-9a-f]{8}))?")

_PASSWORD_NAME = re.compile(
    r"(^|_)((pg)?pass(words?|wd|phrase)|secret|authorization|bearer|cookie"
    r"|(db|database|pg|postgres|mysql|redis|mongo|smtp|mail|ftp|ssh|proxy|login|admin|root)"
    r"_?(pass(word|wd)?|pwd?)"
    r"|(api|access|secret|private|auth|account|licen[sc]e)_?key(s|_id)?)(_?\d+)?$"
)
_TOKEN_NAME = re.compile(
    r"(^|_)(auth|credentials?|secrets|pwd?)$|^pass$"
    r"|^token$|(^|_)(api|access|auth|bearer|refresh|session|secret|hf|hub|github)_?tokens?$"
)
#: These have other meanings too, as in `pool_token`, `mixing_pass` and `text_key`.
_AMBIGUOUS_NAME = re.compile(r"(tokens?|(^|_)(pass|pat|keys?))(_?\d+)?$")
_SETTING_NAME = re.compile(
    r"(^|_)((pad|bos|eos|unk|sep|cls|mask)_token"
    r"|(first|second|last|single|multi|forward|backward|low|high|band)_pass)$"
)
_NUMBER = r"[-+]?[\d.][\d._]*(?:e[-+]?\d+)?"
#: Numbers, truth values and lists of them, as a variable would spell them.
_LITERAL = re.compile(rf"[\[\],\s]*(?:(?:{_NUMBER}|true|false|null)(?:[\[\],\s]+|$))*", re.I)
#: The group of each is the secret.
_IN_TEXT = (
    # A URL's password. It may hold an @ or a slash, and a port is none.
    re.compile(r"://(?:\$\{[^}]*\}|[^/\s:@{])*:(?!\d+(?:[/?#\s]|$))([^/\s]+|[^@\s]+)@"),
    re.compile(r"https?://((?:\$\{[^}]*\}|[^/\s:@{])+)@"),
    re.compile(r"://([^/\s:@{]{20,}):[^/\s]*@"),  # GitHub takes a token as the user's name.
    re.compile(r"jdbc:oracle:\w+:[^/@\s]+/(\"[^\"]+\"|\S+)@"),
    re.compile(r"\bBearer (?=\S*\d)([\w.~+/=-]{8,})"),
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
#: `name=value` in a connection string, or `"name": value` in JSON. The last group is the value. It
#: is only looked ahead at, since a value that is no secret may hold further pairs.
_PAIR_IN_TEXT = re.compile(
    r"""(?<![\w-])([\w-]+)(?:=|["']\s*:\s*(?=["'\d]))"""
    r"""(?="((?:[^"\\]|\\.)+)"|'([^']+)'|\{([^}]*;[^}]*)\}|(?<!=)(\d+)"""
    r"""|((?:\$\{oc\.env:|[^\s&;'"$={])[^\s&;'"]*))"""
)


class Secrecy(enum.IntEnum):
    NONE = 0
    POSSIBLE = 1
    SURE = 2


def names_a_password(name: str) -> bool:
    return _PASSWORD_NAME.search(_words(name)) is not None


def secrecy_by_name(name: str, value: str) -> Secrecy:
    """Whether a key or a variable of this name holds a secret."""
    words = _words(name)
    if value in ("", MASK, "null", "true", "false") or name in ("PWD", "OLDPWD"):
        return Secrecy.NONE
    if names_a_password(name) or name.startswith(TYPED_PREFIX):
        secrecy = Secrecy.SURE
    elif re.fullmatch(r"<.*>|\[\w+\]|\W+", value):  # A tokenizer's, such as <pad>.
        return Secrecy.NONE
    elif _TOKEN_NAME.search(words):  # `token=cls` or `auth=basic` chooses something.
        is_word = re.fullmatch(r"[a-zA-Z]{1,7}|\d{1,5}|\d*\.\d+", value)
        secrecy = Secrecy.POSSIBLE if is_word else Secrecy.SURE
    elif not _AMBIGUOUS_NAME.search(words) or _SETTING_NAME.search(words):
        return Secrecy.NONE
    elif re.search(r"(^|_)pass(_?\d+)?$", words):
        secrecy = Secrecy.NONE if _LITERAL.fullmatch(value) else Secrecy.POSSIBLE
    elif words.endswith("tokens"):  # Most often a count, or words of a vocabulary.
        is_random = looks_random(value) and not _LITERAL.fullmatch(value)
        secrecy = Secrecy.POSSIBLE if is_random else Secrecy.NONE
    elif "token" in words and len(value) >= 8:
        secrecy = Secrecy.SURE if looks_random(value) else Secrecy.POSSIBLE
    else:
        secrecy = Secrecy.POSSIBLE if re.search(r"[A-Za-z0-9]{16}", value) else Secrecy.NONE
    return Secrecy.NONE if _is_a_file(value) else secrecy


def secrecy_by_key(key: str, value: str) -> Secrecy:
    """All that is under a key such as `credentials` may be secret, whatever its own name."""
    *above, name = (part for part in key.split(".") if not part.isdigit())
    secrecy = secrecy_by_name(name, value)
    if any(secrecy_by_name(parent, value) for parent in above):
        return max(secrecy, Secrecy.POSSIBLE)
    return secrecy


def secrecy_of_variable(name: str, value: str, may_take_secret: bool) -> Secrecy:
    """Where a secret may be asked for, a variable's value is hidden unless it is harmless."""
    if secrecy := secrecy_by_name(name, value):
        return secrecy
    if (rest := substituted(value, lambda _: MASK)) != value:
        return Secrecy.SURE if rest == MASK else Secrecy.POSSIBLE
    return Secrecy.POSSIBLE if may_take_secret and not is_harmless(value) else Secrecy.NONE


def is_harmless(value: str) -> bool:
    is_path = value.startswith(("/", "~/", "./", "../")) or os.path.lexists(value)
    return is_path or _LITERAL.fullmatch(value) is not None


def substituted(text: str, replacement: Callable[[str], str]) -> str:
    """`text` with a replacement for each secret that has a telling form or place in a URL."""

    def replace(found: re.Match[str]) -> str:
        before, after = (
            found.string[found.start() : found.start(1)],
            found.string[found.end(1) : found.end()],
        )
        return before + replacement(found[1]) + after

    for start, stop in reversed(list(_named_secrets(text))):
        text = text[:start] + replacement(text[start:stop]) + text[stop:]
    for pattern in _IN_TEXT:
        text = pattern.sub(replace, text)
    return text


def secrets_in(text: str) -> list[str]:
    by_form = [secret for pattern in _IN_TEXT for secret in pattern.findall(text)]
    return [*by_form, *(text[start:stop] for start, stop in _named_secrets(text))]


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    """The start and stop of each value in `text` that its name shows to be a secret."""
    stop = 0
    for found in _PAIR_IN_TEXT.finditer(text):
        group = found.lastindex or 0
        # A reference may stand for a plain word, as in `token=cls`.
        value = "word" if REFERENCE.search(found[group]) else found[group]
        if found.start() >= stop and secrecy_by_name(found[1], value) is Secrecy.SURE:
            start, stop = found.span(group)
            yield start, stop


def _words(name: str) -> str:
    """`apiKey`, `X-Api-Key` and `API_KEY` all end in `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def looks_random(value: str) -> bool:
    """Whether it is unlikely to be in a config for another reason, as `postgres` could be."""
    is_mixed = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    return len(value) >= (10 if is_mixed else 16) and not value.startswith("/")


def _is_a_file(value: str) -> bool:
    """A key such as `credentials` often names the file that holds them."""
    return "/" in value and os.path.lexists(os.path.expanduser(value))  # noqa: PTH111
