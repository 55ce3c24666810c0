"""The first release's scheduler, for the plans that were stored under it. Its tasks must never change."""
