"""The files that `run` writes: drawings and JSON. Neither may replace a file that it reads."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from deploy_nms.errors import DeployNmsError
from deploy_nms.files import atomic_output
from deploy_nms.heads.graph import quote
from deploy_nms.images.drawing import draw, drawing_paths, make_folder, save_drawing
from deploy_nms.images.finding import SUFFIXES
from deploy_nms.images.reading import UnreadableImageError, read_image
from deploy_nms.running import Result, Runner

JSON_VERSION = 1


class Outputs:
    """Takes results one at a time, and keeps none."""

    def __init__(self, drawings: dict[Path, Path], stream: Any) -> None:
        self._drawings, self._stream, self._separator = drawings, stream, ""

    def add(self, result: Result | UnreadableImageError) -> None:
        entry: dict[str, Any] = {"path": str(result.path)}
        if isinstance(result, UnreadableImageError):
            entry |= {"error": result.reason, "detections": []}
        else:
            entry |= dict(zip(("width", "height"), result.size, strict=True))
            if drawing := self._drawings.get(result.path):
                # Read again, so that a batch need not hold its pictures at full size.
                save_drawing(draw(read_image(result.path), result.detections), drawing)
                entry["drawing"] = str(drawing)
            entry["detections"] = result.detections.as_json()
        if self._stream:
            self._stream.write(f"{self._separator}\n{json.dumps(entry)}")
            self._separator = ","


@contextmanager
def open_outputs(
    runner: Runner,
    images: Sequence[Path],
    other_inputs: Iterable[Path],
    folder: Path | None,
    json_path: Path | None,
) -> Iterator[Outputs]:
    """A destination that cannot be used shows at once. The JSON appears whole, or not at all."""
    drawings = drawing_paths(images, folder) if folder else {}
    if json_path:
        check_text_output("--json", json_path, [*runner.files, *images, *other_inputs])
    if folder:
        make_folder(folder)
    if not json_path:
        yield Outputs(drawings, None)
        return
    header = {
        "format_version": JSON_VERSION,
        "settings": asdict(runner.settings),
        "preprocessing": asdict(runner.preprocessing),
    }
    target = Path(os.path.realpath(json_path))
    with atomic_output(target) as scratch, scratch.open("w", encoding="ascii") as stream:
        stream.write(json.dumps(header).removesuffix("}") + ', "images": [')
        yield Outputs(drawings, stream)
        stream.write("\n]}\n")


def check_output(flag: str, path: Path, inputs: Iterable[Path]) -> None:
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise DeployNmsError(f"{flag} would overwrite {quote(path)}, which this run uses.")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 (never raise)
        raise DeployNmsError(f"Cannot write {quote(path)}: it is a folder or a device, not a file.")


def check_text_output(flag: str, path: Path, inputs: Iterable[Path]) -> None:
    check_output(flag, path, inputs)
    # As in `--json *.jpg`, where the first picture is taken for the file to write.
    if path.suffix.lower() in (*SUFFIXES, ".onnx"):
        kind = "JSON" if flag == "--json" else "HTML"
        raise DeployNmsError(f"{flag} takes the file to write, and {quote(path)} is not {kind}.")
