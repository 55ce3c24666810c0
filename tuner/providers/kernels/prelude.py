"""The generated part of a gather kernel: its constants, its index functions and its epilogue."""

from collections.abc import Mapping, Sequence
from math import gcd, isinf

from tuner.graphs.problem import Step
from tuner.providers.kernels.compiler import read_code
from tuner.providers.kernels.indexing import FIRST_OPERAND, SOURCE, TARGET, Loop, Nest, Quotient, field_form


def gather_code(
    template: str,
    nest: Nest,
    epilogue: Sequence[Step],
    constants: Mapping[str, int],
    operand_widths: Sequence[int],
    functions: Sequence[str],
) -> str:
    """The whole code of a kernel. `place.cuh` describes what the prelude defines."""
    source, target = nest.tensors[SOURCE].dtype, nest.tensors[TARGET].dtype
    operands = zip(nest.tensors[FIRST_OPERAND:], operand_widths, strict=True)
    listed = (
        f"F({FIRST_OPERAND + n}, {tensor.dtype}, {width})" for n, (tensor, width) in enumerate(operands)
    )
    tests = [f"p.at[{len(nest.tensors) + n}] < {check[0].limit}u" for n, check in enumerate(nest.checks)]
    origin = ", ".join(f"Index({nest.origin[field]})" for field in nest.fields)
    prelude = [
        "typedef u64 Index; typedef i64 Offset;"
        if nest.needs_64_bits
        else "typedef u32 Index; typedef int Offset;",
        f"typedef {source} Source; typedef {target} Target;",
        f"constexpr bool MOVES_BITS = {int(source == target and not epilogue and not nest.sums)};",
        *(f"constexpr Offset {name} = {value};" for name, value in constants.items()),
        f"struct Place {{ Index at[{len(nest.fields)}]; }};",
        f"DEVICE Place origin() {{ return {{{{{origin}}}}}; }}",
        f"DEVICE bool inside(Place p) {{ return {' & '.join(f'({test})' for test in tests) or 'true'}; }}",
        *functions,
        f"#define FOR_OPERANDS(F) {' '.join(listed)}",
        f"#define EPILOGUE(x, OPERAND) {epilogue_expression(epilogue, FIRST_OPERAND)}",
    ]
    return "\n".join([read_code("common.cuh", "activations.cuh"), *prelude, read_code("place.cuh", template)])


def epilogue_expression(epilogue: Sequence[Step], first_operand: int) -> str:
    """The steps applied to `x`, with `OPERAND(number)` for each operand in turn."""
    expression, number = "x", first_operand
    for step in epilogue:
        arguments = [expression]
        if step.operand:
            arguments.append(f"OPERAND({number})")
            number += 1
        arguments += map(float_literal, step.numbers)
        expression = f"step_{step.kind}({', '.join(arguments)})"
    return expression


def float_literal(number: float) -> str:
    if isinf(number):
        return f"{'-' * (number < 0)}__uint_as_float(0x7f800000u)"
    return f"float({number!r})"


def place_function(name: str, nest: Nest, loops: Sequence[Loop], vector: int = 1) -> str:
    """A function giving what `loops` add to a place at their flat index `i * vector + j`."""

    def divided(divisor: int) -> str:
        # Cancelling here lets the compiler see which quotients the elements of a vector share.
        common = gcd(divisor, vector)
        return f"((i * {vector // common}u + j / {common}u) / {divisor // common}u)"

    def value(q: Quotient) -> str:
        if not q.size:
            return divided(q.divisor)
        return f"(({divided(q.divisor)} % {q.size}u + {q.shift}u) / {q.digit_divisor}u)"

    fields = []
    for field in nest.fields:
        form = field_form(loops, field)
        terms = [f"Index({factor}) * {value(quotient)}" for quotient, factor in form.terms.items()]
        fields.append("    " + " + ".join([f"Index({form.offset})", *terms]))
    return f"DEVICE Place {name}(Index i, Index j = 0) {{ return {{{{\n" + ",\n".join(fields) + "\n}}; }"
