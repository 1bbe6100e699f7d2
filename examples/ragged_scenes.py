"""Trains with pmap on scenes that hold different numbers of objects, and a question of any length.

The scenes are made up. Each question names some colours, and the model must mark the objects that
have one of them.
"""

import functools

import jax
import jax.numpy as jnp
import model
import numpy as np
from absl import app

import prefetch

COLOURS = 6
PER_DEVICE = 8


class Scenes:
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        rng = np.random.default_rng(self.ids[index])
        objects = rng.integers(COLOURS, size=rng.integers(1, 9))
        question = rng.choice(COLOURS, rng.integers(1, 4), replace=False)
        answer = np.isin(objects, question)
        return {"objects": objects, "question": question, "answer": answer, "id": self.ids[index]}


def batches(dataset, **options):
    devices = jax.local_device_count()
    per_object = prefetch.Concat([48, 64], groups=devices)  # Two shapes, so two compiles at most.
    question = prefetch.Pad([3], mask=True)
    guide = {"objects": per_object, "answer": per_object, "question": question, "id": "skip"}
    loader = prefetch.DataLoader(
        dataset, PER_DEVICE * devices, collate_fn=prefetch.Collate(guide), pad_last=True, **options
    )
    return loader.shard().prefetch_to_device()


def logits(params, batch):
    words = jax.nn.one_hot(batch["question"], COLOURS) * batch["question_mask"][..., None]
    question = words.sum(1).at[batch["objects_segment_ids"]].get(mode="fill", fill_value=0)
    return model.apply(params, jnp.hstack([jax.nn.one_hot(batch["objects"], COLOURS), question]))


def loss(params, batch):
    per_object = model.cross_entropy(logits(params, batch), batch["answer"].astype(int))
    # Padding has an id that is out of range, so the sum drops it.
    per_scene = jax.ops.segment_sum(per_object, batch["objects_segment_ids"], PER_DEVICE)
    return jnp.where(batch["mask"] > 0, per_scene, 0).sum() / PER_DEVICE


@functools.partial(jax.pmap, axis_name="i")
def train_step(state, batch):
    return model.update(state, jax.lax.pmean(jax.grad(loss)(state["params"], batch), "i"), 0.05)


def main(_):
    jax.config.update("jax_num_cpu_devices", 4)
    state = prefetch.replicate(model.start(model.init(jax.random.key(0), 2 * COLOURS, 2)))
    for batch in batches(Scenes(range(6000)), shuffle=True, num_workers=2):
        del batch["id"]  # Host fields cannot go into the step.
        state = jax.block_until_ready(train_step(state, batch))

    test, answers, predict = Scenes(range(6000, 6101)), {}, jax.pmap(logits)
    for batch in batches(test):
        ids = batch.pop("id")
        marks = predict(state["params"], batch).argmax(-1)
        marks = prefetch.unpad(marks, batch["objects_segment_ids"] < PER_DEVICE)
        by_scene = np.split(marks, np.cumsum(batch["objects_length"])[:-1])
        answers |= {i: m for i, m, real in zip(ids, by_scene, np.ravel(batch["mask"])) if real}

    right = sum(np.array_equal(answers[scene["id"]], scene["answer"]) for scene in test)
    print(f"{right} of {len(answers)} scenes have every object right.")


if __name__ == "__main__":
    app.run(main)
