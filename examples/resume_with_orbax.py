"""Saves the model and the input together with Orbax. Kill it at any time, and run it again.

With --hosts=2, it runs as two processes, each of which has its own position in the data.
"""

import hashlib
import os
import sys

import images
import jax
import launcher
import model
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import prefetch

DIRECTORY = flags.DEFINE_string("checkpoint_dir", None, "Where to save.", required=True)
flags.set_default(launcher.HOSTS, 1)


def add_noise(example, rng):
    return {**example, "image": example["image"] + rng.normal(0, 8, 64)}


@jax.jit
def train_step(state, batch):
    return model.update(state, jax.grad(model.image_loss)(state["params"], batch), 0.001)


def batches(rows):
    data = images.load()[0]
    hosts = prefetch.Hosts.of(rows)
    examples = prefetch.Pipeline(lambda: (dict(zip(data, row)) for row in zip(*data.values())))
    own = examples.for_host(hosts).shuffle(256).random_map(add_noise, workers=2)
    epochs = own.batch(64 // hosts.count, pad_last=True).repeat(3)
    return epochs.prefetch_to_device(sharding=rows).sync_hosts()


def train():
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    pipeline = batches(jax.NamedSharding(mesh, jax.P("data")))
    state = jax.device_get(model.start(model.init(jax.random.key(0), 64, 10)))
    state, position = jax.device_put(state, jax.NamedSharding(mesh, jax.P())), None

    with ocp.CheckpointManager(os.path.abspath(DIRECTORY.value)) as manager:
        if done := manager.latest_step() or 0:
            what = {"model": ocp.args.StandardRestore(state), "input": ocp.args.JsonRestore()}
            saved = manager.restore(done, args=ocp.args.Composite(**what))
            state, position = saved["model"], saved["input"]
        print(f"Starting after step {done}.")

        stream = pipeline.iterate(position)
        for step, batch in enumerate(stream, done + 1):
            state = jax.block_until_ready(train_step(state, batch))
            if step % 10 == 0:
                # Orbax writes only host 0's JSON, so that must hold every host's position.
                position = prefetch.gather_state(stream)
                what = {"model": ocp.args.StandardSave(state), "input": ocp.args.JsonSave(position)}
                manager.save(step, args=ocp.args.Composite(**what))

    weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(state["params"]))
    print(f"Final parameters: {hashlib.sha256(weights).hexdigest()}")


def main(_):
    logging.set_verbosity(logging.WARNING)
    if launcher.is_host():
        launcher.join(devices=1)
    elif launcher.HOSTS.value > 1:
        sys.exit(launcher.launch(__file__, f"--checkpoint_dir={DIRECTORY.value}"))
    train()


if __name__ == "__main__":
    app.run(main)
