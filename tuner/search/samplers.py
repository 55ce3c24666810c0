"""The samplers that users give, by name or as objects. Importing this module does not import optuna."""

from copy import deepcopy
from importlib.util import find_spec
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tuner.errors import InputError
from tuner.search.importing import import_optuna

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

NAMES = {"tpe": "TPESampler", "random": "RandomSampler", "gp": "GPSampler", "nsga2": "NSGAIISampler"}

_unused: "WeakKeyDictionary[BaseSampler, BaseSampler]" = WeakKeyDictionary()


def checked_sampler(sampler: "BaseSampler | str | None") -> "BaseSampler | str | None":
    """Refuses a sampler before any GPU time is spent. None is the default one."""
    if sampler is None or (isinstance(sampler, str) and sampler == "default"):
        return None
    import_optuna()
    from optuna.samplers import BaseSampler, GPSampler

    if not isinstance(sampler, BaseSampler) and not (isinstance(sampler, str) and sampler in NAMES):
        raise InputError(
            f"sampler must be one of default, {', '.join(NAMES)}, or an optuna sampler such as "
            f"optuna.samplers.TPESampler(seed=0), not {sampler!r}"
        )
    is_gp = sampler == "gp" or isinstance(sampler, GPSampler)
    if is_gp and (missing := " ".join(name for name in ("scipy", "torch") if not find_spec(name))):
        raise InputError(
            f"the gp sampler needs scipy and torch; pip install {missing}, or choose another sampler"
        )
    return sampler


def sampler_for(sampler: "BaseSampler | str | None", seed: int) -> "BaseSampler | None":
    """For one search. A sampler remembers its first study's parameters, so later ones get it as it was."""
    import optuna

    if sampler is None:
        return None
    if isinstance(sampler, str):
        return getattr(optuna.samplers, NAMES[sampler])(seed=seed % 2**32)
    if sampler in _unused:
        return deepcopy(_unused[sampler])
    _unused[sampler] = deepcopy(sampler)
    return sampler
