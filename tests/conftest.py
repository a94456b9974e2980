import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
os.environ.setdefault("DEPLOY_NMS_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The reference's tensors are too small to share.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DEPLOY_NMS_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
