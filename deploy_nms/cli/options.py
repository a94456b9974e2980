"""The flags that several commands take.

`@with_flags(PREPROCESSING)` adds a group to a command, which finds the values in `context.params`,
by the names of the library's options. Each is None unless it is given.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

import typer

from deploy_nms.form import Family

Command = Callable[..., None]


def with_flags(*groups: Mapping[str, Any]) -> Callable[[Command], Command]:
    flags = {name: annotation for group in groups for name, annotation in group.items()}
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def extended(**arguments: Any) -> None:
            command(**{name: v for name, v in arguments.items() if name not in flags})

        own = inspect.signature(command).parameters.values()
        added = (keyword(name, default=None, annotation=flags[name]) for name in flags)
        extended.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        extended.__annotations__ = command.__annotations__ | flags
        return extended

    return decorate


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Preprocessing")


PREPROCESSING = {
    "resize": Annotated[
        str | None, _option("MODE", "letterbox (centred), top-left (letterbox), stretch or none.")
    ],
    "pad_value": Annotated[int | None, _option("0..255", "The grey of a letterbox's padding.")],
    "input_size": Annotated[
        str | None, _option("HxW", "For an input of dynamic size: 640, or 480x640.")
    ],
    "input_layout": Annotated[
        str | None, _option("LAYOUT", "nchw or nhwc, where the input's shape does not show it.")
    ],
    "channel_order": Annotated[str | None, _option("ORDER", "rgb or bgr.")],
    "divide_by": Annotated[
        float | None, _option("N", "The input is (pixel / N - mean) / std. Usually 255 or 1.")
    ],
    "mean": Annotated[str | None, _option("M[,M,M]", "In the model's channel order.")],
    "std": Annotated[str | None, _option("S[,S,S]", "In the model's channel order.")],
    "box_units": Annotated[
        str | None,
        _option("UNITS", "The model's boxes: pixels of its input, or normalized (0 to 1)."),
    ],
}


def _open(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="What the graph leaves open")


def _by_hand(metavar: str | None, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="A head described by hand")


HEAD = {
    "family": Annotated[str | None, _open("NAME", f"One of {', '.join(get_args(Family))}.")],
    "anchors": Annotated[
        str | None, _open("W,H,...", "For raw YOLOv5 or v7 maps: pixels, finest level first.")
    ],
    "strides": Annotated[str | None, _open("8,16,32", "Of each level, if patch asks for them.")],
    "boxes": Annotated[
        str | None, _by_hand("TENSOR", "A tensor, or channels of one: 'output0[:4]'.")
    ],
    "scores": Annotated[str | None, _by_hand("TENSOR", "Class scores, as in 'output0[5:]'.")],
    "objectness": Annotated[str | None, _by_hand("TENSOR", "Multiplies the scores: 'output0[4]'.")],
    "box_format": Annotated[str | None, _by_hand("FORMAT", "xyxy, cxcywh, xywh or yxyx.")],
    "activation": Annotated[
        str | None, _by_hand(None, "To apply to the scores: none, sigmoid or softmax.")
    ],
    "background_class": Annotated[int | None, _by_hand(None, "A score column to skip.")],
}

NamesOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Class names: a file with one a line, coco, or coco91 (torchvision's ids).",
        show_default="the model's own",
    ),
]
ProviderOption = Annotated[str, typer.Option(help="onnxruntime's: cpu or cuda.")]


def path_option(metavar: str, text: str, *names: str) -> Any:
    """The library says why a file cannot be read."""
    return typer.Option(*names, metavar=metavar, help=text, readable=False)
