"""Recordings, the units that a model spells words in, and the graphs that it decodes through."""
