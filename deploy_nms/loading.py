"""How each runtime loads one patched model."""

from collections.abc import Mapping
from pathlib import Path

from deploy_nms.heads.graph import quote
from deploy_nms.metadata import Record
from deploy_nms.runtimes.ort import onnxruntime_library

_PLUGIN = "lib/libdeploy_nms_tensorrt.so"


def has_rows_of_varying_size(record: Record) -> bool:
    """The outputs that followed a NonMaxSuppression do, and so they need NonZero."""
    replaced = record.replaced and record.replaced.op_type
    return replaced == "NonMaxSuppression" and record.form.outputs == "original"


def how_to_load(path: Path, record: Record) -> dict[str, str]:
    """By the runtime's name."""
    text, word = repr(str(path)), quote(f"./{path}" if str(path).startswith("-") else path)
    ways = (
        _standard(text, word, record) if record.form.target == "standard" else _native(text, word)
    )
    if record.form.target == "auto":
        ways["onnxruntime, no library"] = f"onnxruntime.InferenceSession({text}), which is slower"
    if record.final_boxes:  # They are rescaled as rows of varying size, in any form.
        ways["TensorRT-RTX"] = "it has no NonZero: export the model without NMS, and patch that"
    elif has_rows_of_varying_size(record):
        ways["TensorRT-RTX"] = f"it has no NonZero: {record.way_to_new_outputs}"
    if record.form.runtime_thresholds:  # Neither of the two below feeds a second input.
        return ways
    if record.form.outputs == "ultralytics" and record.form.target != "plugin":
        ways["Ultralytics"] = f"ultralytics.YOLO({text})"
    if record.form.outputs in ("deepstream", "triton"):
        ways["DeepStream"] = f"deploy-nms bundle {word} --for deepstream, which sets cluster-mode=4"
    return ways


def as_lines(ways: Mapping[str, str]) -> list[str]:
    width = max(map(len, ways), default=0) + 2
    return [f"{runtime:<{width}}{how}" for runtime, how in ways.items()]


def _native(text: str, word: str) -> dict[str, str]:
    library = onnxruntime_library()
    return {
        "onnxruntime": f"deploy_nms.session({text})",
        "onnxruntime, CUDA": f"deploy_nms.session({text}, ['CUDAExecutionProvider'])",
        "onnxruntime, own options": (
            "options.register_custom_ops_library(str(deploy_nms.onnxruntime_library()))"
        ),
        "onnxruntime, any language": f"RegisterCustomOpsLibrary with {quote(library)}",
        "TensorRT": f"deploy-nms build {word}, then load the library that it prints",
        "trtexec 10.7+": (
            f"deploy-nms plugins -o lib && trtexec --onnx={word} --staticPlugins={_PLUGIN}"
        ),
        "TensorRT-RTX": f"deploy-nms build {word} --runtime rtx",
        "Triton, onnxruntime": f"deploy-nms bundle {word} --for triton",
        "Triton, TensorRT": f"deploy-nms bundle {word} --for triton --backend tensorrt",
    }


def _standard(text: str, word: str, record: Record) -> dict[str, str]:
    return {
        "onnxruntime": f"onnxruntime.InferenceSession({text})",
        "TensorRT": f"deploy-nms build {word}",
        "TensorRT-RTX": (
            f"deploy-nms build {word} --runtime rtx"
            if record.form.static_shapes
            else "it has no NonZero: patch the original model with --static-shapes"
        ),
        "Triton and others": f"deploy-nms bundle {word} --for triton, or as any ONNX model",
    }
