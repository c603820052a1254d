"""Counts the kernels and bytes of a GPU training step, without a GPU: `python -m benchmarks.kernels SPEC MODEL...`.

`SPEC` is an XLA target config, such as `h100_sxm.txtpb` in XLA's repository. It needs `jax-cuda13-plugin`, a CUDA
toolkit and `JAX_PLATFORMS=cpu`. Nothing is autotuned or run.
"""

import argparse
import math
import re
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from benchmarks import timing
from jboxseg.ops.platform import compiler_options, platform_forms
from jboxseg.stages import resolve_config

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def count_bytes(shape_text: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sides))) * int(bits or 8) // 8
        for bits, sides in _ARRAY.findall(shape_text)
    )


def summarize_program(text: str) -> str:
    """The bytes are those of each kernel's operands and results. A slice counts as a read of its whole operand."""
    instructions = _INSTRUCTION.findall(text[text.index("\nENTRY") :])
    sizes = {name: count_bytes(shape) for name, shape, _, _ in instructions}
    kernels = [
        sizes[name] + sum(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))
        for name, _, opcode, operands in instructions
        if opcode in ("fusion", "custom-call", "copy")
    ]
    windows = re.findall(r"window={size=(\d+)x(\d+).*convolution_kind=fprop", text)
    window = max(int(side) for sides in windows for side in sides)
    return f"{window} | {text.count('convolution_kind=wgrad')} | {len(kernels):,} | {sum(kernels) / 1e9:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("models", nargs="+")
    flags = parser.parse_args()
    topology = topologies.get_topology_desc(platform="cuda", target_config=flags.spec.read_text(), topology="1x1x1")
    sharding = SingleDeviceSharding(topology.devices[0])
    print("step | largest forward window | cuDNN kernel gradients | kernels | GB moved | GB of temporaries")
    for model in flags.models:
        size = (512, 1024) if model == "erfnet" else (512, 512)
        run_config = timing.build_config(model, size, 6, 1, **{"train.precision": "bfloat16"})
        with platform_forms("gpu"):
            run = resolve_config.build_experiment(run_config)
            arguments = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                (run.trainer.pack_state(run.create_abstract_state()), run.sampler.build_batch(0)),
            )
            compiled = jax.jit(run.trainer.step, donate_argnums=0).lower(*arguments).compile(compiler_options())
        temporaries = compiled.memory_analysis().temp_size_in_bytes / 1e9
        print(f"{model}, 6 x {size[0]} x {size[1]} | {summarize_program(compiled.as_text())} | {temporaries:.1f}")


if __name__ == "__main__":
    main()
