"""Saved models name `_blank` here."""

from tuner.torch.eager.modules import _blank

__all__ = ["_blank"]
