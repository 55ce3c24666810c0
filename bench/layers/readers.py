"""Times the workload readers on long lists, to show that their time grows with the length and no faster.

python -m bench.layers.readers [--lines 100000] [--output FILE]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tuner.graphs.readers import read_workloads, workload_text
from tuner.graphs.workload import Defaults

REPEATED_PROBLEMS = 50

# Each format's header, and the line of a problem with `c` channels.
FORMATS: dict[str, tuple[str, Callable[[int], str]]] = {
    "csv conv": ("n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w", lambda c: f"8,{c},56,56,64,3,3,1,1,2,2"),
    "csv matmul": ("m,n,k,trans_a,trans_b", lambda c: f"128,1024,{c},0,1"),
    "words": ("", lambda c: f"conv n=8 c={c} h=56 w=56 k=64 r=3 s=3 pad=1"),
    "toml": ("", lambda c: f"[[matmul]]\nm = 128\nn = 1024\nk = {c}"),
    "miopen": (
        "",
        lambda c: (
            f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 8 -c {c} -H 56 -W 56 "
            "-k 64 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"
        ),
    ),
    "benchdnn": ("", lambda c: f'mb8ic{c}ih56oc64oh56kh3ph1n"layer*2"'),
    "tunableop": ("", lambda c: f"GemmAndBiasTunableOp_Half_TN,tn_1024_128_{c}_ld_{c}_{c}_1024"),
}


def workload(format: str, entries: int, distinct: int, folder: Path) -> Path:
    path = folder / "workload"
    if format == "json":
        items = read_workloads([str(workload("csv conv", distinct, distinct, folder))], Defaults())
        path.write_text(workload_text((items[i % distinct] for i in range(entries)), "json"))
    else:
        header, line = FORMATS[format]
        path.write_text("\n".join([header, *(line(2 + i % distinct) for i in range(entries))]))
    return path


def read_time_s(path: Path, distinct: int) -> float:
    """Processor time, so that other work on the machine counts as little as possible."""
    start = time.process_time()
    items = read_workloads([str(path)], Defaults())
    time_s = time.process_time() - start
    if len(items) != distinct:
        raise SystemExit(f"read {len(items)} distinct problems, not {distinct}")
    return time_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000, help="entries in the longer list")
    parser.add_argument("--output", type=Path, help="where to write the times as JSON")
    arguments = parser.parse_args()
    lengths, results = (arguments.lines // 4, arguments.lines), []
    print(f"{'format':<12}{'problems':<10}{lengths[0]:>10,}{lengths[1]:>10,}  growth (4 is linear)")
    with tempfile.TemporaryDirectory() as folder:
        for format in (*FORMATS, "json"):
            for kind in ("repeated", "distinct"):
                times_s = []
                for entries in lengths:
                    distinct = entries if kind == "distinct" else min(entries, REPEATED_PROBLEMS)
                    times_s.append(read_time_s(workload(format, entries, distinct, Path(folder)), distinct))
                results.append({"format": format, "problems": kind, "entries": lengths, "times_s": times_s})
                short, long = times_s
                print(f"{format:<12}{kind:<10}{short:>8.2f} s{long:>8.2f} s{long / short:>8.1f}", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
