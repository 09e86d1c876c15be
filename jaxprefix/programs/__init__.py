"""Prefix programs: plan a tree on the host, and run each of its tokens once on the device."""

from jaxprefix.programs.program import Program, Replay, prefix_program, score

__all__ = ["Program", "Replay", "prefix_program", "score"]
