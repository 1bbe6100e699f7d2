"""Trains on several processes of this machine, as on several hosts. One command starts them all."""

import images
import jax
import launcher
import model
from absl import app

import prefetch


@jax.jit
def train_step(state, batch):
    return model.update(state, jax.grad(model.image_loss)(state["params"], batch), 0.001)


@jax.jit
def test_step(params, batch):
    right = model.apply(params, batch["image"] / 255).argmax(-1) == batch["label"]
    return (right * batch["mask"]).sum(), batch["mask"].sum()


def run_host():
    launcher.join(devices=2)
    train, test = images.load()
    state = jax.device_get(model.start(model.init(jax.random.key(0), 64, 10)))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))

    # Indexed data: each host reads its own rows of every global batch.
    loader = prefetch.DataLoader(
        prefetch.ArrayDataset(train), 96, True, pad_last=True, hosts=prefetch.Hosts.of(rows)
    )
    for batch in loader.repeat(8).prefetch_to_device(sharding=rows):
        state = jax.block_until_ready(train_step(state, batch))

    # Streams of unequal length: here each host has the test images of some of the digits.
    def own_examples():
        for image, label in zip(test["image"], test["label"]):
            if label // 3 % jax.process_count() == jax.process_index():
                yield {"image": image, "label": label}

    batches = prefetch.Pipeline(own_examples).batch(32, pad_last=True)
    sums = [
        jax.device_get(test_step(state["params"], batch))
        for batch in batches.prefetch_to_device(sharding=rows).sync_hosts()
    ]
    right, count = map(sum, zip(*sums))
    summary = f"{count:.0f} test images, accuracy {right / count:.4f}"
    print(f"Host {jax.process_index()}: {summary}")


if __name__ == "__main__":
    app.run(lambda _: run_host() if launcher.is_host() else launcher.launch(__file__))
