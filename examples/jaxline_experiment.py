"""A jaxline experiment, run by jaxline's own `train` and `evaluate`.

With --checkpoint_dir it can be killed at any time and run again, and ends with the same parameters.
"""

import functools
import hashlib
import pathlib
import pickle
from typing import ClassVar

import images
import jax
import model
import numpy as np
from absl import app, flags, logging
from jaxline import base_config, experiment, train, utils

import prefetch

DIRECTORY = flags.DEFINE_string("checkpoint_dir", None, "Where to keep checkpoints, if on disk.")
NOISY_INPUT = flags.DEFINE_bool("noisy_input", False, "Also train on a second, noisy input.")

BATCH_SIZE = 64


@functools.partial(jax.pmap, axis_name="i", donate_argnums=0)
def train_step(state, batches):
    def loss(params):
        return sum(model.image_loss(params, batch) for batch in batches.values()) / BATCH_SIZE

    value, grads = jax.lax.psum(jax.value_and_grad(loss)(state["params"]), "i")
    return model.update(state, grads, 0.05), value


@functools.partial(jax.pmap, axis_name="i")
def test_step(params, batch):
    right = model.apply(params, batch["image"] / 255).argmax(-1) == batch["label"]
    return jax.lax.psum(((right * batch["mask"]).sum(), batch["mask"].sum()), "i")


class Experiment(experiment.AbstractExperiment):
    CHECKPOINT_ATTRS: ClassVar = {"_state": "state"}
    NON_BROADCAST_CHECKPOINT_ATTRS: ClassVar = {"_positions": "positions"}

    def __init__(self, mode, init_rng, noisy_input):
        super().__init__(mode, init_rng)
        self._train, self._test = images.load()
        self._builders = {"clean": self._build_train_input}
        if noisy_input:
            self._builders["noisy"] = self._build_noisy_input
        self._init_rng, self._state = init_rng, None
        self._streams, self._positions = {}, {}

    def _build_train_input(self, seed=0):
        dataset = prefetch.ArrayDataset(self._train)
        return prefetch.DataLoader(dataset, BATCH_SIZE, True, seed=seed, pad_last=True).repeat()

    def _build_noisy_input(self):
        def add_noise(batch, rng):
            return {**batch, "image": batch["image"] + rng.normal(0, 30, batch["image"].shape)}

        return self._build_train_input(seed=1).random_map(add_noise)

    def _build_test_input(self):
        for start in range(0, len(self._test["label"]), BATCH_SIZE):
            batch = {key: x[start : start + BATCH_SIZE] for key, x in self._test.items()}
            yield prefetch.shard(prefetch.pad_and_mask(batch, BATCH_SIZE))

    def step(self, *, global_step, rng, writer):
        if not self._streams:  # By now jaxline has restored the positions, if it had any.
            for name, build in self._builders.items():
                pipeline = build().shard().prefetch_to_device()
                self._streams[name] = pipeline.iterate(self._positions.get(name))
        if self._state is None:
            pixels = self._streams["clean"].peek()["image"].shape[-1]  # It is still trained on.
            params = model.init(self._init_rng, pixels, 10)
            self._state = utils.bcast_local_devices(model.start(params))
        batches = {name: next(stream) for name, stream in self._streams.items()}
        self._state, loss = train_step(self._state, batches)
        return {"loss": float(utils.get_first(loss))}

    def snapshot_state(self):
        self._positions |= {name: stream.state() for name, stream in self._streams.items()}
        return super().snapshot_state()

    def evaluate(self, *, global_step, rng, writer):
        # The two calls that a jaxline experiment already makes.
        batches = utils.double_buffer(utils.py_prefetch(self._build_test_input))
        sums = [utils.get_first(test_step(self._state["params"], batch)) for batch in batches]
        right, count = np.sum(sums, axis=0)
        params = jax.tree.leaves(utils.get_first(self._state["params"]))
        digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in params)).hexdigest()
        print(f"{count:.0f} test images, accuracy {right / count:.4f}")
        print(f"Final parameters: {digest}")
        return {"accuracy": right / count}


class DiskCheckpointer(utils.InMemoryCheckpointer):
    """jaxline keeps checkpoints only in memory. This also keeps the latest in a file."""

    def __init__(self, config, directory):
        super().__init__(config, "train")
        self._file = pathlib.Path(directory, "latest.pickle")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        if self._file.exists():
            snapshot = pickle.loads(self._file.read_bytes())
            self.get_experiment_state("latest")
            utils.GLOBAL_CHECKPOINT_DICT["latest"].history.append(snapshot)
            print(f"Starting after step {snapshot.pickle_nest.global_step}.")

    def save(self, ckpt_series):
        super().save(ckpt_series)
        snapshot = utils.GLOBAL_CHECKPOINT_DICT[ckpt_series].history[-1]
        partial = self._file.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(snapshot))
        partial.replace(self._file)


def main(_):
    prefetch.patch_jaxline()
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_num_cpu_devices", 4)
    config = base_config.get_base_config()
    config.training_steps = 200
    config.interval_type, config.save_checkpoint_interval = "steps", 30
    config.one_off_evaluate = True
    config.experiment_kwargs = {"noisy_input": NOISY_INPUT.value}
    if DIRECTORY.value:
        checkpointer = DiskCheckpointer(config, DIRECTORY.value)
    else:
        checkpointer = utils.InMemoryCheckpointer(config, "train")
    train.train(Experiment, config, checkpointer, writer=None)
    # This makes a new experiment, and restores it from the last checkpoint.
    train.evaluate(Experiment, config, checkpointer, writer=None, jaxline_mode="eval")


if __name__ == "__main__":
    app.run(main)
