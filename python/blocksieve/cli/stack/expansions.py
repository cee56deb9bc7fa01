"""What a file's author may expect a shell or an installer to fill in."""

from __future__ import annotations

import re

PIP = "{pip}"  # Wan2GP's installer puts its `pip install` here.

_HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\}|(?i:%USERPROFILE%|\$env:USERPROFILE))([/\\].*)?", re.DOTALL)
_PLACEHOLDER = r"(?<!\$)\{[A-Za-z_]\w*\}"
# Between percent signs, two hexadecimal digits are a URL's escape.
_REFERENCE = r"\$\{?[A-Za-z_][\w:]*\}?|\$\([^)]*\)|%(?![0-9A-Fa-f]{2}%)[A-Za-z_]\w*%|(?<![^:;=\s])~\w*(?=[/\\])"


def under_home(word: str) -> str | None:
    """The rest of a path that starts at the home folder."""
    found = _HOME.fullmatch(word)
    return None if found is None else found[1] or ""


def note_on_quoted(*words: str) -> str | None:
    """For words that reach their program letter for letter, but for a leading home folder."""
    rests = (word if (rest := under_home(word)) is None else rest for word in words)
    return _note(re.findall(f"{_REFERENCE}|{_PLACEHOLDER}", " ".join(rests)))


def note_on_shell_line(line: str) -> str | None:
    return _note(re.findall(_PLACEHOLDER, line))


def _note(unfilled: list[str]) -> str | None:
    return f"not filled in, so edit by hand if need be: {', '.join(dict.fromkeys(unfilled))}" if unfilled else None
