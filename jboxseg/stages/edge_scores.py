"""Scores edge maps, from a model or from a directory, against the validation masks at the training scale."""

from collections.abc import Callable, Sequence
from typing import Any

import joblib
import numpy as np

from jboxseg import config
from jboxseg.data import examples
from jboxseg.data.examples import Example
from jboxseg.metrics import edges
from jboxseg.structures.classes import Classes

_PIXELS_PER_PROCESS = 4_000_000
EdgeFunction = Callable[[Example], np.ndarray]
"""Returns an image's edge strengths as uint8 `[classes, h, w]`."""


def score_edges(
    scored: Sequence[Example],
    predict: EdgeFunction,
    classes: Classes,
    edges_config: config.Edges,
    gather: Callable[[Callable[[], np.ndarray]], Sequence[np.ndarray]] = lambda count: [count()],
) -> dict[str, Any]:
    """The edge scores of `results.json`. Unless `edges.test_nms` is set, `with_test_nms` has those after test NMS.

    `gather` calls a function on each process, of which `scored` is the shard, and returns all results.
    """
    protocol, nms_options = edges.PROTOCOLS[edges_config.protocol], sorted({edges_config.test_nms, True})
    counts = np.sum(gather(lambda: _count_matches(scored, predict, classes, protocol, nms_options)), 0)
    results, *thinned_results = (edges.compute_scores(part, classes.names, protocol) for part in counts)
    for thinned in thinned_results:
        results["with_test_nms"] = {key: value for key, value in thinned.items() if key != "curves"}
    return results


def count_edge_matches(
    scored: Sequence[Example], predict: EdgeFunction, classes: Classes, edges_config: config.Edges
) -> np.ndarray:
    """`[classes, 3, 99]` counts."""
    return _count_matches(scored, predict, classes, edges.PROTOCOLS[edges_config.protocol], [edges_config.test_nms])[0]


def _count_matches(
    scored: Sequence[Example],
    predict: EdgeFunction,
    classes: Classes,
    protocol: edges.Protocol,
    nms_options: list[bool],
) -> np.ndarray:
    """`[nms_options, classes, 3, 99]` counts. Matching holds the GIL, so a large set is counted in worker processes."""
    class_count = len(classes.names)

    def create_job(example: Example) -> Any:
        assert example.mask is not None
        instances = np.array(example.instances.load()) if example.instances else None
        labels = examples.ignore_unlabelled_pixels(example, np.array(example.mask.load()))
        return joblib.delayed(_count_image_matches)(nms_options, predict(example), labels, instances, protocol)

    pixel_count = class_count * sum(np.prod(example.image.shape[:2]) for example in scored)
    worker_count = int(np.clip(pixel_count // _PIXELS_PER_PROCESS, 1, joblib.cpu_count()))
    counts = joblib.Parallel(worker_count, return_as="generator", max_nbytes=None, batch_size=1)(
        map(create_job, scored)
    )
    return sum(counts, np.zeros((len(nms_options), class_count, 3, len(edges.THRESHOLDS)), np.int64))


def _count_image_matches(
    nms_options: list[bool],
    maps: np.ndarray,
    labels: np.ndarray,
    instances: np.ndarray | None,
    protocol: edges.Protocol,
) -> np.ndarray:
    return np.stack([edges.count_image_matches(maps, labels, instances, protocol, nms) for nms in nms_options])


def describe_edge_protocol(edges_config: config.Edges) -> dict[str, Any]:
    return {"edges": edges_config.protocol, "instances": edges_config.instances, "test_nms": edges_config.test_nms}
