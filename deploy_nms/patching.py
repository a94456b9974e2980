"""`patch`: from a detector to the same model with Soft-NMS at its end."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

import onnx
import onnx_ir as ir

from deploy_nms import metadata, preprocessing
from deploy_nms.commands import command_line
from deploy_nms.errors import DeployNmsError
from deploy_nms.form import THRESHOLDS, Form
from deploy_nms.fusion.record import KEY as FUSED_KEY
from deploy_nms.heads import find_head
from deploy_nms.heads.carrying import carried_by_request
from deploy_nms.heads.corners import is_like_ultraface
from deploy_nms.heads.graph import Detector, quote
from deploy_nms.heads.head import Head
from deploy_nms.heads.nms import find_nms
from deploy_nms.heads.options import HeadOptions
from deploy_nms.heads.refusals import Unsettled, refuse_oriented_boxes
from deploy_nms.images.fitting import to_store
from deploy_nms.loading import has_rows_of_varying_size
from deploy_nms.metadata import HeadRecord, Record
from deploy_nms.model_io import ModelSource, data_files, load_model, to_proto
from deploy_nms.preprocessing import Preprocessing
from deploy_nms.settings import Settings, Vote, Voting, check_choice
from deploy_nms.skeleton import Skeleton
from deploy_nms.surgery.append import plan_for_head
from deploy_nms.surgery.assemble import Assembled, assemble
from deploy_nms.surgery.builder import Builder
from deploy_nms.surgery.names import free_prefix
from deploy_nms.surgery.opset import raise_versions
from deploy_nms.surgery.outputs import NEEDS_PIXELS
from deploy_nms.surgery.plan import Plan, Variance
from deploy_nms.surgery.repatch import family_again, plan_for_record
from deploy_nms.surgery.shorten import shorten_head
from deploy_nms.surgery.targets import retarget, soft_nms_nodes
from deploy_nms.surgery.variance import find_variance

_GROUPS = (Settings, Voting, Form, HeadOptions, Preprocessing)
_OPTIONS = (*(field.name for group in _GROUPS for field in fields(group)), "carry", "log_variance")


@dataclass(frozen=True)
class Patched:
    model: ir.Model
    record: Record
    was_patched: bool
    notices: tuple[str, ...]
    original_opset: int | None
    original_data: set[Path]
    has_raw_head: bool


def patch(model: ModelSource, **options: Any) -> onnx.ModelProto:
    """Return the model with Soft-NMS in it. `model`, a path or a ModelProto, is left unchanged.

    The options are the flags of `deploy-nms patch`, as in `score_threshold=0.1`, `family="ssd"` or
    `carry=["embeddings"]`. docs/patch.md lists them. Bad input raises DeployNmsError.
    """
    patched = patch_model(model, options)
    for notice in patched.notices:
        warnings.warn(notice, stacklevel=2)
    return to_proto(patched.model)


def patch_model(
    source: ModelSource,
    options: Mapping[str, Any],
    *,
    output: Path | None = None,
    shorten: bool = True,
) -> Patched:
    """As `patch`, but external data stays on disk. An option that is None keeps its default.

    `output` only completes the commands that a refusal suggests. Without `shorten`, the node takes
    over none of the head's own ops.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise DeployNmsError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(_OPTIONS)}."
        )
    given = {name: value for name, value in options.items() if value is not None}
    for group in (Settings, Form, HeadOptions):
        _pick(group, given)  # Before a large model is read.
    _voting(given)
    try:
        return _patch(load_model(source), given, shorten=shorten)
    except Unsettled as error:
        raise Unsettled(error.reason, error.readings, _command(source, given, output)) from None


def _patch(model: ir.Model, given: Mapping[str, Any], *, shorten: bool) -> Patched:
    if FUSED_KEY in model.metadata_props:
        raise DeployNmsError(
            "This model is fused, and cannot be patched. To change its settings, fuse the "
            "original models again."
        )
    before, opset, data = (
        metadata.read(model.metadata_props),
        model.opset_imports.get(""),
        data_files(model),
    )
    if before is None and soft_nms_nodes(model):
        raise DeployNmsError(
            "This model has a SoftNMS node, but has lost the metadata that describes it. "
            "Patch the original model instead."
        )
    skeleton = raise_versions(model)
    detector = Detector(model, skeleton.tensor_types())
    op = Builder(model.opset_imports[""], free_prefix(model.graph, "soft_nms"))
    plan = _plan(op, detector, before, given)
    if plan.head.family == "ssd" and is_like_ultraface(plan.sites[0].inputs["boxes"]):
        sign = "depthwise convolutions and priors from 0 to 1, as UltraFace has"
        plan.head = replace(plan.head, family="ultraface", evidence=(*plan.head.evidence, sign))
    carry = [given["carry"]] if isinstance(given.get("carry"), str) else given.get("carry", [])
    plan.head = replace(
        plan.head, carried=carried_by_request(detector, plan.head, [*map(str, carry)])
    )

    if shorten and plan.is_raw_head:
        shorten_head(op, detector, plan, by_hand=_pick(HeadOptions, given).by_hand)

    settings, form = (_pick(group, plan.defaults | dict(given)) for group in (Settings, Form))
    if form.outputs == "original" and plan.defaults.get("outputs") != "original":
        form = replace(form, outputs=_own_form(plan))
    for site in plan.sites:  # A flag wins over a threshold that the graph computes.
        live = site.live_thresholds.items()
        site.live_thresholds = {
            n: v for n, v in live if n not in given and not form.runtime_thresholds
        }
    _check_score_threshold(plan, settings, before, given)
    asked = _preprocessing(plan.head, before, given)
    prepared = to_store(model.graph, asked, given)
    to_pixels = prepared.box_units == "normalized" and form.outputs in NEEDS_PIXELS

    voting, variance = _voting(plan.defaults | dict(given)), Variance()
    if voting and voting.vote == "variance":
        variance = find_variance(op, detector, plan, given.get("log_variance"))

    done = assemble(op, detector, plan, settings, form, voting, variance, to_pixels=to_pixels)
    retarget(model, form.target, static_shapes=form.static_shapes)
    record = Record(
        settings=settings,
        form=form,
        head=HeadRecord(**{f.name: getattr(done.head, f.name) for f in fields(HeadRecord)}),
        nodes=done.nodes,
        readouts=done.readouts,
        preprocessing=replace(prepared, box_units="pixels") if to_pixels else prepared,
        class_names=_class_names(detector, plan.head),
        replaced=plan.replaced,
        scaled_to_pixels=to_pixels,
        final_boxes=plan.final_boxes.name if plan.final_boxes else None,
        voting=done.voting,
        head_options=_head_options(before, given),
    )
    metadata.write(model.metadata_props, record)
    notices = (
        *_notices(given, record, done),
        *_overruled(given, asked, prepared),
        *plan.head.notices,
        *_faults(skeleton),
    )
    return Patched(model, record, before is not None, notices, opset, data, plan.is_raw_head)


def _pick(group: Any, options: Mapping[str, Any]) -> Any:
    return group(**{f.name: options[f.name] for f in fields(group) if f.name in options})


def _head_options(before: Record | None, given: Mapping[str, Any]) -> HeadOptions:
    """Those that read the original's head. A later patch can only name its family."""
    options: HeadOptions = _pick(HeadOptions, given)
    if before is None:
        return options
    return replace(before.head_options, family=options.family or before.head_options.family)


def _voting(options: Mapping[str, Any]) -> Voting | None:
    vote = options.get("vote", "none")
    check_choice("vote", vote, (*get_args(Vote), "none"))
    # Its other options are checked also where they have no effect.
    voting: Voting = _pick(Voting, {**options, "vote": "score" if vote == "none" else vote})
    return None if vote == "none" else voting


def _plan(op: Builder, detector: Detector, before: Record | None, given: Mapping[str, Any]) -> Plan:
    tensors = ir.convenience.create_value_mapping(detector.model.graph, include_subgraphs=False)
    options = _pick(HeadOptions, given)
    if before is None:
        refuse_oriented_boxes(detector)
        final = [nms.node for nms in find_nms(detector) if nms.role == "final"]
        if final and not options.by_hand:
            from deploy_nms.surgery.replace import plan_for_nms  # Slow to import.

            return plan_for_nms(op, detector, tensors, final, options, given)
        return plan_for_head(op, tensors, find_head(detector, options))
    family = family_again(before, options)
    plan = plan_for_record(detector.model, tensors, before)
    plan.head = replace(plan.head, family=family)
    return plan


def _check_score_threshold(
    plan: Plan, settings: Settings, before: Record | None, given: Mapping[str, Any]
) -> None:
    """Hard NMS removes boxes without a threshold. Soft-NMS only lowers their scores."""
    was_chosen = "score_threshold" in given or (before and before.settings.soft != "none")
    if plan.replaced and settings.soft != "none" and not (settings.score_threshold or was_chosen):
        raise DeployNmsError(
            "This model's NMS has no score threshold above 0. Soft-NMS removes a box only when its "
            "score decays to the threshold, so every duplicate would stay. Pass "
            "--score-threshold, such as 0.25, or 0.001 to measure AP."
        )


def _own_form(plan: Plan) -> str:
    if plan.replaced and plan.defaults["outputs"] == "ultralytics":
        return "ultralytics"
    raise DeployNmsError("--outputs original is for a model that has the outputs of its own NMS.")


def _preprocessing(head: Head, before: Record | None, given: Mapping[str, Any]) -> Preprocessing:
    if before is None:
        return preprocessing.for_family(head.family, given)
    units = {"box_units": "normalized"} if before.scaled_to_pixels else {}
    stored = before.preprocessing.overridden(units)
    if head.family == before.head.family:
        return stored.overridden(given)
    # It had no family's preprocessing, so what is stored came from flags, and they still win.
    flags = {name: v for name, v in asdict(stored).items() if v != getattr(Preprocessing, name)}
    return preprocessing.for_family(head.family, flags | dict(given))


def _class_names(detector: Detector, head: Head) -> tuple[str, ...]:
    names, background = detector.class_names, head.encoding.background_class
    if names and background >= 0 and head.classes == len(names) + 1:
        return (*names[:background], "background", *names[background:])
    return names


def _notices(given: Mapping[str, Any], record: Record, done: Assembled) -> Iterator[str]:
    settings, form = record.settings, record.form
    unused = "iou_threshold" if settings.soft == "gaussian" else "sigma"
    if unused in given:
        yield f"{_flag(unused)} has no effect with --soft {settings.soft}."
    if not (record.voting and record.voting.vote == "variance"):
        for name in (name for name in ("vote_sigma", "log_variance") if name in given):
            yield f"{_flag(name)} has no effect without --vote variance."
    elif "log_variance" in given and record.head.encoding.box_format == "yxyx":
        yield "--log-variance is read as x1, y1, x2, y2, although these boxes have y first."
    if form.runtime_thresholds and given.keys() & set(THRESHOLDS):
        yield "With --runtime-thresholds, the thresholds and sigma given here are only recorded."
    if form.runtime_thresholds and form.outputs in ("ultralytics", "deepstream"):
        yield f"The model has a second input now, which {form.outputs} does not feed by itself."
    if "static_shapes" in given and form.static_shapes and form.target == "plugin":
        yield "--static-shapes has no effect with --target plugin."
    if given.get("static_shapes") and has_rows_of_varying_size(record):
        yield "This graph's own outputs vary in size, so they need NonZero. See --outputs."
    if given.get("best_class") and record.head.encoding.has_class_ids:
        yield "--best-class has no effect: this graph gives its NMS one row for each class."
    if "class_agnostic" in given and record.replaced and not record.replaced.knows_classes:
        yield "--class-agnostic has no effect: this graph's NMS sees no classes."
    if done.dropped:
        yield f"--outputs {form.outputs} leaves out {', '.join(map(quote, done.dropped))}."
    if form.outputs in NEEDS_PIXELS and record.preprocessing.box_units is None:
        yield f"--outputs {form.outputs} needs pixels. Boxes from 0 to 1 need --box-units."
    if form.outputs == "ultralytics" and not _suits_ultralytics(record.preprocessing):
        yield "Ultralytics' loader feeds RGB / 255, which is not this model's preprocessing."
    upstream = record.replaced and record.replaced.upstream_threshold
    if upstream and (form.runtime_thresholds or settings.score_threshold < upstream * 0.999999):
        yield f"The graph's own filter stays, so only scores above {upstream:g} are candidates."


def _overruled(
    given: Mapping[str, Any], asked: Preprocessing, stored: Preprocessing
) -> Iterator[str]:
    for name in ("divide_by", "mean", "std"):
        if name in given and getattr(asked, name) != getattr(stored, name):
            yield f"{_flag(name)} has no effect: this graph scales whole pixels for itself."


def _suits_ultralytics(wanted: Preprocessing) -> bool:
    plain = wanted.divide_by in (None, 255) and not (wanted.mean or wanted.std)
    return plain and wanted.channel_order != "bgr"


def _faults(skeleton: Skeleton) -> Iterator[str]:
    # No refusal: runtimes accept more than the checker does, such as their own ops.
    if fault := skeleton.fault():
        yield f"The input fails onnx.checker, so the result may too: {fault!r}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _command(source: ModelSource, given: Mapping[str, Any], output: Path | None) -> str:
    """The command that was given, for a refusal to add its flags to."""
    path = "MODEL" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    return command_line("patch", path, {"output": output, **given})
