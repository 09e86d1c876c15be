"""The same as `jaxprefix checkpoint restore RUN --step N`."""

import sys

from jaxprefix.cli.main import main

if __name__ == "__main__":
    main(["checkpoint", "restore", *sys.argv[1:]])
