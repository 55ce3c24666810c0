"""Tuning on many GPUs. Agents search, and the process that started them keeps the cache."""
