"""How every benchmark here measures and reports."""

import concurrent.futures
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

RACE = ["Work", "Against", "Ours, s", "Theirs, s", "Speed-up", "Its range"]
WITHOUT_PEERS = "JAXPREFIX_BENCH_WITHOUT_PEERS"  # If this variable is set, no peer counts as installed.


def rounds(
    contenders: Mapping[str, Callable[[], object]], repeats: int = 5, results: dict[str, object] | None = None
) -> dict[str, list[float]]:
    """Time each contender after one warm-up call, taking turns so that a slow spell of the machine hits them alike.

    Each one's last result is left in `results`, to be checked.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(1 + repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
            if results is not None and number == repeats:
                results[name] = result
            del result
    return {name: runs[1:] for name, runs in seconds.items()}


def median_seconds(*arguments: Any, **options: Any) -> dict[str, float]:
    """The median of each contender's `rounds`."""
    return {name: statistics.median(runs) for name, runs in rounds(*arguments, **options).items()}


def race(work: str, peer: str, ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    """A row of `RACE`: the medians, their ratio, and the least and the greatest ratio within a round."""
    a = statistics.median(ours)
    b = statistics.median(theirs)
    ratios = [y / x for x, y in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    return [work, peer, f"{a:.3g}", f"{b:.3g}", f"{b / a:.2f}", spread]


def alone(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` in a new process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def installed(*packages: str) -> bool:
    return WITHOUT_PEERS not in os.environ and all(map(importlib.util.find_spec, packages))


def scratch_bytes(jitted: Callable[..., object], *args: object, **kwargs: object) -> int:
    """The temporary memory of a jitted function on these arguments, from the compiler's own analysis."""
    return jitted.lower(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes


def resident_bytes(field: str = "VmRSS") -> int:
    """The process's memory now, or with `VmHWM` at its peak, as Linux counts it."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def device_bytes(*, peak: bool = False) -> int:
    """The memory in use on the device; for a CPU, in the process."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use" if peak else "bytes_in_use"]
    return resident_bytes("VmHWM" if peak else "VmRSS")


def table_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def table_head(header: Sequence[str]) -> str:
    return f"\n{table_row(header)}|{'---|' * len(header)}\n"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, a row at a time as they are measured."""
    print(table_head(header), end="", flush=True)
    for row in rows:
        print(table_row(row), end="", flush=True)
