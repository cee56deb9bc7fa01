"""What a call says when it takes a slower way."""

import warnings

FALLING = "blocksieve is using its slower back end 'torch' because"


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if "blocksieve" in str(warning.message)]
