"""The few sizes that arrays are padded to, so that batches of similar size share a compiled program."""

__all__ = ["bucket"]


def bucket(count: int, per_doubling: int, smallest: int) -> int:
    """Round `count` up to one of `per_doubling` sizes between two powers of two."""
    power_below = 2 ** ((max(count, 2) - 1).bit_length() - 1)
    step = max(power_below // per_doubling, 1)
    return max(-(-count // step) * step, smallest)
