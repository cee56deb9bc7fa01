"""Tells a list of pip's arguments from a shell line. Whatever is not known to be the first is left for review."""

from __future__ import annotations

import re
import shlex
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from blocksieve.cli.stack.expansions import PIP

# None of these installs elsewhere, reads more arguments from a file, or weakens TLS.
_FLAGS = {
    *("-U", "--upgrade", "--pre", "--force-reinstall", "--no-deps", "--no-index", "--no-cache-dir"),
    *("--no-build-isolation", "--prefer-binary", "--use-pep517"),
}
_URL = r"https?://\S+"
_NAMES = r"[\w:][\w:,.-]*"
_OPTIONS = {
    **dict.fromkeys(("-i", "--index-url", "--extra-index-url", "-f", "--find-links"), _URL),
    **dict.fromkeys(("--only-binary", "--no-binary"), _NAMES),
}
# "git clone x" is also a valid list of three requirements.
_PROGRAMS = re.compile(
    r"(pip[0-9.]*|python[0-9.]*|py|uv|pipx|conda|mamba|micromamba|git|curl|wget|sudo|apt|apt-get|dnf|yum|winget|choco"
    r"|sh|bash|cmd|powershell|pwsh|call|start|source|cd|make|echo|export|set|env|rm|del|cp|mv|mkdir|touch)"
    r"|.*\.(exe|bat|cmd|ps1|sh|py)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
# A bare < or > is allowed inside a word, where its author means a version's bound.
_SHELL_SYNTAX = re.compile(r"[;&|`$()\r\n]|(^|\s)[0-9]?[<>]")
_SOURCE_ARCHIVES = ".tar.gz", ".zip"


class NeedsReviewError(Exception):
    """Says why an entry is not printed as a command."""


def pip_arguments(entry: str, windows: bool) -> tuple[list[str], list[str]]:
    """What follows `pip install`, and the file names of the wheels among it."""
    words = _words(entry.strip().removeprefix(f"{PIP} "), windows)
    wheels = []
    remaining = iter(words)
    for word in remaining:
        option, equals, value = word.partition("=")
        if option in _OPTIONS:
            if not re.fullmatch(_OPTIONS[option], value if equals else next(remaining, "")):
                raise NeedsReviewError(f"the value of {option} is missing or unusual")
        elif word.startswith("-"):
            if word not in _FLAGS:
                raise NeedsReviewError(f"{option} is not among the options that are passed on to pip")
        elif (name := _file_name(word)).endswith(".whl"):
            wheels.append(name)
    return words, wheels


def _words(entry: str, windows: bool) -> list[str]:
    if _SHELL_SYNTAX.search(_QUOTED.sub("quoted", entry)):
        raise NeedsReviewError("it is a shell line")
    lexer = shlex.shlex(entry, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if windows:
        lexer.escape = ""  # A backslash there separates folders.
    try:
        words = list(lexer)
    except ValueError as error:
        raise NeedsReviewError("its quotes do not match") from error
    if not words or _PROGRAMS.fullmatch(words[0]) or "install" in words:
        raise NeedsReviewError("it is a shell line")
    return words


def _file_name(word: str) -> str:
    """Of the file that a requirement, a URL or a wheel's path names. Empty if an index chooses the file."""
    try:
        is_location = re.match(r"[a-z+]+://", word) or (word.endswith(".whl") and "://" not in word)
        location = word if is_location else Requirement(word).url
        if location is None:
            return ""
        address = urlsplit(location)
    except ValueError as error:
        raise NeedsReviewError(f"{word!r} is not a requirement") from error
    name = re.split(r"[/\\]", unquote(address.path))[-1]
    is_download = address.scheme in ("http", "https") and name.endswith(_SOURCE_ARCHIVES)
    if not (name.endswith(".whl") or is_download or address.scheme == "git+https"):
        raise NeedsReviewError(f"{word!r} is not a wheel, a source archive or a git+https URL")
    return name
