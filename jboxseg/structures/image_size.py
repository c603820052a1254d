"""The type and the upper limit of an image size."""

MAX_PIXELS = 250_000_000

Size = tuple[int, int]
"""Height and width."""
