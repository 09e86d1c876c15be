"""Ten minutes on one card: check parity, and then time the gradient, decoding, a GRPO step and CTC beside their peers.

It needs no network: the weights are random, in Qwen3-0.6B's shapes. Each part has its own process and time limit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_parts import FULL, TINY
from run import describe_device
from shapes import save_random_checkpoint
from timing import RACE, WITHOUT_PEERS, alone, table_head

SECONDS = 570
_REHEARSAL_SECONDS = 3600  # A rehearsal must not fail because its machine is slow.
# The share of the time that is left which each part may take, so that one that ends early leaves more for the rest.
SHARES = {"parity": 0.25, "gradient": 0.4, "decoding": 0.3, "ctc": 0.3, "grpo": 1.0}
PARITY = ["Parity", "Against", "Relative error", "Bound"]
_TIMED_OUT = 124  # The exit status of `timeout`.


class Page:
    """Markdown that is printed, and saved, as it is measured."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self._path = path

    def write(self, text: str) -> None:
        print(text, end="", flush=True)
        with self._path.open("a") as file:
            file.write(text)


def run_part(name: str, arguments: list[str], seconds: float, page: Page) -> str | None:
    """Copy the part's rows to the page, and say what went wrong, if anything did."""
    script = str(Path(__file__).with_name("gpu_parts.py"))
    command = ["timeout", f"{max(seconds, 1):.0f}", sys.executable, script, name, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            page.write(line)
    if process.returncode == _TIMED_OUT:
        return f"{name} was stopped after {seconds:.0f} s."
    return f"{name} failed." if process.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHARES), help=f"By default all: {', '.join(SHARES)}.")
    parser.add_argument("--tiny", action="store_true", help="Rehearse at a tiny size, which needs no GPU.")
    parser.add_argument("--without-torch", action="store_true", help="Leave out torch and TRL, even if installed.")
    parser.add_argument("--output", type=Path, default=Path("runs/bench-gpu.md"), help="Where the table is written.")
    options = parser.parse_args()
    unknown = set(options.names) - set(SHARES)
    if unknown:
        parser.error(f"there is no part {unknown.pop()!r}")
    deadline = time.monotonic() + (_REHEARSAL_SECONDS if options.tiny else SECONDS)
    if options.without_torch:
        os.environ[WITHOUT_PEERS] = "1"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # This leaves room for torch.
    device, _, platform = alone(describe_device)
    if platform == "cpu" and not options.tiny:
        sys.exit("JAX sees no GPU. Install the cuda extra, or pass --tiny to rehearse on this CPU.")

    scale = TINY if options.tiny else FULL
    page = Page(options.output)
    page.write(f"# {device}\n\nRandom weights in the shapes of {scale.name}.\n")
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        alone(save_random_checkpoint, Path(folder), scale.model)
        header = None
        for name in (name for name in SHARES if name in options.names):
            wanted = PARITY if name == "parity" else RACE
            if header != wanted:
                header = wanted
                page.write(table_head(header))
            seconds = SHARES[name] * (deadline - time.monotonic())
            fault = run_part(name, [folder, "tiny" if options.tiny else "full"], seconds, page)
            if fault:
                faults.append(fault)
    if faults:
        page.write(f"\n{' '.join(faults)}\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
