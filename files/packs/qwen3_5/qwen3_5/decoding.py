"""Turns an image file into a picture of whole tokens, with the pixels that transformers' Pillow backend gives."""

from __future__ import annotations

import hashlib
import io
import math
from typing import Any

from PIL import Image, UnidentifiedImageError

from .sources import BadImage
from .steps import Picture
from .vision_config import Vision

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and runs a program for some
MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200

_TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels. Scale it down."
_ORIENTATION = 0x0112  # EXIF's tag
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)


def decode(data: bytes, vision: Vision) -> Picture:
    try:
        image = _upright(data)
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage(f"is damaged, or in none of the formats {', '.join(FORMATS)}. Send one of those.") from None
    except Image.DecompressionBombError:
        raise BadImage(_TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow's readers raise nearly every kind
        raise BadImage(f"is damaged ({error}). Send the whole file again.") from None
    side = vision.token_side
    if vision.resample is not None:
        rows, columns = _grid(image.height, image.width, vision)
        image = image.resize((columns * side, rows * side), vision.resample)
    elif image.height % side or image.width % side or image.height * image.width > vision.max_pixels:
        raise BadImage(
            f"has {image.width}x{image.height} pixels, and this model's processor scales nothing. "
            f"Send sides that are multiples of {side}, and at most {vision.max_pixels:,} pixels."
        )
    pixels = image.tobytes()
    digest = hashlib.sha256(f"{image.size}".encode() + pixels).digest()
    return Picture(image.height // side, image.width // side, digest, pixels)


def most_tokens(vision: Vision) -> int:
    """No picture has more. Rounding its sides up to whole tokens can add a row and a column."""
    area = max(vision.min_pixels, vision.max_pixels) // vision.token_side**2 + 1
    return area + math.isqrt(area * MAX_ASPECT) + math.isqrt(area) + 2


def _upright(data: bytes) -> Any:
    """The size is judged by the header, before memory is spent. Of an animation, this is the first frame."""
    with Image.open(io.BytesIO(data), formats=FORMATS) as header:
        width, height = header.size
        if width * height > MAX_PIXELS:
            raise BadImage(_TOO_MANY_PIXELS)
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise BadImage(f"has {width}x{height} pixels: one side is over {MAX_ASPECT} times the other. Crop it.")
        header.verify()  # PNG's checksums, which loading passes over
    with Image.open(io.BytesIO(data), formats=FORMATS) as image:
        image.load()
        turn = _turn(image)
        return _in_rgb(image.transpose(getattr(Image, turn)) if turn else image)


def _turn(image: Any) -> str | None:
    """Pillow's own function also writes the tags anew, and fails for any that a camera has got wrong."""
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # the pixels are whole
        return None


def _in_rgb(image: Any) -> Any:
    """As a viewer shows it. Pillow by itself would clip 16 bits, and uncover what is transparent, often black."""
    if image.mode in ("I", "I;16"):
        return image.convert("I").point(lambda grey: grey * (1 / 257) + 0.5).convert("RGB")
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _grid(height: int, width: int, vision: Vision) -> tuple[int, int]:
    """The nearest rows and columns of tokens, unless their area is out of bounds."""
    side = vision.token_side
    rows, columns = round(height / side), round(width / side)
    area = rows * columns * side**2
    if area > vision.max_pixels:
        shrink = math.sqrt(height * width / vision.max_pixels)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if area < vision.min_pixels:
        grow = math.sqrt(vision.min_pixels / (height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns
