import numpy as np
import pytest
import soundfile

from jaxprefix import InputError
from jaxprefix.automata.buckets import bucket
from jaxprefix.speech.audio import read_manifest
from jaxprefix.speech.batches import epoch_batches, spec_augment
from tests.runs import write_rows
from tests.speech.tones import RATE, say


def recording(folder, **row):
    return read_manifest(write_rows(folder / "rows.jsonl", [row]))[0]


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 22_050), ("flac", 8000), ("mp3", 44_100), ("ogg", 48_000)])
def test_any_format_rate_and_channels_give_the_same_sound(suffix, rate, tmp_path):
    sound = say("ab ca", rate)
    soundfile.write(tmp_path / f"a.{suffix}", np.c_[1.5 * sound, 0.5 * sound], rate)
    got = recording(tmp_path, audio_filepath=f"a.{suffix}", offset=0.1, duration="0.3").samples(RATE)
    np.testing.assert_allclose(got, say("ab ca")[800:3200], atol=0.2)
    assert np.corrcoef(got, say("ab ca")[800:3200])[0, 1] > 0.99


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio_filepath": "none.wav"}, "there is no file"),
        ({"audio_filepath": "zero.wav"}, "the file is empty"),
        ({"audio_filepath": "silent.wav"}, "is empty at this offset"),
        ({"audio_filepath": "rows.jsonl"}, "cannot be read as audio"),
        ({"audio_filepath": "cut.flac"}, "cannot be read as audio"),
        ({"audio_filepath": "nan.wav"}, "not finite"),
        ({"audio_filepath": "whole.flac", "offset": 99}, "is empty at this offset.*lasts"),
        ({"audio_filepath": "whole.flac", "duration": "1,5"}, "duration must be a number"),
    ],
)
def test_a_bad_recording_is_named_with_its_line(row, message, tmp_path):
    (tmp_path / "zero.wav").touch()
    soundfile.write(tmp_path / "silent.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), RATE, "FLOAT")
    soundfile.write(tmp_path / "whole.flac", say("abc " * 9), RATE)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:9000])
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{message}"):
        recording(tmp_path, **row).samples(RATE)


def test_an_epoch_has_each_row_once_in_batches_of_like_length():
    buckets = np.array([bucket(n, per_doubling=2, smallest=16) for n in range(1, 130)])
    assert sorted(set(buckets)) == [16, 24, 32, 48, 64, 96, 128, 192]
    first, second = (epoch_batches(buckets, 4, 0, epoch) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == list(range(129))
    assert max(len(set(buckets[batch])) for batch in first) <= 2
    assert set(map(frozenset, first)) != set(map(frozenset, second))


def test_masks_are_whole_stripes_within_their_shares():
    ones = np.ones((100, 40))
    masked = spec_augment(np.random.RandomState(0), ones, masks=2, time_share=0.1, bin_share=0.2)
    times = masked.any(axis=1)
    bins = masked.any(axis=0)
    np.testing.assert_array_equal(masked, np.outer(times, bins))
    assert (80 <= times.sum() < 100, 24 <= bins.sum() < 40, ones.all()) == (True, True, True)
