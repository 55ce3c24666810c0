"""The shipped device profiles."""

from importlib.resources import files

from tuner.providers.platform import profile_device, read_profile

_NAMES = sorted(file.name.removesuffix(".json") for file in files("tuner").joinpath("data/devices").iterdir())
CARDS = {name: profile_device(read_profile(name)) for name in _NAMES}
MEASURED = ("h100", "h200")
