import pickle

import pytest

from tests import support
from tests.light import Computed
from tests.processes.support import flat, loader


@pytest.mark.subprocess
def test_a_script_needs_no_main_guard_and_its_tracebacks_have_lines(tmp_path):
    (tmp_path / "neighbour.py").write_text("def triple(x):\n    return 3 * x\n")
    (tmp_path / "train.py").write_text(
        "import prefetch, neighbour\n"
        "print('top level', flush=True)\n"
        "class Mine(Exception): pass\n"
        "class Data:\n"
        "    def __len__(self): return 3\n"
        "    def __getitem__(self, i):\n"
        "        if i == 2: raise Mine('no')\n"
        "        print('reading')\n"
        "        return neighbour.triple(i)\n"
        "try:\n"
        "    for x in prefetch.DataLoader(Data(), num_workers=2, processes=True): got = x\n"
        "except Mine as error:\n"
        "    print(got, *error.__notes__)\n"
    )
    result = support.python("-W", "error::ResourceWarning", tmp_path / "train.py")
    assert result.stdout.count("top level") == 1 and result.stdout.count("reading") == 2
    assert "[3]" in result.stdout and "if i == 2: raise Mine('no')" in result.stdout
    assert result.stderr == ""


@pytest.mark.subprocess
def test_plain_pickle_finds_a_scripts_class_in_a_worker():
    kind = type("Mine", (), {"__module__": "__main__"})
    dataset = Computed(1, lambda _: type(pickle.loads(pickle.dumps(kind()))) is kind)
    assert flat(loader(dataset, workers=1)) == [True]


@pytest.mark.subprocess
def test_a_child_that_is_forked_while_a_worker_starts_keeps_none_of_its_descriptors():
    support.script("""
        import os
        from prefetch._processes.parent import launch

        def fork_meanwhile(descriptors):
            if not (pid := os.fork()):
                os._exit(sum(os.path.exists(f"/dev/fd/{each}") for each in descriptors))
            assert os.waitpid(pid, 0)[1] == 0
            return pid

        launch.Process(fork_meanwhile).disown()
    """)
