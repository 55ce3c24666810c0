"""The real runner, forecaster and compilers on a device profile, where nothing can be run."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from tuner.knob_spaces.platform import Platform
from tuner.measure import gpu_runner
from tuner.providers import platform as describing
from tuner.providers.registry import Providers
from tuner.tuning import ahead, forecaster, live, models


class Forecaster(forecaster.Forecaster):
    def __init__(self, platform: Platform, ordinal: int) -> None:
        self.platform, self._providers = platform, Providers.for_profile("h100")


def install(setattr=setattr, service="Deviceless"):
    platform = Providers.for_profile("h100").platform
    for module in (describing, gpu_runner, models):
        setattr(module, "live_platform", lambda ordinal: platform)
    setattr(live, "platform_of", lambda ordinal: platform)
    setattr(gpu_runner, "Turns", lambda ordinal: SimpleNamespace(waited_s=0, take=nullcontext))
    setattr(
        gpu_runner, "GpuRunner", partial(gpu_runner.GpuRunner, service=f"tests.measure.services:{service}")
    )
    setattr(gpu_runner, "_shared", {})
    setattr(ahead, "_FORECASTER", f"{__name__}:Forecaster")
