"""A working command line for each command that takes a model, so that tests can cover them all."""

from pathlib import Path

from tests.support.running import picture, save_patched

# MODEL is a patched `block_finder`. The other files are those that `model_command` makes.
MODEL_COMMANDS = {
    "inspect": "inspect MODEL",
    "patch": "patch MODEL -o out.onnx --sigma 0.3",
    "run": "run MODEL pictures --draw drawn --json out.json",
    "verify": "verify MODEL --images pictures --runtime onnxruntime",
    "verify --original": "verify other.onnx --original MODEL --images pictures",
    "fuse": "fuse other.onnx MODEL -o out.onnx",
    "build": "build MODEL --runtime rtx --arch 89 -o out.engine",
}


def model_command(name, model):
    """Its arguments, after making the other files that it reads in the working folder."""
    picture(Path("pictures/block.png"))
    save_patched("other.onnx")
    return [str(model) if word == "MODEL" else word for word in MODEL_COMMANDS[name].split()]
