"""Saved models name `Memo` here."""

from tuner.torch.eager.modules import Memo

__all__ = ["Memo"]
