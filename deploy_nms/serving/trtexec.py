"""The model as TensorRT's parser should get it, and the trtexec call that builds it."""

import re
from pathlib import Path

from deploy_nms import metadata
from deploy_nms.errors import DeployNmsError
from deploy_nms.fusion.record import KEY as FUSED_KEY
from deploy_nms.heads.graph import quote
from deploy_nms.images.fitting import input_of
from deploy_nms.model_io import save_model
from deploy_nms.runtimes.engine import prepare
from deploy_nms.serving.scripts import PLUGIN, EngineJob
from deploy_nms.serving.subject import Subject

NETWORK = "network.onnx"


def write_network(
    folder: Path, subject: Subject, engine: str, *, batch: int, fp16: bool
) -> EngineJob:
    """Edits the model. The engine takes from 1 to `batch` images, if the model leaves that open."""
    # As `deploy-nms build` sets up its builder.
    arguments = [f"--onnx={NETWORK}", "--stronglyTyped", "--noTF32", "--skipInference"]
    if subject.has_our_nodes:
        arguments.append(f"--staticPlugins=lib/{PLUGIN}")
    for bound, size in (("min", 1), ("opt", batch), ("max", batch)):
        if shapes := _shapes(subject, size):
            arguments.append(f"--{bound}Shapes={shapes}")
    prepare(subject.model, "tensorrt", fp16=fp16)
    for key in (metadata.KEY, FUSED_KEY):  # They describe the graph as it was.
        subject.model.metadata_props.pop(key, None)
    save_model(subject.model, folder / NETWORK, source=subject.path, keep=set())
    return EngineJob(tuple(arguments), engine)


def _shapes(subject: Subject, batch: int) -> str:
    specs = []
    for one in map(input_of, subject.inputs):
        if None not in one.shape:
            continue
        if None in one.shape[1:]:
            reason = f"The input {one} leaves more than its batch open"
        elif re.search(r"[,'*\x00]", one.name):
            reason = f"trtexec cannot be given the name of the input {quote(one.name)}"
        else:
            specs.append(f"'{one.name}':{'x'.join(map(str, (batch, *one.shape[1:])))}")
            continue
        raise DeployNmsError(
            f"{reason}. Make the engine with `deploy-nms build --shape`, and bundle that with "
            "--source."
        )
    return ",".join(specs)
