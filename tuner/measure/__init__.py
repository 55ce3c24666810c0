"""Measuring candidates: worker processes, verification, timing and replay."""
