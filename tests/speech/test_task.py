import json
import math
from pathlib import Path

import chex
import numpy as np
import pytest
import soundfile
import tgt

import jaxprefix as jp
from jaxprefix import automata
from tests.marks import long
from tests.runs import read_lines, task_of, write_rows
from tests.speech.tones import LETTER, PAUSE, RATE, manifest, say, speech_config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An HMM run with a lexicon, which had two rows that it could not use."""
    folder = tmp_path_factory.mktemp("speech")
    (folder / "lexicon.txt").write_text("AB a b\nca c a\nbca b c a\nbca(2) b a\n")
    config = speech_config(folder, "hmm", lexicon=str(folder / "lexicon.txt"))
    with open(config["data"]["train"], "a") as file:
        print(json.dumps({"audio_filepath": "rows 0.wav", "text": "cab"}), file=file)
        print(json.dumps({"audio_filepath": "rows 0.wav", "text": "ab " * 99}), file=file)
    jp.train(config)
    return folder / "run"


@pytest.mark.parametrize("task", ["ctc", long("lfmmi")])
def test_each_objective_learns_the_tones(task, tmp_path):
    jp.train(speech_config(tmp_path, task))
    first, *steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert (first["eval/wer"] > 0.5, steps[-1]["eval/wer"]) == (True, 0)
    assert min(step["loss"] for step in steps) >= 0


def test_bad_training_rows_are_counted_and_the_run_learns(run):
    first, *steps = read_lines(run / "metrics.jsonl")
    assert (first["data/train_rows_dropped"], steps[-1]["eval/wer"]) == (2, 0)
    assert all(math.isfinite(step["loss"]) and not step["skipped"] for step in steps)


def test_a_recording_that_breaks_later_is_skipped_without_a_nan(tmp_path, caplog):
    task = task_of(speech_config(tmp_path, "ctc"))
    (tmp_path / "rows 3.wav").write_text("no longer audio")
    grads, _, report = task.step(task.initial_model(), task.initial_state(), 0)
    chex.assert_tree_all_finite(grads.params)
    assert report.metrics["skipped_rows"] == 1
    assert "rows.jsonl:4: rows 3.wav cannot be read" in caplog.text


def test_a_step_and_an_evaluation_leave_the_task_as_it_was(tmp_path):
    task = task_of(speech_config(tmp_path, "ctc", num_masks=2))
    model = task.initial_model()
    attributes = dict(vars(task))
    first_grads, state, _ = task.step(model, task.initial_state(), 0)
    task.evaluate(model, state, 1, lambda *_: None)
    repeated_grads, _, _ = task.step(model, task.initial_state(), 0)
    assert vars(task) == attributes
    assert state == task.without_unfinished_work(state) == {}
    chex.assert_trees_all_equal(first_grads.params, repeated_grads.params)


def test_a_resume_repeats_the_straight_run_with_its_masks(tmp_path):
    config = speech_config(tmp_path, "ctc", num_masks=2, max_steps=4, lr_scheduler_type="constant")
    jp.train(config, max_steps=2)
    chex.assert_trees_all_equal(jp.train(config).params, jp.train(config, output_dir=str(tmp_path / "straight")).params)


def test_a_denominator_from_a_file_gives_the_loss_of_the_estimated_one(tmp_path):
    config = speech_config(tmp_path, "lfmmi") | {"model.states_per_token": 2}
    estimated = task_of(config)
    automata.write_openfst(estimated._criterion._denominator, tmp_path / "den.txt")
    read = task_of(config | {"denominator": str(tmp_path / "den.txt")})
    model = estimated.initial_model()
    _, _, wanted = estimated.step(model, estimated.initial_state(), 0)
    _, _, got = read.step(model, read.initial_state(), 0)
    assert got.metrics == pytest.approx(wanted.metrics, rel=1e-5)


def test_a_denominator_that_says_no_transcript_is_refused(tmp_path, caplog):
    (tmp_path / "den.txt").write_text("0 0 1 0\n0\n")
    with pytest.raises(jp.InputError, match="none of the 8 rows"):
        task_of(speech_config(tmp_path, "lfmmi", denominator=tmp_path / "den.txt"))
    assert "den.txt has no path for the transcript" in caplog.text


def test_training_on_from_a_run_decodes_the_new_words(run, tmp_path):
    (tmp_path / "lexicon.txt").write_text("cab c a b\n")
    data = {"train": manifest(tmp_path, ["cab"], "new")}
    task = task_of(speech_config(tmp_path, "hmm", model={"source": run}, data=data, lexicon=tmp_path / "lexicon.txt"))
    assert list(task._recognizer.grammar.words.values()) == ["cab"]


def test_transcribe_repeats_the_evaluation_and_goes_on_past_a_bad_row(run, command):
    assert command("checkpoint", "export", run, run.parent / "export")[0] == 0
    rows = read_lines(run.parent / "held out.jsonl")
    rows_file = write_rows(
        run.parent / "mixed.jsonl", [rows[0], {"audio_filepath": "none.wav"}, {"text": "ab"}, rows[1]]
    )
    wanted = [{name: row[name] for name in ("audio_filepath", "text")} for row in read_lines(run / "predictions.jsonl")]
    for model in (run, run.parent / "export"):
        status, results, errors = command("transcribe", model, rows_file)
        assert (status, results) == (1, wanted)
        assert "mixed.jsonl:2: there is no file" in errors
        assert "mixed.jsonl:3: the row has no audio_filepath.\nerror: 2 of the 4 rows failed" in errors


def test_align_writes_times_that_a_praat_reader_opens(run, command, tmp_path, capsys):
    soundfile.write(tmp_path / "my clip.wav", say("ab ca"), RATE)
    rows_file = write_rows(tmp_path / "rows.jsonl", [{"audio_filepath": "my clip.wav", "text": '"Ab," (ca)'}])
    status, (result,), _ = command("align", run, rows_file, "--format", "TextGrid", "--plot", "--output-dir", tmp_path)
    starts = [word["start"] for word in result["words"]]
    assert status == 0
    np.testing.assert_allclose(starts, [PAUSE, 2 * PAUSE + 2 * LETTER], atol=0.081)
    tier = tgt.read_textgrid(str(tmp_path / "1_my clip.TextGrid")).get_tier_by_name("words")
    assert [(x.text.replace('""', '"'), x.start_time) for x in tier] == list(
        zip(['"Ab,"', "(ca)"], starts, strict=True)
    )
    assert Path(tmp_path / "1_my clip.png").read_bytes().startswith(b"\x89PNG")
    again = "align", run, rows_file, "--format", "textgrid", "--output-dir", tmp_path
    assert command(*again)[0] == 0
    (tmp_path / "1_my clip.TextGrid").write_text("corrected by hand")
    assert "would be overwritten" in command(*again)[2]
    assert (tmp_path / "1_my clip.TextGrid").read_text() == "corrected by hand"

    _, lines, _ = command("align", run, rows_file, "--format", "ctm", parse=str.split)
    assert [(line[0], float(line[2]), line[4]) for line in lines] == [
        ("my_clip", starts[0], '"Ab,"'),
        ("my_clip", starts[1], "(ca)"),
    ]


def test_a_model_of_the_other_kind_is_refused(run, chat_model, command, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "audio_filepath": "a.wav"}])
    assert "a language model is needed, not tdnn" in command("generate", run, rows)[2]
    assert "a speech model is needed, not llama" in command("transcribe", chat_model, rows)[2]


def test_keys_that_a_run_does_not_read_are_named(tmp_path, caplog):
    task_of(speech_config(tmp_path, "hmm", prior_scale=0.5, denominator_order=2, freeze_feature_encoder=True))
    assert "no effect in this run: denominator_order, freeze_feature_encoder." in caplog.text
