"""Label Studio's JSON tasks."""

from jboxseg.formats.label_studio.reader import read_annotations
from jboxseg.formats.label_studio.writer import FILE_NAMES, encode_files

__all__ = ["FILE_NAMES", "encode_files", "read_annotations"]
