"""How values read as text, in the terminal and in reports alike."""

from collections.abc import Callable, Iterable, Sequence

from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Candidate, Trial

_WIDEST_COLUMN = 200


def plain(text: str) -> str:
    """Spell out control characters, so that a name can neither break a row nor steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def error_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def column_widths(rows: Iterable[Sequence[str]], measure: Callable[[str], int] = len) -> list[int]:
    """A very long cell does not count: it pushes its own row out, and pads no other."""
    return [
        max((width for width in map(measure, column) if width <= _WIDEST_COLUMN), default=0)
        for column in zip(*rows, strict=True)
    ]


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_time(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    if time_us < 999.95:
        return f"{time_us:.1f} us"
    return f"{time_us / 1e3:.2f} ms" if time_us < 999_995 else f"{time_us / 1e6:.2f} s"


def format_bytes(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "-"
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            size = size_bytes / 2**power
            return f"{size:.1f} {unit}" if size < 99.95 else f"{size:.0f} {unit}"
    return f"{size_bytes} B"


def label(name: str, problem: AnyProblem, count: int = 1) -> str:
    return plain(name or describe(problem)) + (f" (x{count})" if count > 1 else "")


def noisy_mark(winner: Trial) -> str:
    return " (noisy)" if winner.noisy else ""


def candidate_text(candidate: Candidate, knobs: bool = True) -> str:
    if candidate.formulation != AS_GIVEN:
        return str(candidate) if knobs else candidate.formulation
    return " | ".join(str(config) if knobs else f"engine {config.engine}" for config in candidate.configs)


def platform_text(platform: Platform) -> str:
    return f"{platform.device.name}, cuDNN {platform.libraries.cudnn}"


def limits_text(limits: Limits) -> str:
    sizes = (("workspace", limits.max_workspace_bytes), ("shared memory", limits.max_shared_memory_bytes))
    words = [f"{name} {format_bytes(size)}" for name, size in sizes if size is not None]
    words += ["deterministic"] * limits.deterministic + ["TF32"] * limits.allow_tf32
    words += ["cold L2"] * limits.cold_l2 + ["fast accumulation"] * limits.fast_accumulation
    return ", ".join(words) or "default"
