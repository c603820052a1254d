"""Compares the edge evaluator with pyEdgeEval on a run's validation maps: `python -m benchmarks.edge_evaluator RUN`.

It needs `pyEdgeEval` and `opencv-python-headless`. Each evaluator makes its own true edges from the masks, under the
Cityscapes protocol, and has one process.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from pyEdgeEval.common.multi_label import calculate_metrics, evaluate_boundaries_threshold
from pyEdgeEval.preprocess import binary_thin
from pyEdgeEval.utils import mask2bdry

import jboxseg
from jboxseg.data import dataset
from jboxseg.io import images
from jboxseg.metrics import edges
from jboxseg.runs.directory import read_run_config
from jboxseg.structures.classes import IGNORE

PROTOCOL = edges.PROTOCOLS["cityscapes"]


def evaluate_with_jboxseg(samples: list[dict]) -> tuple[float, float]:
    counts = sum(
        edges.count_image_matches(s["map"][None], s["labels"], None, PROTOCOL, test_nms=False) for s in samples
    )
    scores = edges.compute_scores(counts, ["first"], PROTOCOL)
    return scores["mf"], scores["ap"]


def evaluate_with_pyedgeeval(samples: list[dict]) -> tuple[float, float]:
    def evaluate_sample(sample: dict) -> tuple[np.ndarray, ...]:
        region, ignored = ((sample["labels"] == value).astype(np.uint8) for value in (1, IGNORE))
        truth = binary_thin(mask2bdry(region, ignored, radius=1))
        return evaluate_boundaries_threshold(edges.THRESHOLDS, sample["map"] / 255, truth, max_dist=PROTOCOL.tolerance)

    scores = calculate_metrics(evaluate_sample, len(edges.THRESHOLDS), samples, nproc=1)[2]
    return scores["ODS_f1"], scores["AUC"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--every", type=int, default=5, help="take every n-th image")
    flags = parser.parse_args()
    config, model = read_run_config(flags.workdir)[0], jboxseg.load(flags.workdir)
    samples = [
        {
            "name": e.name,
            "map": images.quantize_to_uint8(model.predict_maps(e.image.load()).edges[0]),
            "labels": np.array(e.mask.load()),
        }
        for e in dataset.load_dataset(config.data, config.seed, validation_only=True).scored_examples[:: flags.every]
    ]
    for name, evaluator in (("jboxseg", evaluate_with_jboxseg), ("pyEdgeEval", evaluate_with_pyedgeeval)):
        start_time = time.perf_counter()
        mf, ap = evaluator(samples)
        print(f"\n{name:10} {len(samples)} images: MF {mf:.4f}, AP {ap:.4f}, {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    main()
