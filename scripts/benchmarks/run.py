"""Run the benchmarks on the device that is present, beside the peers that are installed, and print their tables.

It needs no network: the weights are random, in the shapes of the published models.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
from shapes import save_random_checkpoint
from timing import alone

from jaxprefix.kernels.platform import Platform

# Each script's arguments, and the GB of device memory that it needs.
BENCHMARKS = {
    "prefix_speed": (["{model}"], 8),
    "decoding_speed": (["{model}"], 8),
    "trainer_speed": (["{model}"], 12),
    "agent_speed": ([], 12),
    "sharing_curve": (["{picture}"], 2),
    "tree_size": ([], 5),
    "host_growth": ([], 0),
    "chat_loading": ([], 0),
    "run_costs": (["{model}"], 6),
    "family_speed": ([], 6),
    "looped_speed": ([], 2),
    "ouro_size": ([], 16),
    "gpu_counts": ([], 0),
    "automata_speed": (["ctc", "rnnt", "sparse", "dense", "expected", "scaling"], 6),
    "speech_speed": ([], 4),
}
ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Large arrays get huge pages, for every contender alike.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # float32 is float32 on an accelerator too, as it is in torch.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Leaves room for torch.
}


def describe_device() -> tuple[str, float, str]:
    """The device in words, the GB that JAX may use on it, and its platform."""
    platform = Platform.current()
    gigabytes = platform.memory / 1e9
    kind = jax.local_devices()[0].device_kind
    return f"{kind}, {gigabytes:.0f} GB, {os.cpu_count()} cores, jax {jax.__version__}", gigabytes, platform.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help=f"By default all: {', '.join(BENCHMARKS)}.")
    parser.add_argument("--picture", default="runs/speed-up.png", help="Where sharing_curve draws.")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(BENCHMARKS)
    if unknown:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    os.environ.update(ENVIRONMENT | os.environ)
    # Asked in another process, so that this one holds no accelerator.
    device, gigabytes, _ = alone(describe_device)
    failed = []
    print(device)
    Path(arguments.picture).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as model:
        alone(save_random_checkpoint, Path(model))
        for name in arguments.names:
            words, needed = BENCHMARKS[name]
            print(f"\n## {name}", flush=True)
            if needed > gigabytes:
                print(f"Skipped: it needs {needed} GB.")
                continue
            command = [
                sys.executable,
                Path(__file__).with_name(f"{name}.py"),
                *(w.format(model=model, **vars(arguments)) for w in words),
            ]
            failed += [name] if subprocess.run(command).returncode else []
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
