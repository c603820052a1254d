"""YOLO's text files."""

from jboxseg.formats.yolo.reader import NAME_LISTS, SUFFIXES, find_label_files, read_annotations
from jboxseg.formats.yolo.writer import FILE_NAMES, encode_files, get_image_paths

__all__ = [
    "FILE_NAMES",
    "NAME_LISTS",
    "SUFFIXES",
    "encode_files",
    "find_label_files",
    "get_image_paths",
    "read_annotations",
]
