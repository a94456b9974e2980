"""`deploy-nms tune`"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from deploy_nms.cli import options as flags
from deploy_nms.cli.options import path_option as _path
from deploy_nms.settings import Settings
from deploy_nms.tuning.grid import DEFAULTS, METRICS, MIN_SCORE

_LOG_SECONDS = 30


def _search(text: str, default: Any, metavar: str | None = None) -> Any:
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    return typer.Option(help=f"{text} Default: {shown}.", metavar=metavar, rich_help_panel="Search")


def _patch(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="As for patch")


@flags.with_flags(flags.HEAD, flags.PREPROCESSING)
def tune(
    context: typer.Context,
    model: Annotated[
        Path, typer.Argument(help="An ONNX detector, patched or not.", readable=False)
    ],
    images: Annotated[Path, _path("DIR", "Labelled images, at any depth.")],
    labels: Annotated[
        Path, _path("PATH", "COCO's JSON, a folder of YOLO's text files, or its data.yaml.")
    ],
    metric: Annotated[
        str, typer.Option(metavar="NAME", help=f"What to choose by: {', '.join(METRICS)}.")
    ] = "ap",
    precision: Annotated[
        float | None,
        typer.Option(
            help="Recommend the score threshold that has this precision, from 0 to 1.",
            show_default="the one with the best F1",
        ),
    ] = None,
    output: Annotated[
        Path | None, _path("FILE", "Write the recommended model.", "--output", "-o")
    ] = None,
    report: Annotated[Path | None, _path("FILE", "Write a report, as one HTML page.")] = None,
    json: Annotated[Path | None, _path("FILE", "Write the results as JSON.")] = None,
    evaluate_only: Annotated[
        bool, typer.Option("--evaluate-only", help="Score a patched or fused model as it stands.")
    ] = False,
    engine: Annotated[
        Path | None, _path("FILE", "With --evaluate-only: score this TensorRT engine of MODEL.")
    ] = None,
    names: flags.NamesOption = None,
    provider: flags.ProviderOption = "cpu",
    threads: Annotated[
        int | None, typer.Option(help="For the network and the sweep.", show_default="one a core")
    ] = None,
    hard: Annotated[str | None, _search("Hard NMS's IoUs.", DEFAULTS["hard"], "I,I,...")] = None,
    linear: Annotated[
        str | None, _search("Linear decay's IoUs, or none.", DEFAULTS["linear"], "I,I,...")
    ] = None,
    gaussian: Annotated[
        str | None, _search("Gaussian decay's sigmas, or none.", DEFAULTS["gaussian"], "S,S,...")
    ] = None,
    votes: Annotated[
        str | None, _search("score, variance or none.", "all that the model allows", "V,V")
    ] = None,
    vote_sigmas: Annotated[
        str | None, _search("For variance voting.", DEFAULTS["vote_sigmas"], "T,T,...")
    ] = None,
    min_score: Annotated[float | None, _search("The sweep's score threshold.", MIN_SCORE)] = None,
    seed: Annotated[int | None, _search("Of the folds and the bootstrap.", 0)] = None,
    max_detections: Annotated[
        int | None, _patch(f"Rows an image. Default: the model's, or {Settings.max_detections}.")
    ] = None,
    max_candidates: Annotated[
        int | None, _patch("Consider only this many of the highest scores.")
    ] = None,
    class_agnostic: Annotated[bool | None, _patch("Suppress across classes.")] = None,
    best_class: Annotated[bool | None, _patch("Count only each anchor's best class.")] = None,
    log_variance: Annotated[
        str | None, _patch("A learned variance, for variance voting.", "TENSOR")
    ] = None,
) -> None:
    """Find whether Soft-NMS and voting help a model on your images, and with which settings."""
    from deploy_nms.heads.graph import printable
    from deploy_nms.tuning import tuning

    with _progress() as progress:
        result = tuning.tune(**context.params, progress=progress)
    for reason in result.skipped:
        typer.echo(f"skipped: {printable(reason)}", err=True)
    for notice in result.notices:
        typer.echo(f"notice: {printable(notice)}", err=True)
    typer.echo(result)
    if not result.is_complete:
        raise typer.Exit(1)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and in a log a line now and then."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, logged = Console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Loading", total=None)

        def show(step: str, done: int, total: int) -> None:
            nonlocal logged
            (bar.update if done else bar.reset)(task, description=step, completed=done, total=total)
            if not console.is_terminal and time.monotonic() - logged >= _LOG_SECONDS:
                typer.echo(f"{step}: {done}/{total}", err=True)
                logged = time.monotonic()

        yield show
