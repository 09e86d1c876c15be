import numpy as np

from jaxprefix.data import batch_indices, prefix_groups


def test_each_epoch_is_a_new_order_of_every_example():
    drawn = [index for batch in range(10) for index in batch_indices(10, 3, batch, seed=1)]
    epochs = [drawn[:10], drawn[10:20], drawn[20:]]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_rows_are_grouped_by_what_they_share_beyond_the_common_prefix():
    def row(document, length, question):
        return np.array([0] * 100 + [document] * length + [question] * 10)

    groups = prefix_groups([row(1, 40, 7), row(2, 40, 7), row(1, 40, 8), row(3, 5, 7), row(3, 5, 8)])
    assert groups[0] == groups[2]
    assert len(set(groups)) == 4


def test_groups_stay_together_and_every_row_is_as_likely_in_every_batch():
    groups = np.array([0, 1, 2] * 4 + [0] * 4)
    epochs = np.array([[batch_indices(16, 4, 4 * epoch + n, 0, groups) for n in range(4)] for epoch in range(400)])
    assert (np.sort(epochs.reshape(400, 16)) == np.arange(16)).all()
    assert (np.ptp(groups[epochs], axis=2) == 0).all()
    assert np.abs(np.bincount(epochs[:, 0].ravel()) - 100).max() < 35


def test_a_seeds_order_is_fixed_so_that_old_runs_resume():
    groups = np.array([0, 1, 2, 0, 1, 2, 0, 3])
    assert [batch_indices(8, 4, n, 42) for n in (2, 0, 1)] == [[1, 2, 5, 6], [4, 3, 7, 6], [0, 1, 5, 2]]
    assert [batch_indices(8, 4, n, 42, groups) for n in (2, 0, 1)] == [[6, 0, 3, 2], [4, 1, 3, 6], [0, 7, 5, 2]]
