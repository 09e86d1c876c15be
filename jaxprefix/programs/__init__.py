"""Prefix programs: plan a tree on the host, and run each of its tokens once on the device."""

from jaxprefix.programs.program import Program, prefix_program, score
from jaxprefix.programs.replay import Replay
from jaxprefix.programs.rows import Prompts, pad_rows

__all__ = ["Program", "Prompts", "Replay", "pad_rows", "prefix_program", "score"]
