"""Small image datasets for the examples, as `(train, test)` dicts of uint8 images and labels."""

import gzip
import pathlib

import numpy as np
import sklearn.datasets


def load(data_dir=None, digit_size=8):
    """The MNIST-format files in `data_dir`, or scikit-learn's digits, enlarged to `digit_size`."""
    if data_dir:
        return _read_split(data_dir, "train"), _read_split(data_dir, "t10k")
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    pixels = np.arange(digit_size) * 8 // digit_size
    images = images.reshape(-1, 8, 8)[:, pixels][:, :, pixels].reshape(len(images), -1)
    data = {"image": (images * 15).astype(np.uint8, order="C"), "label": labels}
    held_out = np.arange(len(labels)) % 5 == 0
    return tuple({key: x[rows] for key, x in data.items()} for rows in (~held_out, held_out))


def _read_split(data_dir, split):
    images = _read_idx(pathlib.Path(data_dir, f"{split}-images-idx3-ubyte"))
    labels = _read_idx(pathlib.Path(data_dir, f"{split}-labels-idx1-ubyte"))
    return {"image": images.reshape(len(images), -1), "label": labels}


def _read_idx(path):
    zipped = path.with_suffix(".gz")
    if not path.exists() and not zipped.exists():
        raise SystemExit(f"Found neither {path} nor {zipped.name}. Check --data_dir.")
    data = path.read_bytes() if path.exists() else gzip.decompress(zipped.read_bytes())
    rank = data[3]
    shape = np.frombuffer(data, ">u4", rank, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
