"""The datasets of the loading workloads."""

import io
import time

import numpy as np
import sklearn.datasets
from absl import flags
from PIL import Image

from examples import images


class Arrays:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def fashion_mnist(scale):
    train, _ = images.load(flags.FLAGS.fashion_mnist)
    return Arrays(
        np.tile(train["image"], (scale, 1)), np.tile(train["label"], scale).astype(np.int32)
    )


class Jpegs:
    """Crops of scikit-learn's two photographs, 500 by 375, decoded and resized to 224 by 224."""

    def __init__(self, n):
        photos = sklearn.datasets.load_sample_images().images
        self.n, self.files = n, []
        for i in range(50):
            file = io.BytesIO()
            Image.fromarray(photos[i % 2][i : i + 375, i : i + 500]).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        return np.array(image.resize((224, 224), Image.BILINEAR)), np.int32(index)


class SlowReads:
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        time.sleep(0.002)
        return np.full(16, index, np.float32), np.int32(index)
