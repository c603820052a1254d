"""COCO JSON."""

from jboxseg.formats.coco.reader import read_annotations
from jboxseg.formats.coco.writer import FILE_NAMES, encode_files

__all__ = ["FILE_NAMES", "encode_files", "read_annotations"]
