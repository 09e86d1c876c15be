"""`python -m jaxprefix`."""

from jaxprefix.cli.main import main

main()
