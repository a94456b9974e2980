"""Every peer, doing our node's whole job from the same raw head."""

from dataclasses import replace
from functools import partial

import numpy as np

from scripts.benchmark import graph_peers, list_peers
from scripts.benchmark.timing import median_us
from tests.support.nodes import run_native

MOST_LISTED = 50_000  # Beyond this, the hard peers that compare all pairs take minutes.


def _after_numpy(suppress, example, settings, encoding):
    def image_picks(head, image):
        found = list_peers.candidates(head, image, settings.score_threshold, encoding)
        return suppress(*found, settings) if len(found[1]) else ()

    def prepare(head):
        first, *others = (partial(image_picks, head, i) for i in range(len(head["scores"])))
        return first if not others else lambda: [call() for call in (first, *others)]

    return prepare


PEERS = {
    "onnxruntime, hard": ("none", graph_peers.onnxruntime_hard),
    "OpenVINO, hard": ("none", graph_peers.openvino_nms),
    "NumPy + torchvision, hard": ("none", partial(_after_numpy, list_peers.torchvision_hard)),
    "NumPy + OpenCV, hard": ("none", partial(_after_numpy, list_peers.opencv_hard)),
    "NumPy + OpenCV, linear": ("linear", partial(_after_numpy, list_peers.opencv_soft)),
    "NumPy + OpenCV, Gaussian": ("gaussian", partial(_after_numpy, list_peers.opencv_soft)),
    "OpenVINO, Gaussian": ("gaussian", graph_peers.openvino_nms),
    "NumPy + TensorFlow, Gaussian": (
        "gaussian",
        partial(_after_numpy, list_peers.tensorflow_gaussian),
    ),
}


def method_of(name):
    return PEERS[name][0]


def peer(name, example, settings, encoding):
    soft, make = PEERS[name]
    return make(example, replace(settings, soft=soft), encoding)


def checked_peer(name, head, settings, encoding):
    """A peer that found far more or fewer objects than we do would not be doing our job."""
    contender = peer(name, head, settings, encoding)
    ours = run_native(head, replace(settings, soft=method_of(name)), encoding)["num_dets"].item()
    theirs = min(len(contender(head)()), settings.max_detections)
    np.testing.assert_allclose(theirs, ours, rtol=0.1, atol=1, err_msg=name)
    return contender


def front_runners(head, settings, encoding):
    """For each method, the peers within twice the fastest one's time on this image."""
    listed = len(list_peers.candidates(head, 0, settings.score_threshold, encoding)[1])
    names = [
        n
        for n in PEERS
        if listed <= MOST_LISTED or not (n.startswith("NumPy") and method_of(n) == "none")
    ]
    times = {n: median_us(checked_peer(n, head, settings, encoding)(head)) for n in names}
    return [
        name
        for name in names
        if times[name] <= 2 * min(times[n] for n in names if method_of(n) == method_of(name))
    ]
