"""Where a model's external data may lie: in files of its own, inside the model's folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from deploy_nms.errors import DeployNmsError


def check_locations(proto: onnx.ModelProto, folder: Path | None) -> None:
    """Refuse any other place. `folder` is None for a model that came from no file.

    This reads the whole message, not onnx-ir's view of it, since runtimes are given the file.
    """
    locations = {
        entry.value
        for tensor in _tensors(proto)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for location in sorted(locations, key=str):
        if folder is None:
            raise DeployNmsError(
                f"The ModelProto's weights are in {location!r}, and it does not say in which "
                "folder. Pass the model's path instead."
            )
        try:
            _check(folder / location, folder)
        except (OSError, ValueError, TypeError) as error:
            raise unreadable(location, error) from error


def unreadable(location: str, reason: Exception) -> DeployNmsError:
    return DeployNmsError(f"Cannot read the external data {location!r}: {reason}.")


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _check(path: Path, folder: Path) -> None:
    if not real_path(path).is_relative_to(real_path(folder)):
        raise ValueError("it lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"there is no such file in {folder}")
    if path.stat().st_nlink > 1:
        raise ValueError("it has another hard link, which may lie anywhere")


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):  # These are many, and hold none.
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from _tensors(part)
