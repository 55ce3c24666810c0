"""Whole models: built from cached plans, served by runtimes, and saved in one file."""
