"""How every benchmark here measures and reports."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], repeats: int = 5, results: dict[str, object] | None = None
) -> dict[str, float]:
    """Time each contender after one warm-up call, taking turns so that a slow spell of the machine hits them alike.

    Each one's last result is left in `results`, to be checked.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
            if results is not None:
                results[name] = result
    return {name: statistics.median(runs[1:]) for name, runs in seconds.items()}


def scratch_bytes(jitted: Callable[..., object], *args: object, **kwargs: object) -> int:
    """The temporary memory of a jitted function on these arguments, from the compiler's own analysis."""
    return jitted.lower(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under a line that names the device, a row at a time as they are measured."""
    print(f"\n{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header), flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
