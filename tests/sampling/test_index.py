"""The slots' index, against a plain record of what each slot was last given."""

import numpy as np
import pytest

from jaxprefix.sampling.index import SlotIndex


@pytest.mark.parametrize("seed", range(10))
def test_a_written_slot_holds_its_own_prefix_whatever_is_claimed_released_and_evicted(seed):
    random = np.random.default_rng(seed)
    index = SlotIndex(40)
    contents = {}
    held = []
    reused = 0
    for _ in range(400):
        inputs = random.integers(0, 3, random.integers(1, 12))
        while index.cost(inputs) > index.room or len(held) > 5:
            index.release(held.pop(random.integers(len(held)))[1])
        path = index.claim(inputs)
        held.append((inputs, path))
        reused += index.is_written[path].sum()
        for depth, slot in enumerate(path):
            if not index.is_written[slot]:
                contents[slot] = inputs[: depth + 1].tolist()
                index.is_written[slot] = True

        prefixes = [(row[: depth + 1].tolist(), slot) for row, slots in held for depth, slot in enumerate(slots)]
        assert all(contents[slot] == prefix for prefix, slot in prefixes)
        assert index.room == 40 - len({tuple(prefix) for prefix, _ in prefixes})
    assert reused > 400
