"""MF (ODS) and AP of semantic edges, as the SBD and Cityscapes benchmarks count them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from jboxseg.metrics.thinning import thin_levels, thin_mask
from jboxseg.ops import boundaries
from jboxseg.structures.classes import IGNORE

THRESHOLDS = np.arange(1, 100) / 100
_MAX_CANDIDATE_PAIRS = 150_000
"""The approximate number of candidate pairs in one matching problem."""


class Protocol(NamedTuple):
    tolerance: float
    """Edges match within this fraction of the image's diagonal."""
    original: bool = False
    """SBD's original rules: images without the class are skipped, and predictions deep inside an object dropped."""
    margin: int = 0
    """This many pixels at the border are not scored."""


PROTOCOLS = {
    "sbd_original": Protocol(0.02, original=True),
    "sbd": Protocol(0.0075, margin=5),
    "cityscapes": Protocol(0.0035),
}


def count_image_matches(
    maps: np.ndarray, labels: np.ndarray, instances: np.ndarray | None, protocol: Protocol, test_nms: bool
) -> np.ndarray:
    """`count_class_matches` for each class of the uint8 `maps` `[classes, H, W]`."""
    strengths = (boundaries.suppress_non_maxima(plane / np.float32(255)) if test_nms else plane / 255 for plane in maps)
    return np.stack(
        [count_class_matches(plane, labels, instances, label, protocol) for label, plane in enumerate(strengths, 1)]
    )


def count_class_matches(
    strength: np.ndarray, labels: np.ndarray, instances: np.ndarray | None, label: int, protocol: Protocol
) -> np.ndarray:
    """int64 `[3, 99]` for one class in one image: at each threshold the matched, predicted and true pixels.

    Args:
        strength: the predicted edges of the class, from 0 to 1.
        labels: the true labels.
        instances: if given, the boundaries between instances are true edges too.
        label: the class.
        protocol: the rules.
    """
    scored = np.zeros(labels.shape, bool)
    scored[protocol.margin : labels.shape[0] - protocol.margin, protocol.margin : labels.shape[1] - protocol.margin] = 1
    truth = find_true_edges(np.where(scored, labels, IGNORE), instances, label, protocol)
    if protocol.original and not truth.any():
        return np.zeros((3, len(THRESHOLDS)), np.int64)
    inside = labels == label if protocol.original else None
    return match_edges(strength * scored, truth, protocol.tolerance * math.hypot(*labels.shape), inside)


def find_true_edges(labels: np.ndarray, instances: np.ndarray | None, label: int, protocol: Protocol) -> np.ndarray:
    """One class's thinned boundary. The original rules mark each 2 x 2 block with two labels, as SBD's files do."""
    offsets = [(0, 1), (1, 0), (1, 1)] if protocol.original else boundaries.list_disk_offsets(1)
    binary_labels = np.where(labels == IGNORE, labels, labels == label)
    return thin_mask(boundaries.find_class_edges(binary_labels, instances, 1, offsets)[0])


def match_edges(
    strength: np.ndarray, truth: np.ndarray, distance: float, inside: np.ndarray | None = None
) -> np.ndarray:
    """Thins `strength` at each threshold and pairs its pixels one to one with those of `truth` within `distance`.

    Only the number of pairs counts, so a maximum matching replaces the benchmark's assignment. Pixels of
    `inside` that have no true edge within `distance` are not counted as predictions.
    """
    points, is_predicted = thin_levels(np.searchsorted(THRESHOLDS, strength, side="right"), len(THRESHOLDS))
    true = np.argwhere(truth)
    pairs = KDTree(points).sparse_distance_matrix(KDTree(true), distance, output_type="ndarray")
    graph = sparse.csr_array((np.ones(len(pairs), bool), (pairs["i"], pairs["j"])), (len(points), len(true)))
    if inside is not None:
        is_predicted &= (np.diff(graph.indptr) > 0) | ~inside[*points.T]
    matched = np.zeros(len(is_predicted), np.int64)
    for rows, subgraph in _split_graph(graph):
        matched += [
            _count_maximum_matching(subgraph[np.flatnonzero(row)]) if row.any() else 0 for row in is_predicted[:, rows]
        ]
    return np.array([matched, is_predicted.sum(1), [len(true)] * len(is_predicted)], np.int64)


def _split_graph(graph: sparse.csr_array) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """Yields groups of rows that share no column, with their subgraphs, since maximum flow takes superlinear time."""
    n, m = graph.shape
    adjacency = sparse.block_array([[None, graph], [sparse.csr_array((m, n), dtype=bool), None]], format="csr")
    components = sparse.csgraph.connected_components(adjacency, directed=False)[1]
    degrees = np.diff(graph.indptr)
    groups = (np.cumsum(np.bincount(components, np.pad(degrees, (0, m)))) // _MAX_CANDIDATE_PAIRS)[components]
    for group in np.unique(groups[:n][degrees > 0]):
        rows = np.flatnonzero((groups[:n] == group) & (degrees > 0))
        yield rows, graph[rows][:, np.flatnonzero(groups[n:] == group)]


def _count_maximum_matching(graph: sparse.csr_array) -> int:
    """The size of a maximum matching, as a flow. SciPy's own matcher is ten times slower on some edge maps."""
    n, m = graph.shape
    source, sink = n + m, n + m + 1
    heads = np.concatenate([graph.indices + n, np.full(m, sink), np.arange(n)], dtype=np.int32)
    starts = np.concatenate([graph.indptr, graph.nnz + 1 + np.arange(m), [len(heads)] * 2], dtype=np.int32)
    network = sparse.csr_array((np.ones_like(heads), heads, starts), (sink + 1, sink + 1))
    return int(sparse.csgraph.maximum_flow(network, source, sink).flow_value)


def compute_scores(counts: np.ndarray, names: Sequence[str], protocol: Protocol) -> dict[str, Any]:
    """The scores of `results.json` from `[classes, 3, 99]` counts. A class with no true edge has None."""
    curves = {
        name: {"recall": matched / true, "precision": matched / np.maximum(predicted, 1)}
        for name, (matched, predicted, true) in zip(names, counts, strict=True)
        if true.any()
    }
    results: dict[str, Any] = {}
    for key, measure in (
        ("mf", _compute_best_f),
        ("ap", _compute_interpolated_area if protocol.original else _compute_area),
    ):
        class_scores = {name: measure(**curve) for name, curve in curves.items()}
        results[key] = float(np.mean(list(class_scores.values()))) if class_scores else None
        results[f"{key}_by_class"] = {name: class_scores.get(name) for name in names}
    serialized_curves = {
        name: {axis: values.round(5).tolist() for axis, values in curve.items()} for name, curve in curves.items()
    }
    return results | {"curves": serialized_curves}


def _compute_best_f(recall: np.ndarray, precision: np.ndarray) -> float:
    """The best F score along the curve, between the thresholds too."""
    positions = np.linspace(0, len(recall) - 1, 100 * (len(recall) - 1) + 1)
    r, p = (np.interp(positions, np.arange(len(recall)), values) for values in (recall, precision))
    return float((2 * p * r / np.maximum(p + r, 1e-12)).max())


def _compute_area(recall: np.ndarray, precision: np.ndarray) -> float:
    """The area under the curve, over the recall that the thresholds reach."""
    recall, first_indices = np.unique(recall, return_index=True)
    return (
        float(np.interp(np.arange(100) / 100, recall, precision[first_indices], 0, 0).mean())
        if len(first_indices) > 1
        else 0.0
    )


def _compute_interpolated_area(recall: np.ndarray, precision: np.ndarray) -> float:
    """The original benchmark's AP: at each of 101 recalls, the best precision with at least that recall."""
    return float(np.mean([precision[recall >= min_recall].max(initial=0) for min_recall in np.arange(101) / 100]))
