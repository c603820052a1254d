"""CVAT for images 1.1."""

from jboxseg.formats.cvat.reader import read_annotations
from jboxseg.formats.cvat.writer import FILE_NAMES, encode_files

__all__ = ["FILE_NAMES", "encode_files", "read_annotations"]
