"""Saved models name `Memo` here."""

from tuner.torch.eager.tables import Memo

__all__ = ["Memo"]
