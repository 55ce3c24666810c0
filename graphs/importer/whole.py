"""A whole ONNX model as a graph, or one error with all that stands in the way."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx import defs

from tuner.graphs.arguments import suggestion
from tuner.graphs.errors import InputError
from tuner.graphs.importer import Imported, Size
from tuner.graphs.importer.draft import ONNX_DTYPES, type_name
from tuner.graphs.importer.files import Tensors, parse, read_file
from tuner.graphs.importer.finishing import Finisher
from tuner.graphs.importer.interpreter import Interpreter, Opaque, Refusal
from tuner.graphs.importer.sizes import Sizes

FIRST_OPSET = 9


def import_whole(path: Path, dims: Mapping[str, Size], batch: Size | None, dtype: str | None) -> Imported:
    model = parse(read_file(path))
    sizes, tensors = Sizes(model.graph, dims, batch), Tensors(path)
    _check_given(sizes, batch)
    if sizes.unset:
        raise _unset(sizes, Interpreter(model, sizes, tensors).refusals)
    try:
        return finish(model, Interpreter(model, sizes, tensors, sizes.batch_sizes), dtype)
    except InputError as error:
        if not sizes.batch_sizes:
            raise
        finish(model, Interpreter(model, sizes, tensors), dtype)  # this finds all that no batch would mend
        way_out = (
            f"That is for a range of batch sizes. It does import for one, such as {sizes.batch_sizes[-1]}"
        )
        raise InputError(f"{error}\n{way_out}") from None


def finish(model: Any, interpreter: Interpreter, dtype: str | None) -> Imported:
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=None)
    if (
        opset is not None
        and opset < FIRST_OPSET
        and not all(_is_unchanged(n, opset) for n in model.graph.node)
    ):
        raise InputError(
            f"it has opset {opset}, and opsets from {FIRST_OPSET} on are read; "
            "export it again, or convert it with onnx.version_converter"
        )
    if interpreter.refusals:
        raise InputError(_listed(interpreter.refusals))
    draft, outputs = interpreter.draft, {}
    for each in model.graph.output:
        result, code = interpreter.scope[each.name], each.type.tensor_type.elem_type
        try:
            if isinstance(result, Opaque) or (code and code not in ONNX_DTYPES):
                raise InputError(f"{type_name(code)} values are not supported; cast them in the model")
            outputs[each.name] = draft.value(result)
        except InputError as error:
            raise InputError(f"output {each.name!r}: {error}") from None
    if not outputs:
        raise InputError("it has no output")
    finisher = Finisher(draft, outputs, dtype)
    return Imported(finisher.graph, finisher.constants, tuple(draft.notes))


def _is_unchanged(node: Any, opset: int) -> bool:
    """Whether an older opset's operator means what it does in the first that is read."""
    try:
        return defs.get_schema(node.op_type, FIRST_OPSET).since_version <= opset
    except (defs.SchemaError, TypeError):
        return False


def _check_given(sizes: Sizes, batch: Size | None) -> None:
    for name in sizes.unknown:
        way_out = suggestion(str(name), sizes.symbols) if sizes.symbols else "all its sizes are fixed"
        raise InputError(f"it has no symbolic size {name!r}; {way_out}")
    if batch is not None and not sizes.has_batch:
        fixed = [dim.dim_value for each in sizes.inputs for dim in each.type.tensor_type.shape.dim[:1]]
        if batch not in fixed:
            raise InputError(
                f"its batch size is fixed{f' at {fixed[0]}' if fixed else ''}; give no batch, "
                "or export it with a symbolic one"
            )


def _unset(sizes: Sizes, refusals: list[Refusal]) -> InputError:
    """Nobody should look up sizes for a model that cannot run anyway."""
    entries = ", ".join(f"{name!r}: ..." for name in sizes.unset)
    text = f"it has symbolic sizes; give {', '.join(sizes.options)}, or in Python dims={{{entries}}}"
    unknown = [each for each in refusals if not each.reason]
    return InputError(f"{text}. Besides, {_listed(unknown)}" if unknown else text)


def _listed(refusals: Iterable[Refusal]) -> str:
    kinds: dict[str, list[Refusal]] = {}
    for each in refusals:
        kinds.setdefault(each.kind, []).append(each)
    lines = ["these parts of it are not supported; export it without them, or cut it before them:"]
    for kind, found in sorted(kinds.items(), key=lambda pair: -len(pair[1])):
        reasons = {each.reason: each.place for each in reversed(found) if each.reason}
        told = [f"{place}: {reason}" for reason, place in reversed(reasons.items())][:3]
        lines.append(f"  {len(found):,} x {kind}" + (f" ({'; '.join(told)})" if told else ""))
    if any(kind.rpartition(".")[2].startswith("QLinear") or kind.endswith("Integer") for kind in kinds):
        lines.append("Quantise it statically, with onnxruntime's quant_format=QuantFormat.QDQ.")
    return "\n".join(lines)
