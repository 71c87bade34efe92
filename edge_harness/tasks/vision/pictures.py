"""Read pictures as cameras, phones and editors save them."""

import math
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import BadInput
from ...worker.wire.tensors import Tensors
from ..inference.data import SampleFolder

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_SIZE = (3072, 4096)
"""The height and width of a 12-megapixel photo. A picture with more pixels is reduced first."""
BUILT_IN_PICTURES = Path(__file__).with_name("samples")

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# Pillow cannot read the last three. They are listed so that they count as unreadable.
SUFFIXES = ".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif".split()  # noqa: SIM905
_MAX_ASPECT_RATIO = 100  # A processor enlarges the shorter side, and the longer one grows with it.


def picture_folder(path: Path) -> SampleFolder:
    _require_pillow()
    return SampleFolder(path, SUFFIXES, _read_file, ("label", "labels", "class", "text"))


def picture_sample(value: Any) -> Tensors:
    """Convert a path, a Pillow image or an array of bytes. A sample has the key "picture"."""
    _require_pillow()
    from PIL import Image

    try:
        if isinstance(value, str | os.PathLike):
            return _read_file(Path(value).expanduser())
        if isinstance(value, np.ndarray) and value.dtype == np.uint8:
            value = Image.fromarray(value)
        if isinstance(value, Image.Image):
            return _to_rgb(value)
    except (BadInput, TypeError, ValueError, OSError) as error:
        name = value if isinstance(value, str | os.PathLike) else "the picture"
        raise BadInput(f"Cannot use {name}: {error}. Give a JPEG, PNG or WebP picture.") from None
    kind = type(value).__name__
    raise BadInput(f"This model takes a path, a Pillow image or a uint8 array, not this {kind}.")


def _read_file(path: Path) -> Tensors:
    from PIL import Image, UnidentifiedImageError

    if not os.path.isfile(path):
        raise BadInput("there is no such file")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise BadInput("it is not a picture in a supported format") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise BadInput(getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def _to_rgb(image: "Image") -> Tensors:
    """Turn the picture upright and drop its alpha channel, as transformers' load_image does."""
    from PIL import Image, ImageOps

    if max(image.size) >= _MAX_ASPECT_RATIO * min(image.size):
        raise BadInput(f"it is too narrow, at {image.width} x {image.height} pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these values to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    factor = math.ceil(math.sqrt(math.prod(image.size) / math.prod(LARGEST_SIZE)))
    return {"picture": np.asarray(image.convert("RGB").reduce(factor))}


def _require_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise BadInput("Pictures need Pillow. Install edge-harness's vision extra.") from None
