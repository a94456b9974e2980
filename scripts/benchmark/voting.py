"""The op with and without voting, as `patch` writes it for YOLOv8n."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir

import deploy_nms
from deploy_nms.model_io import load_model
from deploy_nms.parity import cutting
from deploy_nms.skeleton import Skeleton
from scripts.benchmark.models import MODEL
from scripts.benchmark.report import print_table
from scripts.benchmark.timing import mean_of_medians
from scripts.benchmark.workloads import SETTINGS
from tests.support import nodes
from tests.support.detectors import outputs_of, record_of
from tests.support.shared import coco_images, yolo_input

VOTES = ("none", "score", "variance")


def patched(settings, vote):
    options = asdict(replace(settings, soft="linear", iou_threshold=0.6))
    del options["sigma"]
    return deploy_nms.patch(MODEL, **options, vote=vote)


def computed_inputs(model):
    """The names of the tensors that the nodes get from the network, each by its first role."""
    (node,) = record_of(model).nodes
    named = {}
    for role, name in (node.inputs | node.variances).items():
        if role in ("boxes", "scores", "variance") and name not in named.values():
            named[role] = name
    return named


def cut(proto, outputs=None, fed=None):
    """The part of a model that computes the tensors `outputs`, or that follows those in `fed`."""
    model = load_model(proto)
    types, tensors = (
        Skeleton(model).tensor_types(),
        ir.convenience.create_value_mapping(model.graph),
    )
    if fed:
        names = computed_inputs(proto)
        inputs = [cutting.feed_instead(tensors[names[role]], role, fed[role]) for role in names]
        cutting.keep_inputs(model.graph, inputs)
    probes = {role: tensors[name] for role, name in (outputs or {}).items()}
    with TemporaryDirectory() as folder:
        path = Path(folder, "part.onnx")
        own = list(model.graph.outputs) if fed else []
        cutting.write_with_outputs(model, own, probes, types, path, MODEL)
        return onnx.load(path)


def network_outputs(images):
    model = patched(SETTINGS["deploy"], "variance")
    session = nodes.stock_session(cut(model, computed_inputs(model)), nodes.plain_options(0))
    name = session.get_inputs()[0].name
    return [outputs_of(session, {name: yolo_input(image)}) for image in coco_images()[:images]]


def contender(model, example, start):
    session = start(cut(model, fed=example))
    roles = [declared.name for declared in session.get_inputs()]
    return lambda head: partial(session.run, None, {role: head[role] for role in roles})


def voting(options):
    if not MODEL.exists():
        return []
    heads, rows = network_outputs(min(options.images or 40, 40)), []
    for name, settings in SETTINGS.items():
        models = {vote: patched(settings, vote) for vote in VOTES}
        for what, start in (("Kernel", nodes.native_session), ("Body", nodes.stock_session)):
            contenders = {vote: contender(models[vote], heads[0], start) for vote in VOTES}
            alone, *voted = mean_of_medians(heads, contenders).values()
            rows.append([f"{what}, {name}", alone, *(f"{t:.1f} ({t / alone:.2f}x)" for t in voted)])
    titles = ["", "Soft-NMS alone", "With score voting", "With variance voting"]
    print_table(f"YOLOv8n, linear 0.6, {len(heads)} images, µs", titles, rows)
    return []
