"""An estimate of scaling from the compiled step's bytes and collectives: `python -m benchmarks.scaling`.

The step is compiled, not run, for eight CPU devices, with the layers that accelerators use.
"""

import math
import re

import jax

from benchmarks import timing
from jboxseg.ops.platform import plain_forms
from jboxseg.reports import tables
from jboxseg.stages import resolve_config
from jboxseg.training import parallel

# Assumed, for hosts of eight H100s: bytes and operations a second, and seconds.
MEMORY_BANDWIDTH, FLOPS, NVLINK_BANDWIDTH, NETWORK_BANDWIDTH = 2.5e12, 400e12, 300e9, 40e9
HOST_LATENCY, HOP_LATENCY = 15e-6, 5e-6
DEVICE_COUNTS = (8, 16, 32, 64, 128, 256)


def estimate_all_reduce_seconds(size: float, device_count: int) -> float:
    """A ring in each host, then a tree over the hosts, in which each device carries an eighth."""
    host_count = device_count // 8
    host_seconds = HOST_LATENCY + 2 * 7 / 8 * size / NVLINK_BANDWIDTH
    return (
        host_seconds
        + 2 * math.log2(host_count) * HOP_LATENCY
        + 2 * (host_count - 1) / host_count * size / 8 / NETWORK_BANDWIDTH
    )


def estimate_scaling(model: str, crop: tuple[int, int], device_batch_size: int, **changes: object) -> list[str]:
    experiment = resolve_config.build_experiment(timing.build_config(model, crop, 8 * device_batch_size, 2, **changes))
    with plain_forms(True):
        arguments = (
            parallel.replicate_tree(experiment.create_abstract_state()),
            parallel.shard_batch(experiment.sampler.build_batch(0)),
        )
        compiled = parallel.compile_step(experiment.trainer.step, *arguments)
    results = re.findall(r" = (.*?) all-reduce\(", compiled.as_text())
    shapes = ([re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", result)] for result in results)
    sizes = [4 * sum(math.prod(map(int, shape)) for shape in parts) for parts in shapes]
    cost = compiled.cost_analysis()
    byte_count = cost["bytes accessed"] / 2  # Compiled in float32; activations would be bfloat16.
    step_seconds = max(byte_count / MEMORY_BANDWIDTH, cost["flops"] / FLOPS)
    efficiencies = (
        step_seconds / (step_seconds + sum(estimate_all_reduce_seconds(size, count) for size in sizes))
        for count in DEVICE_COUNTS
    )
    cells = f"{byte_count / 1e9:.0f}", f"{len(sizes)}", f"{sum(sizes) / 1e6:.0f}", f"{1000 * step_seconds:.0f}"
    return [
        f"{model}, {device_batch_size} of {crop[0]} x {crop[1]}",
        *cells,
        *(f"{efficiency:.0%}" for efficiency in efficiencies),
    ]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    rows = [
        [
            "network, crops on each device",
            "GB moved",
            "all-reduces",
            "MB reduced",
            "ms alone",
            *map(str, DEVICE_COUNTS),
        ],
        estimate_scaling("erfnet", (512, 1024), 6),
        estimate_scaling("resnet18", (512, 512), 6),
        estimate_scaling("casenet101", (472, 472), 1, task="edges"),
    ]
    print(tables.format_markdown(rows))


if __name__ == "__main__":
    main()
