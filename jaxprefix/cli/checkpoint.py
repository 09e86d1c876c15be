"""`jaxprefix checkpoint`. Each subcommand imports JAX itself, so that `--help` stays quick."""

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
Step = Annotated[int | None, Option(help="By default, the latest.")]
AsJson = Annotated[bool, Option("--json", help="Print a JSON object for each row, in place of a table.")]


@app.command("list")
def list_steps(run: Run, as_json: AsJson = False) -> None:
    """Show each stored step, with its size and metrics."""
    from jaxprefix.checkpoints import tool

    _show(tool.list_steps(_folder(run)), as_json)


@app.command()
def inspect(run: Run, step: Step = None, as_json: AsJson = False) -> None:
    """Show each leaf's shape, version and fingerprint, without loading it."""
    from jaxprefix.checkpoints import tool

    _show(tool.inspect(_folder(run), step), as_json)


@app.command()
def verify(run: Run, as_json: AsJson = False) -> None:
    """Recompute every fingerprint. Exit 0 only if every stored step is whole."""
    from jaxprefix.checkpoints import tool

    _show(rows := tool.verify(_folder(run)), as_json)
    raise typer.Exit(int(not all(row["whole"] for row in rows)))


@app.command()
def diff(
    run: Run,
    other: Annotated[Path, Argument(help="Another run folder, or the same.")],
    step: Step = None,
    other_step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Show which parameters differ, and by how much. Exit 0 if they are identical, and 1 if not."""
    from jaxprefix.checkpoints import tool

    if rows := tool.diff(_folder(run), _folder(other), (step, other_step)):
        _show(rows, as_json)
        raise typer.Exit(1)
    typer.echo("The parameters are identical.", err=True)


@app.command()
def restore(
    run: Run,
    step: Annotated[int, Option(help="The step to continue from.")],
    to: Annotated[Path | None, Option(help="Start a new run folder, and leave this one as it is.")] = None,
    delete_later: Annotated[
        bool, Option("--delete-later", help="Delete later steps; else they are set aside.")
    ] = False,
) -> None:
    """Make a step the one that training continues from."""
    from jaxprefix.training import recovery

    if to and delete_later:
        raise InputError("--to leaves the run as it is, so it cannot go with --delete-later.")
    restored = recovery.restore(_folder(run), step, to and user_path(to), delete_later=delete_later)
    typer.echo(f"To continue from step {step}, train with output_dir={restored.path}.", err=True)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    step: Step = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a LoRA run's adapter alone, for PEFT.")] = False,
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], Option(help="The weights' type.")] = "float32",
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


def _folder(path: Path) -> "RunFolder":
    from jaxprefix.checkpoints import RunFolder

    run = RunFolder(user_path(path))
    if run.steps() and not run.is_ours():
        raise InputError(f"{path} is not a run folder: jaxprefix did not write its checkpoints.")
    return run


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    from rich.console import Console
    from rich.table import Table

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*(cell(row.get(name)) for name in columns))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)
