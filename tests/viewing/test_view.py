import html.parser
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from jaxprefix.data import Tokenizer
from jaxprefix.rollouts.trajectories import Episode, Turn
from jaxprefix.viewing.curves import curves_of
from jaxprefix.viewing.trees import tree_of
from tests.runs import chat_tokenizer, write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
MARKUP = '</div><b id="x">bold & {{ 7 * 7 }}</b>'


class Page(html.parser.HTMLParser):
    """A page's text, its tags with their attributes, and the class and text of each `mark` in its trees."""

    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.tags = []
        self.marks = []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "mark":
            self._mark = (dict(attributes)["class"], len(self.text))

    def handle_endtag(self, tag):
        if tag == "mark" and self._mark[0].startswith("text "):
            self.marks.append((self._mark[0].removeprefix("text "), self.text[self._mark[1] :]))

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer()


@pytest.fixture
def run(tmp_path, tokenizer):
    folder = shutil.copytree(FIXTURES / "run_format_2", tmp_path / "my run")
    tokenizer.save(folder / "model")
    return folder


@pytest.fixture
def episode(tokenizer):
    def make(*turns, step=1, reward=1.0, **fields):
        """Each turn is all the text before it, its own text, and its advantage."""
        records = []
        for prompt, output, advantage in turns:
            ids = {"prompt_ids": tokenizer.encode(prompt, ""), "output_ids": tokenizer.encode(output, "")}
            records.append(Turn(**ids, advantage=advantage))
        return Episode(step=step, group=0, reward=reward, turns=records, **fields)

    return make


def page_of(command, *arguments):
    status, (result,), _ = command("view", *arguments)
    assert status == 0
    return Page(result["page"])


@pytest.mark.parametrize("name", ["run_format_1", "run_format_2"])
def test_a_run_without_episodes_has_its_curves_and_config(name, command, tmp_path):
    page = page_of(command, FIXTURES / name, "--output", tmp_path / "new" / "page.html")
    assert "loss over the steps" in [attributes.get("aria-label") for _, attributes in page.tags]
    assert (FIXTURES / name / "config.yaml").read_text() in page.text
    assert "Episodes" not in page.text


def test_episodes_share_a_branch_until_their_tokens_part(episode, tokenizer):
    first = episode(("Q:", "a", 1.0), ("Q:a 1 ", "b", 1.0))
    second = episode(("Q:", "a", -0.5), ("Q:a 1 ", "c", -0.5))
    rewritten = episode(("Q:", "long", -0.5), ("Q:(cut) 2 ", "d", -0.5))
    root = tree_of([first, second, rewritten], tokenizer)

    shared, alone = root.children.values()
    assert (root.shown, len(shared.turns), shared.mean("advantage")) == ("Q:", 2, 0.25)
    leaves = [
        (leaf.shown, leaf.written[0].text, leaf.rewritten_from, *leaf.endings) for leaf in shared.children.values()
    ]
    assert leaves == [(" 1 ", "b", None, 0), (" 1 ", "c", None, 1)]
    _, last = alone.chain()
    assert (last.rewritten_from, last.shown) == (2, "(cut) 2 ")


def test_the_bytes_of_one_character_are_one_piece():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=core), {})

    turn = Turn(prompt_ids=core.encode("é").ids, output_ids=core.encode("a語 ").ids, logprobs=[0, -1, -1, -1, 0])
    _, branch = tree_of([Episode(group=0, reward=0, turns=[turn])], tokenizer).chain()
    assert branch.written == [("a", 1), ("語", pytest.approx(0.0498, abs=1e-4)), (" ", 1)]


def test_only_sampled_tokens_are_marked_and_each_by_its_advantage(run, episode, command):
    episodes = [
        episode(("Q:", "look<end>", 0.5), ("Q:look<end>a result", "yes<end>", 0.5)),
        episode(("Q:", "no<end>", -0.5), reward=0.25),
        episode(reward=None, failure="The tool timed out."),
    ]
    write_rows(run / "trajectories.jsonl", [each.as_json() for each in episodes])
    page = page_of(command, run)
    assert page.marks == [("up", "look<end>"), ("up", "yes<end>"), ("down", "no<end>")]
    for text in ("a result", "advantage -0.50", "#1 reward 0.25", "#2 no reward: The tool timed out."):
        assert text in page.text


def test_text_stays_text_wherever_it_is_shown(run, episode, command):
    message = {"role": "tool", "content": MARKUP + "\N{RIGHT-TO-LEFT OVERRIDE}\ud800"}
    episodes = [episode((MARKUP, MARKUP, 1.0)), episode(reward=None, failure=MARKUP, messages=[message])]
    write_rows(run / "trajectories.jsonl", [each.as_json() for each in episodes])
    write_rows(run / "metrics.jsonl", [{"step": step, MARKUP: step} for step in range(2)])
    write_rows(run / "predictions.jsonl", [{MARKUP: MARKUP}])
    (run / "config.yaml").write_text(MARKUP)

    page = page_of(command, run)
    assert page.text.count(MARKUP) == 8
    assert "\\u202e\\ud800" in page.text
    for tag, attributes in page.tags:
        assert tag != "script"
        assert not attributes.keys() & {"id", "src", "href"}


def test_a_long_run_shows_a_few_steps_or_those_asked_for(run, command):
    write_rows(run / "completions.jsonl", [{"step": step, "completion": f"(sample {step})"} for step in range(1, 101)])
    with (run / "completions.jsonl").open("a") as file:
        file.write('{"step": 101, "comp')  # The run is still writing this line.

    text = page_of(command, run).text
    assert text.count("(sample ") == 8
    assert "(sample 1)" in text
    assert "(sample 100)" in text
    assert "(sample 2)" in page_of(command, run, "--step", 2).text


def test_a_long_curve_is_averaged_without_hiding_a_spike_or_a_gap():
    losses = {5000: 100.0, 7000: None}
    (curve,) = curves_of({"step": step, "loss": losses.get(step, 1.0)} for step in range(10_000))
    assert (len(curve.line), curve.limits, curve.gaps) == (200, (1, 100), 1)
    assert min(y for _, y in curve.band) == 0


def test_a_mistake_gets_one_message(run, command, tmp_path):
    assert "is not a run folder" in command("view", tmp_path)[2]
    assert "logged no episode or completion at step 3" in command("view", run, "--step", 3)[2]
    (run / "metrics.jsonl").write_text('{"step": 1}\nnot JSON\n')
    assert "metrics.jsonl:2: expected a JSON object" in command("view", run)[2]
