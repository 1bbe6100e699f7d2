"""Trains on several processes of this machine, as on several hosts. One command starts them all."""

import socket
import subprocess
import sys

import images
import jax
import model
from absl import app, flags, logging

import prefetch

HOSTS = flags.DEFINE_integer("hosts", 2, "Processes to start: 1, 2, 3 or 4.", 1, 4)
HOST = flags.DEFINE_integer("host", None, "Set by the launcher: this process's number.")
ADDRESS = flags.DEFINE_string("address", None, "Set by the launcher: where the processes meet.")


@jax.jit
def train_step(state, batch):
    return model.update(state, jax.grad(model.image_loss)(state["params"], batch), 0.001)


@jax.jit
def test_step(params, batch):
    right = model.apply(params, batch["image"] / 255).argmax(-1) == batch["label"]
    return (right * batch["mask"]).sum(), batch["mask"].sum()


def run_host():
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # On a real cluster, `jax.distributed.initialize()` finds all this by itself.
    jax.distributed.initialize(
        ADDRESS.value,
        HOSTS.value,
        HOST.value,
        coordinator_bind_address=ADDRESS.value,
        cluster_detection_method="deactivate",
    )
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
            if label // 3 % HOSTS.value == HOST.value:
                yield {"image": image, "label": label}

    batches = prefetch.Pipeline(own_examples).batch(32, pad_last=True)
    sums = [
        jax.device_get(test_step(state["params"], batch))
        for batch in batches.prefetch_to_device(sharding=rows).sync_hosts()
    ]
    right, count = map(sum, zip(*sums))
    print(f"Host {HOST.value}: {count:.0f} test images, accuracy {right / count:.4f}\n", end="")


def launch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--hosts={HOSTS.value}", f"--address={address}"]
    hosts = [subprocess.Popen([*command, f"--host={i}"]) for i in range(HOSTS.value)]
    try:
        return any(host.wait() for host in hosts)
    finally:
        for host in hosts:
            host.kill()


if __name__ == "__main__":
    app.run(lambda _: launch() if HOST.value is None else run_host())
