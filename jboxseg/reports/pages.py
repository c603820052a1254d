"""Writes self-contained HTML pages. All template values are escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from jboxseg.io.files import write_text


def _encode_data_url(pixels: np.ndarray, image_format: str = "jpeg") -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=88, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_page(path: Path, template: str, **values: Any) -> None:
    loader = jinja2.PackageLoader("jboxseg.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["embed"] = _encode_data_url
    write_text(path, environment.get_template(f"{template}.html").render(values))
