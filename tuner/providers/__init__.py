"""The providers of engines."""
