"""The cache: one file for each winner, found by its key."""

from tuner.cache.changes import explain_miss, missed_items, stale_items
from tuner.cache.entry import Entry, Key, Summary
from tuner.cache.store import Cache, open_cache

__all__ = ["Cache", "Entry", "Key", "Summary", "explain_miss", "missed_items", "open_cache", "stale_items"]
