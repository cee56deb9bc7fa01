"""The status of the C ABI for which Python has no exception of its own."""

from __future__ import annotations

from collections.abc import Mapping


class UnsupportedError(ValueError):
    """The arguments are valid, but this build cannot run them on their device.

    Attributes:
        objections: the reason of each native back end that declined, by its name. Empty if none was asked.
    """

    def __init__(self, message: str, objections: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.objections = dict(objections or {})
