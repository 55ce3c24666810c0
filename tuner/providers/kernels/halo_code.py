"""The generated part of the halo kernels."""

from collections.abc import Mapping, Sequence

from tuner.graphs.problem import Problem
from tuner.providers.kernels.compiler import read_code
from tuner.providers.kernels.halo_tiling import Axes, Tile, lifted, tensor_fields, vector_width
from tuner.providers.kernels.prelude import epilogue_expression

Constants = Mapping[str, int | Mapping[str, int]]


def halo_code(
    files: Sequence[str], problem: Problem, constants: Constants, axis: int = 1, vector: int = 1
) -> str:
    """The whole code of a kernel that writes `vector` results at a time along `axis`.

    A constant that is a mapping becomes a struct.
    """
    declared = {**constants, "VECTOR": vector, "OUT": tensor_fields(lifted(problem.out))}
    operands = [lifted(operand) for operand in problem.inputs[2:]]
    for number, operand in enumerate(operands):
        is_whole = vector_width(operand, axis, vector) == vector
        declared[f"Layout{number}"] = {
            **tensor_fields(operand),
            "STEP": operand.strides[axis],
            "WHOLE": is_whole,
        }
    listed = (f"F({number}, {operand.dtype}, Layout{number})" for number, operand in enumerate(operands))
    prelude = [
        f"typedef {problem.dtype} Source; typedef {problem.out.dtype} Target;",
        *(_declaration(name, value) for name, value in declared.items()),
        f"#define FOR_OPERANDS(F) {' '.join(listed)}",
        f"#define EPILOGUE(x, OPERAND) {epilogue_expression(problem.epilogue, 0)}",
    ]
    headers = read_code("common.cuh", "activations.cuh", "mma.cuh")
    return "\n".join([headers, *prelude, read_code("halo_output.cuh", *files)])


def tile_constants(axes: Axes, tile: Tile) -> Constants:
    """What halo_tile.cuh needs to know of the tiles."""
    fields = [{}, *({name.upper(): value for name, value in axis._asdict().items()} for axis in axes)]
    each = zip("NDHW", fields, tile.sizes, tile.counts, strict=True)
    structs = {name: {**own, "TILE": size, "TILES": count} for name, own, size, count in each}
    return {**structs, "ROWS": tile.rows, "FLAT": tile.flat}


def _declaration(name: str, value: int | Mapping[str, int]) -> str:
    if isinstance(value, int):
        return f"constexpr int {name} = {int(value)};"
    fields = ", ".join(f"{field} = {int(each)}" for field, each in value.items())
    return f"struct {name} {{ static constexpr int {fields}; }};"
