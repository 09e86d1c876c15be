"""The `jaxprefix` command. Each subcommand imports JAX itself, so that `--help` stays quick."""

import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxprefix.errors import JaxprefixError

__all__ = ["main"]

app = typer.Typer(
    help="Train and run sequence models, doing the work that sequences share once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
checkpoint = typer.Typer(help="Work with a run folder's checkpoints.", no_args_is_help=True)
app.add_typer(checkpoint, name="checkpoint")

Source = Annotated[str, Argument(metavar="MODEL", help="A hub id, a Hugging Face folder or a run folder.")]
TokenBudget = Annotated[int | None, Option(min=1, help="The most distinct tokens in a microbatch.")]


@app.command()
def train(
    config: Annotated[str, Argument(help="A YAML file, or the name of a bundled config such as quickstart.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Keys to change.")] = None,
) -> None:
    """Train into a run folder. Run it again to resume."""
    from jaxprefix import training

    training.train(config, *overrides or ())


@app.command()
def score(
    model: Source,
    file: Annotated[Path, Argument(help='JSON lines of {"prompt": ..., "completions": [...]}.')],
    token_budget: TokenBudget = None,
) -> None:
    """Print the log-probability of each completion after its prompt. No end token is added."""
    from jaxprefix.tasks.inference import score_file

    _print_lines(score_file(model, file, token_budget))


@app.command()
def generate(
    model: Source,
    file: Annotated[Path, Argument(help="JSON lines or CSV with a prompt column.")],
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 1.0,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in a completion.")] = 128,
    num_generations: Annotated[int, Option(min=1, help="Completions for each prompt.")] = 1,
    top_k: Annotated[int, Option(min=0, help="Keep this many of the likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Keep the fewest tokens that hold this probability.")] = 1.0,
    min_p: Annotated[float, Option(min=0, max=1, help="Keep tokens at least this likely, beside the likeliest.")] = 0.0,
    stop: Annotated[list[str] | None, Option(help="Text that ends a completion; may be repeated.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the sampling.")] = 0,
    token_budget: TokenBudget = None,
) -> None:
    """Print completions for each prompt."""
    from jaxprefix.tasks.inference import generate_file

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "token_budget": token_budget}
    _print_lines(generate_file(model, file, max_new_tokens, num_generations, stop or (), seed, **options))


@checkpoint.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    step: Annotated[int | None, Option(help="By default, the latest.")] = None,
) -> None:
    """Write a checkpoint, with its tokenizer, as a folder that transformers loads."""
    from jaxprefix.checkpoints import RunFolder, save_pretrained

    save_pretrained(RunFolder(run.expanduser()).read_model(step), out, tokenizer_from=run)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, turning a user's mistake into one message and a non-zero exit."""
    logger, handler = logging.getLogger("jaxprefix"), logging.StreamHandler()
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="jaxprefix")
    except (JaxprefixError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _print_lines(results: Iterable[dict[str, Any]]) -> None:
    for result in results:
        print(json.dumps(result), flush=True)
