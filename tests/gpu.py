"""Whether this machine has a usable GPU."""

from functools import cache

import tuner
from tuner.providers.platform import live_platform


@cache
def why_no_gpu():
    try:
        live_platform()
    except tuner.UnavailableError as error:
        return str(error)
    return ""
