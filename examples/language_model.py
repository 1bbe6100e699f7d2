"""Pretrains a language model on 2 hosts, is killed, and resumes on 3 with the same batches.

The corpus is gzipped JSON Lines of prose and Parquet files of code, mixed by tokens. One command
writes it from Python's own help pages and source, and trains on it with and without the kill.
It needs flax, optax, orbax-checkpoint, tokenizers and the extra `files`.
"""

import gzip
import hashlib
import json
import os
import pathlib
import pydoc_data.topics
import signal
import tempfile
from typing import Any

import jax
import launcher
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from absl import app, flags
from flax import nnx
from transformer import Transformer

import prefetch

CORPUS = flags.DEFINE_string("corpus", None, "Set by the launcher: where the files are.")
RUN = flags.DEFINE_string("run", None, "Set by the launcher: where the checkpoints are.")
KILL_AT = flags.DEFINE_integer("kill_at", None, "Set by the launcher: when the last host dies.")

SHARDS = 6  # Any number of hosts that divides this can resume the run.
BATCH_SIZE = 12
LENGTH = 32
STEPS = 12
SAVE_EVERY = 5


def input_pipeline(
    corpus: str, tokenizer: tokenizers.Tokenizer, rows: jax.NamedSharding
) -> prefetch.Pipeline[Any]:
    end_of_text = tokenizer.token_to_id("<|endoftext|>")

    def tokenize(documents: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = [each.ids for each in tokenizer.encode_batch(documents["text"])]
        return {
            "inputs": [[end_of_text, *ids] for ids in encoded],
            "targets": [[*ids, end_of_text] for ids in encoded],
        }

    def rows_of(pattern: str, shard: prefetch.Hosts) -> prefetch.Pipeline[Any]:
        files = f"{corpus}/{pattern}"
        documents = prefetch.read(files, columns=["text"], shuffle_files=True, hosts=shard).repeat()
        shuffled = documents.shuffle(20, seed=shard.index)
        return shuffled.batch(8).map(tokenize).unbatch().chunk(LENGTH)

    def mixture(shard: prefetch.Hosts) -> prefetch.Pipeline[Any]:
        """Each row has `LENGTH` tokens, so weights by row are weights by token."""
        sources = {"prose": rows_of("*.jsonl.gz", shard), "code": rows_of("*.parquet", shard)}
        return prefetch.Pipeline.mix(sources, {"prose": 3, "code": 1}, seed=shard.index)

    hosts = prefetch.Hosts.of(rows)
    examples = prefetch.Pipeline.from_shards(mixture, SHARDS, hosts=hosts)
    return examples.batch(BATCH_SIZE // hosts.count).prefetch_to_device(sharding=rows)


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> Any:
    def mean_loss(model: Transformer) -> jax.Array:
        logits = model(batch["inputs"], batch["inputs_positions"], batch["inputs_segment_ids"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    loss, grads = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, grads)
    return loss


def train() -> None:
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    tokenizer = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    pipeline = input_pipeline(CORPUS.value, tokenizer, jax.NamedSharding(mesh, jax.P("data")))
    model = Transformer(tokenizer.get_vocab_size(), LENGTH, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    state = jax.device_get(nnx.state((model, optimizer)))
    state, position = jax.device_put(state, jax.NamedSharding(mesh, jax.P())), None

    with ocp.CheckpointManager(RUN.value) as manager:
        if done := manager.latest_step() or 0:
            what = {"model": ocp.args.StandardRestore(state), "input": ocp.args.JsonRestore()}
            saved = manager.restore(done, args=ocp.args.Composite(**what))
            state, position = saved["model"], saved["input"]
        nnx.update((model, optimizer), state)

        stream = pipeline.iterate(position)
        for step, batch in zip(range(done + 1, STEPS + 1), stream):
            record(step, float(train_step(model, optimizer, batch)), batch)
            if step % SAVE_EVERY == 0:
                what = {
                    "model": ocp.args.StandardSave(nnx.state((model, optimizer))),
                    "input": ocp.args.JsonSave(prefetch.gather_state(stream)),
                }
                manager.save(step, args=ocp.args.Composite(**what))
            if step == KILL_AT.value:
                manager.wait_until_finished()
                if jax.process_index() == jax.process_count() - 1:
                    os.kill(os.getpid(), signal.SIGKILL)


def record(step: int, loss: float, batch: dict[str, jax.Array]) -> None:
    """Notes which rows the global batch had. Their order depends on the number of hosts."""
    rows = prefetch.gather_rows(batch["inputs"], np.ones(BATCH_SIZE // jax.process_count()))
    digest = hashlib.sha256(str(sorted(rows.tolist())).encode()).hexdigest()[:12]
    if jax.process_index() == 0:
        print(f"Step {step} on {jax.process_count()} hosts: batch {digest}, loss {loss:.3f}")
        pathlib.Path(f"{RUN.value}.{step}").write_text(digest)


def write_corpus(corpus: pathlib.Path) -> None:
    prose = [text for page in pydoc_data.topics.topics.values() for text in page.split("\n\n")]
    code = pathlib.Path(tempfile.__file__).read_text().split("\n\n")
    count = 2 * SHARDS
    for i in range(count):
        with gzip.open(corpus / f"prose-{i:02}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in prose[i::count])
        pq.write_table(pa.table({"text": code[i::count]}), corpus / f"code-{i:02}.parquet")


def demonstrate(folder: pathlib.Path) -> None:
    def launch(run: str, hosts: int, *arguments: str) -> int:
        options = (f"--corpus={folder}", f"--run={folder / run}", *arguments)
        return launcher.launch(__file__, *options, count=hosts)

    def batches_of(run: str) -> list[str]:
        return [(folder / f"{run}.{step}").read_text() for step in range(1, STEPS + 1)]

    write_corpus(folder)
    print("A run with no break:", flush=True)
    if launch("unbroken", 2):
        raise SystemExit("A host failed.")
    print("A run that gets SIGKILL, and goes on from its checkpoint:", flush=True)
    if launch("resumed", 2, f"--kill_at={SAVE_EVERY + 2}") != -signal.SIGKILL:
        raise SystemExit("The run ended before it could be killed.")
    if launch("resumed", 3):
        raise SystemExit("A host failed.")
    if batches_of("resumed") != batches_of("unbroken"):
        raise SystemExit("The batches differ.")
    print("Both runs saw the same global batches.")


def main(_: object) -> None:
    if launcher.is_host():
        launcher.join(devices=1)
        train()
    else:
        with tempfile.TemporaryDirectory() as folder:
            demonstrate(pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
