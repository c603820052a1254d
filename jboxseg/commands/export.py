"""`export`: writes a model that runs without this package, as ONNX or as StableHLO."""

import logging
from pathlib import Path

import jax

from jboxseg import load
from jboxseg.commands import outputs
from jboxseg.errors import UserError
from jboxseg.export.stablehlo import serialize_stablehlo
from jboxseg.io.files import write_bytes
from jboxseg.io.guard import guard_outputs
from jboxseg.ops.platform import plain_forms
from jboxseg.runs.directory import list_model_files
from jboxseg.structures.image_size import Size

log = logging.getLogger(__name__)


def export_model(workdir: Path, output_path: Path, size: Size | None = None, overwrite: bool = False) -> None:
    """`size` fixes the image size of an ONNX model, and its batch size to 1."""
    if output_path.suffix not in (".onnx", ".stablehlo"):
        raise UserError(f"--output must end in .onnx or .stablehlo, which selects the format, got {output_path}.")
    if size and output_path.suffix != ".onnx":
        raise UserError(f"--size applies only to an .onnx file, but --output is {output_path}.")
    outputs.check_output_outside_run_data(workdir, output_path)
    with guard_outputs(output_path.parent, "export", [output_path.name], overwrite, list_model_files(workdir)):
        predictor = load(workdir)
        with plain_forms(True), jax.default_matmul_precision("highest"):
            if output_path.suffix == ".onnx":
                from jboxseg.export.onnx_model import serialize_onnx

                write_bytes(output_path, serialize_onnx(predictor, size))
            else:
                write_bytes(output_path, serialize_stablehlo(predictor))
    log.info("Wrote %s. Its labels are: %s.", output_path, ", ".join(predictor.classes))
