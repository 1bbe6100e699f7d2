"""Trains a language model from JSONL shards on two hosts, and survives a SIGKILL exactly.

One command writes the shards, trains on them once without a break, and then again with a kill and a
resume. The text is Python's own: a third of the pages behind `help()`.
"""

import hashlib
import json
import os
import pathlib
import pickle
import pydoc_data.topics
import signal
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import launcher
import model
import numpy as np
import transformer
from absl import app, flags

import prefetch

CORPUS = flags.DEFINE_string("corpus", None, "Set by the launcher: where the shards are.")
RUN = flags.DEFINE_string("run", None, "Set by the launcher: where the checkpoints are.")
KILL_AT = flags.DEFINE_integer("kill_at", None, "Set by the launcher: when the last host dies.")

SHARDS = 8
ROWS = 8  # In each host's part of a batch.
ACCUMULATE = 3  # Batches in a step.
SAVE_EVERY = 5

Tree = dict[str, Any]


def read_shard(path: pathlib.Path) -> Iterator[str]:
    with path.open() as lines:
        for line in lines:
            yield json.loads(line)["text"]


def tokenize(text: str) -> dict[str, np.ndarray]:
    """Each byte is predicted from those before it, and the first from a zero."""
    tokens = np.frombuffer(b"\0" + text.encode(), np.uint8)
    return {"inputs": tokens[:-1], "targets": tokens[1:]}


def input_pipeline(paths: list[pathlib.Path], mesh: jax.sharding.Mesh) -> prefetch.Pipeline[Tree]:
    return (
        prefetch.Pipeline(paths)
        .shuffle(len(paths))  # The same order on every host,
        .for_host(prefetch.Hosts.current())  # of which each takes its own files.
        .interleave(read_shard, cycle=3)
        .map(tokenize)
        .chunk(transformer.LENGTH)  # A long document goes on in the next row.
        .batch(ROWS, pad_last=True)
        .stack(ACCUMULATE)
        .prefetch_to_device(sharding=jax.NamedSharding(mesh, jax.P(None, "data")))
        .sync_hosts()  # A host that runs out first gets fully masked batches.
    )


@jax.jit
def train_step(state: Tree, batches: Tree) -> tuple[Tree, jax.Array, jax.Array]:
    """One update from a stack of batches. Also gives the mean loss, and the number of tokens."""
    is_text = (batches["inputs_segment_ids"] > 0) & (batches["mask"][..., None] > 0)
    count = is_text.sum()

    def share_of_loss(params: Tree, batch: Tree, counted: jax.Array) -> jax.Array:
        return jnp.where(counted, transformer.losses(params, batch), 0).sum() / count

    def accumulate(total: Tree, inputs: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
        loss, grads = jax.value_and_grad(share_of_loss)(state["params"], *inputs)
        return jax.tree.map(jnp.add, total, grads), loss

    zeros = jax.tree.map(jnp.zeros_like, state["params"])
    grads, losses = jax.lax.scan(accumulate, zeros, (batches, is_text))
    return model.update(state, grads, 0.2), losses.sum(), count


def save(run: pathlib.Path, checkpoint: Tree) -> None:
    """Each host has its own position in the data, and so its own file."""
    partial = run / f"{jax.process_index()}.partial"
    partial.write_bytes(pickle.dumps(checkpoint))
    partial.replace(run / f"{len(checkpoint['history'])}-{jax.process_index()}.pickle")


def restore(run: pathlib.Path, host: int) -> Tree | None:
    """This host's part of the latest checkpoint that every host has written."""
    steps = [int(path.stem.partition("-")[0]) for path in run.glob("*.pickle")]
    complete = [step for step in steps if steps.count(step) == launcher.HOSTS.value]
    if not complete:
        return None
    return pickle.loads((run / f"{max(complete)}-{host}.pickle").read_bytes())


def run_host() -> None:
    launcher.join(devices=1)
    run = pathlib.Path(RUN.value)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    saved = restore(run, jax.process_index())
    if saved is None:
        params = transformer.init(np.random.default_rng(0))
        first = {"params": params, "momentum": jax.tree.map(np.zeros_like, params)}
        saved = {"state": first, "input": None, "history": []}
    history = saved["history"]
    if history and jax.process_index() == 0:
        print(f"Resumed after step {len(history)}.", flush=True)

    state = prefetch.to_device(saved["state"], sharding=jax.NamedSharding(mesh, jax.P()))
    paths = sorted(pathlib.Path(CORPUS.value).glob("*.jsonl"))
    stream = input_pipeline(paths, mesh).iterate(saved["input"])

    def checkpoint() -> Tree:
        return {"state": jax.device_get(state), "input": stream.state(), "history": history}

    for batches in stream:
        state, loss, count = jax.block_until_ready(train_step(state, batches))
        history.append((float(loss), int(count)))
        if len(history) % SAVE_EVERY == 0:
            save(run, checkpoint())
        if len(history) == KILL_AT.value and jax.process_index() == jax.process_count() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
    save(run, checkpoint())


def write_shards(corpus: pathlib.Path) -> int:
    """Writes a document to each line, and returns the number of tokens."""
    pages = list(pydoc_data.topics.topics.values())[::3]
    documents = [" ".join(page.split()) for page in pages]
    for shard in range(SHARDS):
        lines = [json.dumps({"text": text}) + "\n" for text in documents[shard::SHARDS]]
        (corpus / f"shard-{shard:02}.jsonl").write_text("".join(lines))
    return sum(len(text.encode()) for text in documents)


def train(corpus: pathlib.Path, run: pathlib.Path, *arguments: str) -> int:
    run.mkdir(exist_ok=True)
    return launcher.launch(__file__, f"--corpus={corpus}", f"--run={run}", *arguments)


def train_to_the_end(corpus: pathlib.Path, run: pathlib.Path) -> str:
    """Prints what the run did, and returns a digest of its parameters."""
    status = train(corpus, run)
    final = restore(run, host=0)
    if status or final is None:
        raise SystemExit("A host failed.")
    losses, counts = zip(*final["history"])
    weights = b"".join(x.tobytes() for x in jax.tree.leaves(final["state"]["params"]))
    digest = hashlib.sha256(weights).hexdigest()[:16]
    print(
        f"The {run.name} run: {len(losses)} steps, {sum(counts)} tokens, "
        f"loss from {losses[0]:.2f} to {losses[-1]:.2f}, parameters {digest}",
        flush=True,
    )
    return digest


def demonstrate() -> None:
    with tempfile.TemporaryDirectory() as directory:
        corpus = pathlib.Path(directory)
        print(f"Wrote {write_shards(corpus)} tokens to {SHARDS} shards.", flush=True)
        unbroken = train_to_the_end(corpus, corpus / "unbroken")
        step = 2 * SAVE_EVERY + 3
        if train(corpus, corpus / "resumed", f"--kill_at={step}") != -signal.SIGKILL:
            raise SystemExit("The run ended before it could be killed.")
        print(f"A second run got SIGKILL after step {step}.", flush=True)
        if train_to_the_end(corpus, corpus / "resumed") != unbroken:
            raise SystemExit("The parameters differ.")
        print("The parameters are the same, bit for bit.")


if __name__ == "__main__":
    app.run(lambda _: run_host() if launcher.is_host() else demonstrate())
