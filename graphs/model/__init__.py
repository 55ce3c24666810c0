"""A graph of many operations as a schedule of problems and kernels, with its memory and weights."""
