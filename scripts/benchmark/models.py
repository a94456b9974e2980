"""Whole models and the commands, as users call them."""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

import deploy_nms
from scripts.benchmark.report import Result, print_table
from scripts.benchmark.timing import interleaved_us, process
from tests.support import nodes
from tests.support.shared import DATA, coco_images, yolo_input

MODEL = DATA / "models" / "yolov8n.onnx"
COMMAND = sys.executable, "-m", "deploy_nms"
LOAD_AND_SAVE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"


def end_to_end(options):
    if not MODEL.exists():
        return
    patched = deploy_nms.patch(MODEL)
    sessions = {
        "Unpatched, with no post-processing": nodes.stock_session(onnx.load(MODEL)),
        "Patched": nodes.native_session(patched),
        "Patched, with variance voting": nodes.native_session(
            deploy_nms.patch(MODEL, vote="variance")
        ),
        "Patched, at the eval threshold": nodes.native_session(
            deploy_nms.patch(MODEL, score_threshold=0.001)
        ),
        "Patched, with no library": nodes.stock_session(patched),
    }
    images, totals = coco_images()[: min(options.images or 20, 20)], dict.fromkeys(sessions, 0.0)
    for image in images:
        feeds = {"images": yolo_input(image)}
        calls = {name: partial(session.run, None, feeds) for name, session in sessions.items()}
        for name, time in interleaved_us(calls, 5).items():
            totals[name] += time / len(images) / 1e3
    unpatched = next(iter(totals.values()))
    rows = [[name, time, f"{time / unpatched - 1:+.1%}"] for name, time in totals.items()]
    print_table(f"YOLOv8n end to end, {len(images)} images", ["", "ms", "Change"], rows)
    yield Result(
        "YOLOv8n end to end: patched time over unpatched", totals["Patched"] / unpatched, 0.98, True
    )


def commands(options):
    if not MODEL.exists():
        return
    with TemporaryDirectory() as folder:
        output = Path(folder, "out.onnx")
        calls = {
            "Python, loading and saving the model": process(
                sys.executable, "-c", LOAD_AND_SAVE, MODEL, output
            ),
            "deploy-nms patch": process(*COMMAND, "patch", MODEL, "-o", output),
            "deploy-nms inspect": process(*COMMAND, "inspect", MODEL),
            "deploy-nms --help": process(*COMMAND, "--help"),
        }
        times = interleaved_us(calls, 15)
    print_table(
        "Commands on YOLOv8n", ["", "ms"], [[name, time / 1e3] for name, time in times.items()]
    )
    plain, patch, *_ = times.values()
    yield Result("patch's time over loading and saving the model", patch / plain, 1.5, True)
