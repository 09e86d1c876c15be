"""The `jaxprefix checkpoint` command. Each subcommand imports JAX itself, so that `--help` stays quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from jaxprefix.errors import InputError
from jaxprefix.text import user_path

if TYPE_CHECKING:
    from jaxprefix.checkpoints import RunFolder

__all__ = ["app"]

app = typer.Typer(help="Work with a run folder's checkpoints.", no_args_is_help=True, rich_markup_mode=None)

Run = Annotated[Path, Argument(help="A run folder.")]
Step = Annotated[int | None, Option(help="The step to read. By default, the latest one.")]
AsJson = Annotated[bool, Option("--json", help="Print a JSON object for each row, in place of a table.")]


@app.command("list")
def list_steps(run: Run, as_json: AsJson = False) -> None:
    """Show each stored step, with its size and metrics."""
    from jaxprefix.checkpoints import tool

    _show(tool.list_steps(_folder(run)), as_json)


@app.command()
def inspect(run: Run, step: Step = None, as_json: AsJson = False) -> None:
    """Show the shape, version and fingerprint of each stored array, without loading any."""
    from jaxprefix.checkpoints import tool

    _show(tool.inspect(_folder(run), step), as_json)


@app.command()
def verify(run: Run, as_json: AsJson = False) -> None:
    """Recompute every fingerprint. Exit 0 only if every stored step is intact."""
    from jaxprefix.checkpoints import tool

    rows = tool.verify(_folder(run))
    _show(rows, as_json)
    is_intact = all(row["whole"] for row in rows)
    raise typer.Exit(0 if is_intact else 1)


@app.command()
def diff(
    run: Run,
    other: Annotated[Path, Argument(help="The run folder to compare with, which may be the same one.")],
    step: Step = None,
    other_step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Show which parameters differ, and by how much. Exit 0 if they are identical, and 1 if not."""
    from jaxprefix.checkpoints import tool

    rows = tool.diff(_folder(run), _folder(other), (step, other_step))
    if rows:
        _show(rows, as_json)
        raise typer.Exit(1)
    typer.echo("The parameters are identical.", err=True)


@app.command()
def restore(
    run: Run,
    step: Annotated[int, Option(help="The step to continue from.")],
    to: Annotated[Path | None, Option(help="Start a new run folder, and leave this one as it is.")] = None,
    delete_later: Annotated[
        bool, Option("--delete-later", help="Delete the later steps instead of setting them aside.")
    ] = False,
) -> None:
    """Make a step the one that training continues from."""
    from jaxprefix.training import recovery

    if to and delete_later:
        raise InputError("--to leaves the run as it is, so it cannot be combined with --delete-later.")
    destination = None if to is None else user_path(to)
    restored = recovery.restore(_folder(run), step, destination, delete_later=delete_later)
    typer.echo(f"To continue from step {step}, train with output_dir={restored.path}.", err=True)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    step: Step = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a LoRA run's adapter alone, for PEFT.")] = False,
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], Option(help="The type of the weights.")] = "float32",
) -> None:
    """Write a checkpoint, with its tokenizer and any adapter merged in, as a folder that transformers loads."""
    from jaxprefix.checkpoints import amendments, save_adapter, save_pretrained, unused_folder

    folder = _folder(run)
    out = unused_folder(out)
    step = folder.find(step)
    model = folder.read_model(step)
    if adapter:
        save_adapter(model, out, folder.adapter_base(), dtype=dtype)
    else:
        save_pretrained(model, out, tokenizer_from=run, dtype=dtype)
        amendments.copy_replaced_files(folder, step, out)
        if (out / "chat_template.jinja").exists():
            from jaxprefix.data import Tokenizer

            # A run of an earlier version has not stored the token with which its template closes a turn.
            Tokenizer.load(out).save_generation_config(out)


def _folder(path: Path) -> "RunFolder":
    from jaxprefix.checkpoints import RunFolder

    run = RunFolder(user_path(path))
    if run.steps() and not run.is_ours():
        raise InputError(f"{path} is not a run folder: jaxprefix did not write its checkpoints.")
    return run


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print("\n".join(json.dumps(row) for row in rows))
        return
    from rich.console import Console
    from rich.table import Table

    # Rows may have different keys. The table has a column for each, in order of first appearance.
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*columns, box=None)
    for row in rows:
        cells = [_cell(row.get(name)) for name in columns]
        table.add_row(*cells)
    # The console is so wide that no name or fingerprint is cut short.
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)
