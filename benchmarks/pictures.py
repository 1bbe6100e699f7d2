"""The datasets that need Pillow."""

import io
import random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.data import Made


class Jpegs(Made):
    """Decodes a JPEG of 500 by 375, and resizes it to 224 by 224."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        rng = np.random.default_rng(0)
        self._files = [jpeg(rng) for _ in range(8)]

    def make(self, index: int) -> np.ndarray:
        image = Image.open(io.BytesIO(self._files[index % len(self._files)]))
        return np.array(image.resize((224, 224), Image.Resampling.BILINEAR))


class Augmented(Made):
    """Images of 32 by 32, with the many small calls of a usual recipe for CIFAR."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self._pixels = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8)

    def make(self, index: int) -> np.ndarray:
        draw = random.Random(index)
        image = ImageOps.expand(Image.fromarray(self._pixels[index % len(self._pixels)]), 4)
        left = draw.randrange(9)
        top = draw.randrange(9)
        image = image.crop((left, top, left + 32, top + 32))
        if draw.random() < 0.5:
            image = ImageOps.mirror(image)
        image = image.rotate(draw.uniform(-15, 15))
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(draw.uniform(0.6, 1.4))
        pixels = (np.asarray(image, np.float32) / 255 - 0.5) / 0.25
        pixels[top : top + 8, left : left + 8] = 0
        return pixels


def jpeg(rng: np.random.Generator) -> bytes:
    """Smooth noise with some grain, which compresses about as well as a photograph."""
    coarse = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8))
    smooth = np.asarray(coarse.resize((500, 375), Image.Resampling.BICUBIC)).clip(0, 240)
    file = io.BytesIO()
    pixels = smooth + rng.integers(0, 16, (375, 500, 1), np.uint8)
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()
