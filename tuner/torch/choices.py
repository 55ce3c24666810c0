"""An optimized layer's table. Saved models name the class, so it keeps its name and place."""

from collections.abc import Hashable, Sequence
from typing import Any

from tuner import memo


class Memo(memo.Memo):
    last_expired: Sequence[Any] = ()  # for `summary`, until the layer looks a plan up again

    def expire(self, source: Hashable) -> list[Any]:
        expired = super().expire(source)
        self.last_expired = [*self.last_expired, *expired]
        return expired
