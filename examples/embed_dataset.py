"""Embeds a whole dataset with a jitted encoder: one compile, and one row per example, in order."""

import images
import jax
import model
import numpy as np
from absl import app

import prefetch


class Digits:
    """A dataset as it would be written for torch."""

    def __init__(self):
        self.data, _ = images.load()

    def __len__(self):
        return len(self.data["label"])

    def __getitem__(self, index):
        return {"image": self.data["image"][index] / 255, "name": f"digit-{index}"}


def main(_):
    dataset, params = Digits(), model.init(jax.random.key(0), 64, 16)
    encode = jax.jit(model.apply)
    loader = prefetch.DataLoader(dataset, batch_size=100, num_workers=2, pad_last=True)

    rows, names = [], []
    for batch in loader.prefetch_to_device(sharding=jax.devices()[0]):
        rows.append(prefetch.unpad(encode(params, batch["image"]), batch["mask"]))
        names += batch["name"][: len(rows[-1])]  # Strings stay on the host, as a list.
    embeddings = np.concatenate(rows)

    at_once = model.apply(params, dataset.data["image"] / 255)
    print(f"Embeddings of shape {embeddings.shape}, from {names[0]} to {names[-1]}.")
    print(f"Largest difference from one big call: {abs(embeddings - at_once).max():.1e}")


if __name__ == "__main__":
    app.run(main)
