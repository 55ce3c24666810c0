"""The root of the project's exceptions, here so that every package can raise them."""


class TunerError(Exception):
    """Base of every exception that cudnn-tuner raises."""


class InputError(TunerError, ValueError):
    """An argument, graph, workload or file is not valid."""
