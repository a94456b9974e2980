"""The nodes' names, inputs, outputs and attributes, as docs/node.md specifies them."""

from dataclasses import asdict, dataclass
from typing import Literal

from deploy_nms.settings import Settings, Voting

DOMAIN = "trt.plugins"
OP_TYPE = "SoftNMS"
VOTING_OP_TYPE = "BoxVoting"
FORMAT_VERSION = 1
OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes", "det_indices")
VOTED_BOXES = "voted_boxes"  # BoxVoting's one output.

Layout = Literal["anchors_first", "channels_first"]
BoxFormat = Literal["xyxy", "cxcywh", "xywh", "yxyx"]
Activation = Literal["none", "sigmoid", "softmax"]


@dataclass(frozen=True)
class Encoding:
    """Where the node finds boxes and scores in its input tensors, and what they mean."""

    box_layout: Layout | Literal["per_class"] = "anchors_first"
    box_offset: int = 0
    box_channels: int = 4
    box_format: BoxFormat | Literal["distribution", "cell"] = "xyxy"
    score_layout: Layout = "anchors_first"
    score_offset: int = 0
    num_classes: int = 0  # 0: every channel from score_offset on
    activation: Activation | Literal["clip"] = "none"
    background_class: int = -1
    has_objectness: bool = False
    objectness_layout: Layout = "anchors_first"
    objectness_offset: int = 0
    objectness_activation: Literal["none", "sigmoid"] = "none"
    has_class_ids: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        optional = {
            "objectness": self.has_objectness,
            "class_ids": self.has_class_ids,
            "anchors": self.box_format in ("distribution", "cell"),
        }
        return ("boxes", "scores", "thresholds", *(name for name in optional if optional[name]))


def node_attributes(settings: Settings, encoding: Encoding) -> dict[str, int | str]:
    """Every attribute, since a function's defaults do not reach a kernel."""
    attributes = {
        "plugin_version": "1",
        "plugin_namespace": "",  # TensorRT 10.15+ prefers the plugin only when this is present.
        "format_version": FORMAT_VERSION,
        "soft": settings.soft,
        "max_detections": settings.max_detections,
        "max_candidates": settings.max_candidates or 0,
        "class_agnostic": settings.class_agnostic,
        "best_class": settings.best_class,
        **asdict(encoding),
    }
    return {name: v if isinstance(v, str) else int(v) for name, v in attributes.items()}


@dataclass(frozen=True)
class VarianceEncoding:
    """Where BoxVoting finds the uncertainty of each box's sides."""

    variance_format: Literal["log_variance", "distribution"] = "log_variance"
    variance_layout: Layout | Literal["per_class"] = "anchors_first"
    variance_offset: int = 0
    variance_channels: int = 4


@dataclass(frozen=True)
class VotingNode:
    """A BoxVoting node, after a SoftNMS node with these settings and this encoding."""

    settings: Settings
    encoding: Encoding
    voting: Voting
    variance: VarianceEncoding = VarianceEncoding()

    @property
    def inputs(self) -> tuple[str, ...]:
        names = (*self.encoding.inputs, "num_dets", "det_classes", "det_indices")
        if self.voting.vote == "score":
            return names
        strides = ["strides"] if self.variance.variance_format == "distribution" else []
        return (*names, "vote_sigma", "variance", *strides)

    @property
    def attributes(self) -> dict[str, int | str]:
        inherited = node_attributes(self.settings, self.encoding)
        return {**inherited, "vote": self.voting.vote, **asdict(self.variance)}
