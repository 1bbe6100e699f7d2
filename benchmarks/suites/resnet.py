"""ResNet-50, where good input costs nothing: the mark is the rate on a batch already there."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import prefetch
from benchmarks import peers, training
from benchmarks.harness import OURS, Settings, Workload
from benchmarks.suites import generator

_DOUBLE_BUFFER = "prefetch, double_buffer"

_Conv = functools.partial(nn.Conv, use_bias=False, dtype=jnp.bfloat16)
_Norm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=jnp.bfloat16)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(_Norm()(_Conv(self.width, (1, 1))(x)))
        y = nn.relu(_Norm()(_Conv(self.width, (3, 3), self.stride)(y)))
        y = _Norm(scale_init=nn.initializers.zeros)(_Conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = _Norm()(_Conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    blocks: Sequence[int] = (3, 4, 6, 3)
    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(_Norm()(_Conv(self.width, (7, 7), 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                x = Bottleneck(self.width * 2**stage, stride)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


def _trainer(network: ResNet, side: int) -> training.Trainer:
    optimizer = optax.sgd(0.01, momentum=0.9)

    def loss(params: Any, statistics: Any, batch: Any) -> tuple[jax.Array, Any]:
        images, labels = batch
        variables = {"params": params, "batch_stats": statistics}
        logits, changed = network.apply(variables, images, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), changed["batch_stats"]

    def update(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, statistics, momentum = state
        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(
            params, statistics, batch
        )
        updates, momentum = optimizer.update(grads, momentum)
        return (optax.apply_updates(params, updates), statistics, momentum), value

    @jax.jit
    def start() -> Any:
        variables = network.init(training.key(), jnp.zeros((1, side, side, 3)))
        return variables["params"], variables["batch_stats"], optimizer.init(variables["params"])

    return training.Trainer(update, start())


def workloads(settings: Settings) -> Iterator[Workload]:
    side = settings.fixed(224, 8)
    network = ResNet(blocks=(1,), width=2) if settings.smoke else ResNet()
    source = generator.image_batches(settings.size(256, 8), side)
    yield training.workload(
        "ResNet-50",
        training.Loops(_trainer(network, side), settings.seconds(1.5)),
        ours={
            OURS: lambda: prefetch.prefetch_to_device(source),
            _DOUBLE_BUFFER: lambda: prefetch.double_buffer(source()),
        },
        peers=peers.runners(settings, generator.PEERS, "transfer", source),
        by_hand={},
        checked_batches=2,
        rounds=3,
        compared=(OURS, _DOUBLE_BUFFER),
        with_baseline=(OURS, _DOUBLE_BUFFER),
    )
