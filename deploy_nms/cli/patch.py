"""`deploy-nms patch`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deploy_nms.cli import options as flags
from deploy_nms.cli.starting import no_cycle_collection
from deploy_nms.settings import MAX_DETECTIONS_LIMIT, Settings, Voting

if TYPE_CHECKING:
    from deploy_nms.patching import Patched

_SUPPRESSION, _FORM, _VOTING = "Suppression", "What to write", "Voting"
_FORMS = {
    "auto": "the SoftNMS node, and its body in standard ops",
    "plugin": "the SoftNMS node alone",
    "standard": "standard ops alone",
}
_LOADING = {
    "auto": "Run it with the fast library (it also runs, more slowly, without):",
    "plugin": "Run it with the fast library (it does not load without):",
    "standard": "It needs no library. For native speed, patch with --target auto. To load it:",
}


def _option(panel: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


def _setting(text: str, default: object, metavar: str | None = None) -> Any:
    """An option that stays None unless given, so that `patch` can tell when it has no effect."""
    return _option(_SUPPRESSION, f"{text} Default: {default}.", metavar=metavar)


@flags.with_flags(flags.HEAD, flags.PREPROCESSING)
def patch(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="An ONNX detector.", readable=False)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: MODEL's stem + .softnms.onnx, beside it."),
    ] = None,
    soft: Annotated[
        str | None, _setting("gaussian, linear or none (hard NMS).", Settings.soft, "METHOD")
    ] = None,
    sigma: Annotated[
        float | None, _setting("For gaussian: the weight is exp(-iou^2 / sigma).", Settings.sigma)
    ] = None,
    iou_threshold: Annotated[
        float | None, _setting("For linear and none: act above this IoU.", Settings.iou_threshold)
    ] = None,
    score_threshold: Annotated[
        float | None,
        _setting("Keep scores above this, also after decay.", Settings.score_threshold),
    ] = None,
    max_detections: Annotated[
        int | None,
        _setting(f"Rows an image, at most {MAX_DETECTIONS_LIMIT}.", Settings.max_detections),
    ] = None,
    max_candidates: Annotated[
        int | None, _setting("Consider only this many of the highest scores.", "no limit")
    ] = None,
    class_agnostic: Annotated[
        bool | None, _option(_SUPPRESSION, "Suppress across classes.")
    ] = None,
    best_class: Annotated[
        bool | None, _option(_SUPPRESSION, "Count only each anchor's best class.")
    ] = None,
    vote: Annotated[
        str | None,
        _option(
            _VOTING,
            "Move each box to a mean of its neighbours, weighted by variance or by score. "
            "Default: none.",
            "METHOD",
        ),
    ] = None,
    vote_sigma: Annotated[
        float | None,
        _option(
            _VOTING,
            "For variance: a neighbour's weight is exp(-(1 - iou)^2 / this) / variance. "
            f"Default: {Voting.vote_sigma}.",
        ),
    ] = None,
    log_variance: Annotated[
        str | None,
        _option(
            _VOTING,
            "For variance: the log of it, for each anchor's x1, y1, x2 and y2. "
            "Default: from the head's box distributions.",
            "TENSOR",
        ),
    ] = None,
    target: Annotated[
        str | None,
        _option(
            _FORM, " ".join(f"{name}: {form}." for name, form in _FORMS.items()) + " Default: auto."
        ),
    ] = None,
    static_shapes: Annotated[
        bool | None, _option(_FORM, "A body with no NonZero, for TensorRT-RTX.")
    ] = None,
    outputs: Annotated[
        str | None,
        _option(
            _FORM,
            "default, triton, efficientnms, ultralytics or deepstream. A model that has NMS inside "
            "keeps its original ones.",
            metavar="FORM",
        ),
    ] = None,
    indices: Annotated[
        bool | None, _option(_FORM, "Add det_indices: each detection's anchor.")
    ] = None,
    carry: Annotated[
        list[str] | None,
        _option(_FORM, "Add a per-anchor tensor, gathered per detection. Repeatable.", "TENSOR"),
    ] = None,
    runtime_thresholds: Annotated[
        bool | None, _option(_FORM, "Add the input `thresholds`: score, IoU and sigma.")
    ] = None,
) -> None:
    """Add Soft-NMS to an ONNX detector, or put it in the place of the NMS that it has.

    A model that has NMS inside, or is patched already, brings its own defaults.
    """
    options = {name: v for name, v in context.params.items() if name not in ("model", "output")}
    with no_cycle_collection():
        from deploy_nms.model_io import save_model
        from deploy_nms.patching import patch_model

        patched = patch_model(model, options | {"carry": carry or None}, output=output)
        output = output or model.with_name(f"{model.stem}.softnms.onnx")
        written = save_model(patched.model, output, source=model, keep=patched.original_data)
    for notice in patched.notices:
        typer.echo(f"notice: {notice}", err=True)
    typer.echo("\n".join([*_found(patched), *_wrote(patched, written), *_usage(patched, output)]))


def _found(patched: "Patched") -> list[str]:
    from deploy_nms.heads.graph import printable

    head, replaced = patched.record.head, patched.record.replaced
    title = f"Found a head of the {head.family} family:"
    if patched.was_patched:
        title = "Found Soft-NMS from an earlier patch, and kept what no flag changes:"
    elif replaced:
        title = f"Replaced the model's {replaced.op_type}:"
    elif head.family == "manual":
        title = "Head, as described:"
    return [printable(title), *(f"  {printable(line)}" for line in head.evidence)]


def _wrote(patched: "Patched", written: list[Path]) -> list[str]:
    from deploy_nms.describing import active_settings
    from deploy_nms.heads.graph import describe, quote

    record = patched.record
    opset = patched.model.opset_imports[""]
    raised = "" if patched.original_opset in (None, opset) else f" (was {patched.original_opset})"
    outputs = (describe(value.name, value.shape) for value in patched.model.graph.outputs)
    fed = f"  input to feed: thresholds [3], float32, such as {list(record.settings.thresholds)}"
    return [
        f"Wrote {' and '.join(map(quote, written))}:",
        f"  {_FORMS[record.form.target]}, at opset {opset}{raised}",
        f"  {active_settings(record.settings, record.nodes[0].live_thresholds, record.voting)}",
        *([f"{fed} (score, IoU, sigma)"] if record.form.runtime_thresholds else []),
        f"  outputs: {', '.join(outputs)}",
        f"  preprocessing: {record.preprocessing.describe()}",
    ]


def _usage(patched: "Patched", path: Path) -> list[str]:
    from deploy_nms.heads.graph import printable
    from deploy_nms.loading import as_lines, how_to_load

    ways = as_lines(how_to_load(path, patched.record))
    return [_LOADING[patched.record.form.target], *(f"  {printable(line)}" for line in ways)]
