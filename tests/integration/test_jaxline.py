import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from flax import jax_utils
from jaxline import base_config, utils

import prefetch
from tests import support
from tests.support import plain

JAXLINE = [
    "py_prefetch",
    "double_buffer",
    "double_buffer_on_gpu",
    "bcast_local_devices",
    "get_first",
]
FLAX = ["prefetch_to_device", "replicate", "unreplicate", "pad_shard_unpad"]
ORIGINALS = {n: getattr(utils, n) for n in JAXLINE} | {n: getattr(jax_utils, n) for n in FLAX}


@pytest.mark.parametrize("name", ORIGINALS)
def test_arguments_have_the_same_names_order_and_defaults(name):
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (ORIGINALS[name], getattr(prefetch, name))
    )
    assert len(ours) >= len(theirs)
    for (*named, default), own in zip(theirs, ours):
        assert list(own[:2]) == named and default in (own[2], inspect.Parameter.empty)


@pytest.mark.subprocess
def test_jaxlines_own_tests_pass_once_it_is_patched(tmp_path):
    code = """
        import sys, pytest, prefetch
        from absl import flags
        prefetch.patch_jaxline()
        prefetch.patch_jaxline()
        flags.FLAGS.mark_as_parsed()
        sys.exit(pytest.main([
            "--pyargs", "jaxline.train_test", "jaxline.utils_test", "-p", "no:cacheprovider",
            "-k", "not TreePsumTest and not DoubleBufferTest",
        ]))
    """
    summary = support.script(code, devices=1, cwd=tmp_path).stdout.splitlines()[-1]
    assert int(re.search(r"(\d+) passed", summary)[1]) >= 36 and "skipped" not in summary


def test_patching_leaves_jax_alone_and_checkpoints_outlive_donation():
    before = dict(vars(jax))
    prefetch.patch_jaxline()
    assert dict(vars(jax)) == before
    assert all(getattr(utils, name) is getattr(prefetch, name) for name in JAXLINE)

    class Experiment:
        def snapshot_state(self):
            return {"weights": weights, "key": key}

        def restore_from_snapshot(self, snapshot):
            self.restored = snapshot

    config = base_config.get_base_config()
    config.max_checkpoints_to_keep = 2
    checkpointer = utils.InMemoryCheckpointer(config, "train")
    state = checkpointer.get_experiment_state("donated")
    state.experiment_module, state.global_step = Experiment(), 0
    state.train_step_rng = prefetch.replicate(jax.random.PRNGKey(0))
    for step in range(3):
        weights, key, state.global_step = jnp.full(2, step), jax.random.key(step), step
        checkpointer.save("donated")
        weights.delete()
        key.delete()
    checkpointer.restore("donated")
    assert [saved.id for saved in utils.GLOBAL_CHECKPOINT_DICT["donated"].history] == [1, 2]
    restored = state.experiment_module.restored
    assert plain(restored["weights"]) == [2, 2] and restored["key"] == jax.random.key(2)
