"""The `jaxprefix` command. Each subcommand imports JAX itself, so that `--help` stays quick."""

import json
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import typer
from typer import Argument, Option

from jaxprefix.cli import checkpoint
from jaxprefix.errors import InputError, JaxprefixError, explaining_out_of_memory
from jaxprefix.text import printable

__all__ = ["main"]

app = typer.Typer(
    help="Train and run sequence models, doing the work that sequences share once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(checkpoint.app, name="checkpoint")

Config = Annotated[str, Argument(help="A YAML file, or the name of a bundled config such as quickstart.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Keys to change.")]
Source = Annotated[str, Argument(metavar="MODEL", help="A hub id, a Hugging Face folder or a run folder.")]
Depth = Annotated[int | None, Option(min=1, help="A looped model's loops; by default its config's.")]
Manifest = Annotated[Path, Argument(help="JSON lines of audio_filepath, and optionally text, offset and duration.")]
Lexicon = Annotated[Path | None, Option(help="Pronunciations in the model's tokens, in place of its own.")]
TokenBudget = Annotated[int | None, Option(min=1, help="The most distinct tokens in a microbatch.")]


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    allow_change: Annotated[
        bool, Option("--allow-change", help="Resume even though a key or an input has changed, and record that.")
    ] = False,
) -> None:
    """Train into a run folder. Run it again to resume."""
    from jaxprefix import training

    training.train(config, *overrides or (), allow_change=allow_change)


@app.command()
def preview(config: Config, overrides: Overrides = None) -> None:
    """Show each training sequence as the model gets it, and which tokens are learned. It loads no weights."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # A GPU that is present may be in use.
    from jaxprefix.cli.preview import print_preview
    from jaxprefix.training.preview import preview

    print_preview(preview(config, *overrides or ()))


@app.command()
def estimate(
    config: Config,
    overrides: Overrides = None,
    device: Annotated[str, Option(help="The card: h100, a100, a100-40gb, l4 or t4.")] = "h100",
    devices: Annotated[int, Option(min=1, help="How many of them.")] = 1,
) -> None:
    """Say whether a run fits on a GPU, by compiling its programs for one. It needs no GPU and no weights."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # A GPU that is present may be in use.
    from jaxprefix.estimating import estimate

    _print_lines([estimate(config, *overrides or (), device=device, devices=devices)])


@app.command()
def evaluate(model: Source, config: Config, overrides: Overrides = None) -> None:
    """Print the metrics that a config's evaluation gives for a model. Nothing is trained or written."""
    from jaxprefix.training.evaluation import evaluate

    _print_lines([evaluate(model, config, *overrides or ())])


@app.command()
def view(
    run: checkpoint.Run,
    output: Annotated[Path | None, Option(help="The file to write. By default, view.html in the run folder.")] = None,
    step: Annotated[list[int] | None, Option(help="A step whose samples to show; may be repeated.")] = None,
) -> None:
    """Write a run's curves, episodes and predictions as one HTML page, and print its path."""
    from jaxprefix.viewing import write_page

    _print_lines([{"page": str(write_page(run, output, step or ()))}])


@app.command()
def score(
    model: Source,
    file: Annotated[Path, Argument(help='JSON lines of {"prompt": ..., "completions": [...]}.')],
    depth: Depth = None,
    token_budget: TokenBudget = None,
) -> None:
    """Print the log-probability of each completion after its prompt. No end token is added."""
    from jaxprefix.language.inference import score_file

    _print_lines(score_file(model, file, depth=depth, token_budget=token_budget))


@app.command()
def generate(
    model: Source,
    file: Annotated[Path, Argument(help="JSON lines or CSV with a prompt column.")],
    choices: Annotated[Path | None, Option(help="Weigh only these answers: one a line, or a JSON list.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 1.0,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in a completion.")] = 128,
    num_generations: Annotated[int, Option(min=1, help="Completions for each prompt.")] = 1,
    top_k: Annotated[int, Option(min=0, help="Keep this many of the likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Keep the fewest tokens that hold this probability.")] = 1.0,
    min_p: Annotated[float, Option(min=0, max=1, help="Keep tokens at least this likely, beside the likeliest.")] = 0.0,
    stop: Annotated[list[str] | None, Option(help="Text that ends a completion; may be repeated.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the sampling.")] = 0,
    depth: Depth = None,
    token_budget: TokenBudget = None,
    kv_budget: Annotated[int | None, Option(min=1, help="The most tokens cached at once; other rows wait.")] = None,
) -> None:
    """Print completions for each prompt; with --choices, each candidate's probability and the likeliest one."""
    stop = stop or []
    if "" in stop:
        raise InputError("A stop string cannot be empty.")
    if choices and (num_generations, top_k, top_p, min_p) != (1, 0, 1, 0):
        raise InputError("--choices samples nothing, so it takes no --num-generations, --top-k, --top-p or --min-p.")
    from jaxprefix.language.inference import choose_file, generate_file

    options: dict[str, Any] = {"depth": depth, "token_budget": token_budget}
    if choices:
        _print_lines(choose_file(model, file, choices, stop, temperature=temperature or 1, **options))
    else:
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "kv_budget": kv_budget}
        _print_lines(generate_file(model, file, max_new_tokens, num_generations, stop, seed, **options))


@app.command()
def transcribe(
    model: Source,
    manifest: Manifest,
    words: Annotated[str | None, Option(help="Allow only these words, one a line; or --graph's symbol table.")] = None,
    arpa: Annotated[str | None, Option(help="Follow this ARPA model over words.")] = None,
    graph: Annotated[str | None, Option(help="Search this OpenFst text, from the model's columns to words.")] = None,
    lexicon: Lexicon = None,
    lm_weight: Annotated[float | None, Option(min=0, help="Scales the words' log-probabilities; 1 by default.")] = None,
    word_bonus: Annotated[float | None, Option(help="Is added to the score for each word; 0 by default.")] = None,
    beam: Annotated[
        int | None, Option(min=0, help="Keep this many hypotheses, or 0 to be exact. A large ARPA model gets 100.")
    ] = None,
    n_best: Annotated[int | None, Option(min=1, help="Also print this many hypotheses, with their scores.")] = None,
    best_path: Annotated[bool, Option("--best-path", help="Take each frame's likeliest letter.")] = False,
) -> None:
    """Print each recording's text. By default, a run decodes as its evaluation did, and others by the best path."""
    from jaxprefix.speech.commands import transcribe_file

    files = {"words": words, "arpa": arpa, "graph": graph}
    search = {"lm_weight": lm_weight, "word_bonus": word_bonus, "beam": beam}
    _print_lines(transcribe_file(model, manifest, lexicon, best_path, n_best, **files, **search))


@app.command()
def align(
    model: Source,
    manifest: Manifest,
    form: Annotated[
        Literal["json", "ctm", "textgrid"],
        Option(
            "--format", case_sensitive=False, help="With textgrid, a file is written for each row, beside the JSON."
        ),
    ] = "json",
    plot: Annotated[bool, Option("--plot", help="Also draw each row's words and probabilities.")] = False,
    output_dir: Annotated[Path, Option(help="Where TextGrids and pictures go.")] = Path("alignments"),
    lexicon: Lexicon = None,
    wildcards: Annotated[bool, Option(help="Time and flag a word that the model cannot spell.")] = True,
    skip: Annotated[bool, Option(help="Pass over speech that the text lacks.")] = True,
) -> None:
    """Print the time and confidence of each word of each recording's text."""
    from jaxprefix.speech.commands import align_file

    _print_lines(align_file(model, manifest, lexicon, form, plot, output_dir, wildcards=wildcards, skip=skip))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: list[str] | None = None) -> None:
    """Run a command, turning a user's mistake into one message and a non-zero exit."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("jaxprefix")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    _keep_compiled_programs()
    try:
        with explaining_out_of_memory("Lower --token-budget or --kv-budget, where the command has them."):
            app(arguments, prog_name="jaxprefix")
    except (JaxprefixError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized():
            os._exit(1)  # An orderly exit would wait for the other processes.
        sys.exit(1)


def _keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up. JAX reads these when it is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(platformdirs.user_cache_path("jaxprefix") / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _print_lines(results: Iterable[dict[str, Any] | str]) -> None:
    for result in results:
        print(result if isinstance(result, str) else json.dumps(result) + "\n", end="", flush=True)
