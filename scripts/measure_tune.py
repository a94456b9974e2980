"""Print the time, memory and agreement figures of docs/tune.md, for a default sweep on one thread.

    python -m scripts.measure_tune MODEL IMAGES LABELS.json [--family NAME] [--copies N] [--check]

The model's classes must be COCO's. `--copies` repeats the images. `--check` needs pycocotools: it
runs the three finalists as patched models, and scores what they find.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import onnx

import deploy_nms
from deploy_nms.tuning import sweeping
from deploy_nms.tuning.grid import MIN_SCORE
from tests.support.labelled import STATS, coco_metrics, coco_results


def repeated(images: Path, labels: dict, copies: int, folder: Path) -> tuple[Path, Path]:
    document = labels | {"images": [], "annotations": []}
    for copy in range(copies):
        (folder / str(copy)).mkdir()
        for image in labels["images"]:
            name = f"{copy}/{image['file_name']}"
            (folder / name).symlink_to((images / image["file_name"]).resolve())
            document["images"].append(image | {"id": f"{copy}-{image['id']}", "file_name": name})
        document["annotations"] += [
            one | {"image_id": f"{copy}-{one['image_id']}"} for one in labels["annotations"]
        ]
    (folder / "labels.json").write_text(json.dumps(document))
    return folder, folder / "labels.json"


def timed_sweep(*arguments: Path, family: str | None):
    run_batch, runs = sweeping.run_batch, []

    def timed(*given):
        start = time.process_time()
        outputs = run_batch(*given)
        runs.append(time.process_time() - start)
        return outputs

    start = time.process_time()
    with mock.patch.object(sweeping, "run_batch", timed):
        result = deploy_nms.tune(*arguments, family=family, names="coco", threads=1)
    total, network = time.process_time() - start, sum(runs[: result.images])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{result}\n\n{len(runs)} runs of the network, {network:.1f} s for the images")
    print(f"all else {total - network:.1f} s ({total / network - 1:.2f}x), peak {peak:.0f} MiB")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "images", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--family")
    parser.add_argument("--copies", type=int)
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    labels, data = json.loads(given.labels.read_text()), (given.images, given.labels)
    with tempfile.TemporaryDirectory() as folder:
        if given.copies:
            data = repeated(given.images, labels, given.copies, Path(folder))
        result = timed_sweep(given.model, *data, family=given.family)
        for choice in (one.choice for one in result.finalists if given.check):
            options = choice.options | {"family": given.family, "score_threshold": MIN_SCORE}
            onnx.save(deploy_nms.patch(given.model, **options), path := Path(folder, "a.onnx"))
            theirs = coco_metrics(labels, coco_results(path, given.images, labels, names="coco"))
            gap = max(abs(theirs[name] - result.table[choice][name]) for name in STATS)
            print(f"{choice}: {theirs['ap']:.2f} AP in pycocotools; no metric differs by {gap:.0e}")


if __name__ == "__main__":
    main()
