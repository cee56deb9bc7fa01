"""Blocksieve and the checks here raise TypeError and ValueError. Callers of this interface expect other types."""

from __future__ import annotations

import re
from collections.abc import Mapping


class Rejecting:
    """A context that raises a bad argument's error again as `error_type`, with words replaced as `names` says."""

    def __init__(self, error_type: type[Exception], names: Mapping[str, str]) -> None:
        self._error_type = error_type
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (TypeError, ValueError)):
            message = re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), str(error))
            raise self._error_type(message) from None
