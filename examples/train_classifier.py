"""Trains a classifier with pmap, fed by a plain generator, and counts each test image once."""

import functools

import images
import jax
import model
import numpy as np
import tqdm
from absl import app, flags, logging

import prefetch

DATA_DIR = flags.DEFINE_string("data_dir", None, "MNIST-format files. By default, small digits.")
DIGIT_SIZE = flags.DEFINE_integer("digit_size", 8, "Pixels on a digit's side.", lower_bound=8)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 256, "Examples in a step, over all devices.")
STEPS = flags.DEFINE_integer("steps", 1500, "Training steps.")


def batches(data, rng=None):
    """An ordinary generator. Its last batch is short."""
    count = len(data["label"])
    order = rng.permutation(count) if rng else np.arange(count)
    for start in range(0, count, BATCH_SIZE.value):
        yield {key: x[order[start : start + BATCH_SIZE.value]] for key, x in data.items()}


def for_pmap(pipeline):
    return pipeline.pad_and_mask(BATCH_SIZE.value).shard().prefetch_to_device()


@functools.partial(jax.pmap, axis_name="i", in_axes=(0, 0, None), donate_argnums=0)
def train_step(state, batch, rate):
    grads = jax.grad(model.image_loss)(state["params"], batch)
    grads, count = jax.lax.psum((grads, batch["mask"].sum()), "i")
    return model.update(state, jax.tree.map(lambda g: g / count, grads), rate)


@functools.partial(jax.pmap, axis_name="i")
def test_step(params, batch):
    right = model.apply(params, batch["image"] / 255).argmax(-1) == batch["label"]
    sums = {
        "images": batch["mask"].sum(),
        "right": (right * batch["mask"]).sum(),
        "loss": model.image_loss(params, batch),
    }
    return jax.lax.psum(sums, "i")


def numpy_metrics(params, data):
    """The same figures with no padding, no devices and no pipeline."""
    hidden = np.maximum(data["image"] / 255 @ params["w1"] + params["b1"], 0)
    logits = hidden @ params["w2"] + params["b2"]
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), data["label"]]
    return len(logits), np.mean(logits.argmax(1) == data["label"]), losses.mean()


def main(_):
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_num_cpu_devices", 4)  # Used only where there is no accelerator.
    train, test = images.load(DATA_DIR.value, DIGIT_SIZE.value)
    print(f"Training on {len(train['label'])} images, with {jax.local_device_count()} devices.")
    megabytes = BATCH_SIZE.value * train["image"][0].nbytes / 2**20
    print(f"A batch is {megabytes:.2f} MiB. From 1 MiB, it is staged, and on a GPU pinned.")
    params = model.init(jax.random.key(0), train["image"].shape[1], 10)
    state = prefetch.replicate(model.start(params))

    rng = np.random.default_rng(0)
    stream = iter(
        for_pmap(prefetch.Pipeline(lambda: batches(train, rng)).repeat().take(STEPS.value))
    )
    for step, batch in enumerate(tqdm.tqdm(stream, total=STEPS.value, unit="step")):
        state = train_step(state, batch, 0.1 * (1 - step / STEPS.value))
        jax.block_until_ready(state)  # Simulated devices can deadlock with many steps queued.
    print(stream.report())

    sums = [
        jax.device_get(prefetch.get_first(test_step(state["params"], batch)))
        for batch in for_pmap(prefetch.Pipeline(lambda: batches(test)))
    ]
    total = jax.tree.map(lambda *x: sum(map(float, x)), *sums)
    masked = total["images"], total["right"] / total["images"], total["loss"] / total["images"]
    plain = numpy_metrics(jax.device_get(prefetch.get_first(state["params"])), test)
    for name, (count, accuracy, loss) in (("Masked, on devices", masked), ("Plain NumPy", plain)):
        print(f"{name}: {count:.0f} test images, accuracy {accuracy:.4f}, loss {loss:.5f}")


if __name__ == "__main__":
    app.run(main)
