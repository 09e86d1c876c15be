"""Run `jaxprefix train`: `python scripts/train.py CONFIG [key=value ...]`."""

import sys

from jaxprefix.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
