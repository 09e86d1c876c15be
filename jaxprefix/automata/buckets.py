"""The few sizes that arrays are padded to, so that batches of similar size share a compiled program."""

__all__ = ["bucket"]


def bucket(count: int, per_doubling: int, smallest: int) -> int:
    """Round `count` up to one of `per_doubling` evenly spaced sizes between two powers of two."""
    bits = (max(count, 2) - 1).bit_length()
    power_below = 2 ** (bits - 1)
    step = max(power_below // per_doubling, 1)
    num_steps = (count + step - 1) // step
    return max(num_steps * step, smallest)
