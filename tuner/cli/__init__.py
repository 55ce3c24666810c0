"""The `cudnn-tuner` command. Its modules import optuna and the GPU's libraries only once they are needed."""

from tuner.cli.app import main

__all__ = ["main"]
