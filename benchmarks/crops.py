"""Datasets whose work tf.data can do with its own operations.

Their random choices are in tables, so that every library makes the same images.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import simplejpeg

from benchmarks.data import Made


class JpegCrops(Made):
    """ImageNet's usual crop: 8% to 100% of the area, resized bilinearly with no antialiasing."""

    side = 224

    def __init__(self, paths: Sequence[str], length: int) -> None:
        super().__init__(length)
        self.paths = list(paths)
        rng = np.random.default_rng(0)
        shape = np.array(cv2.imread(paths[0]).shape[:2])
        area = shape.prod() * rng.uniform(0.08, 1, (length, 1))
        ratio = (4 / 3) ** rng.uniform(-1, 1, (length, 1))
        sizes = np.minimum(np.sqrt(area * ratio ** [-1, 1]).astype(int), shape)
        self.boxes = np.hstack([rng.integers(shape - sizes + 1), sizes]).astype(np.int32)

    def make(self, index: int) -> np.ndarray:
        with open(self.paths[index % len(self.paths)], "rb") as file:
            image = simplejpeg.decode_jpeg(file.read(), fastdct=True, fastupsample=True)
        top, left, height, width = self.boxes[index].tolist()
        return cv2.resize(image[top : top + height, left : left + width], (self.side, self.side))


class Shifts(Made):
    """CIFAR's usual augmentation: a shift of up to 4 pixels, and a flip."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        rng = np.random.default_rng(0)
        self.pixels = rng.integers(0, 256, (length, 32, 32, 3), np.uint8)
        self.choices = rng.integers((9, 9, 2), size=(length, 3), dtype=np.int32)

    def make(self, index: int) -> np.ndarray:
        top, left, flips = self.choices[index].tolist()
        padded = np.zeros((40, 40, 3), np.uint8)
        padded[4:36, 4:36] = self.pixels[index]
        image = padded[top : top + 32, left : left + 32]
        return cv2.flip(image, 1) if flips else image
