"""Show a run folder as one HTML page."""

from jaxprefix.viewing.page import write_page

__all__ = ["write_page"]
