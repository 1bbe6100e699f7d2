"""Saves the model and the input together with Orbax. Kill it at any time, and run it again."""

import hashlib
import os

import images
import jax
import model
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import prefetch

DIRECTORY = flags.DEFINE_string("checkpoint_dir", None, "Where to save.", required=True)


def add_noise(example, rng):
    return {**example, "image": example["image"] + rng.normal(0, 8, 64)}


@jax.jit
def train_step(state, batch):
    return model.update(state, jax.grad(model.image_loss)(state["params"], batch), 0.001)


def main(_):
    logging.set_verbosity(logging.WARNING)
    dataset = prefetch.ArrayDataset(images.load()[0])
    loader = prefetch.DataLoader(
        dataset, 64, shuffle=True, num_workers=2, pad_last=True, transform=add_noise
    )
    pipeline = loader.repeat(3).prefetch_to_device(sharding=jax.devices()[0])
    state, position = model.start(model.init(jax.random.key(0), 64, 10)), None

    with ocp.CheckpointManager(os.path.abspath(DIRECTORY.value)) as manager:
        if done := manager.latest_step() or 0:
            what = {"model": ocp.args.StandardRestore(state), "input": ocp.args.JsonRestore()}
            saved = manager.restore(done, args=ocp.args.Composite(**what))
            state, position = saved["model"], saved["input"]
        print(f"Starting after step {done} of {len(pipeline)}.")

        stream = pipeline.iterate(position)
        for step, batch in enumerate(stream, done + 1):
            state = train_step(state, batch)
            if step % 10 == 0:
                what = {
                    "model": ocp.args.StandardSave(state),
                    "input": ocp.args.JsonSave(stream.state()),
                }
                manager.save(step, args=ocp.args.Composite(**what))

    weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(state["params"]))
    print(f"Final parameters: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    app.run(main)
