"""The demo's scenes as a labelled data set. scripts/check_install.py uses this outside pytest."""

import json

import numpy as np
from PIL import Image

from deploy_nms.demo.scenes import NAMES, SIZE, make_scene


def write_scenes(images, labels, count=12):
    """Pictures in the folder `images`, and COCO's JSON in the file `labels`."""
    images.mkdir()
    listed, objects = [], []
    for number in range(count):
        scene, name = make_scene(number), f"{number}.png"
        Image.fromarray(np.uint8(255 * scene.render().transpose(1, 2, 0))).save(images / name)
        listed.append({"id": number, "file_name": name, "width": SIZE, "height": SIZE})
        for shape in scene.shapes:
            x1, y1, x2, y2 = shape.box
            place = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            ids = {"id": len(objects) + 1, "image_id": number, "category_id": shape.label}
            objects.append(ids | place)
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    labels.write_text(
        json.dumps({"images": listed, "annotations": objects, "categories": categories})
    )
