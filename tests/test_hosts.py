"""Real processes on loopback, with two devices each."""

import socket
import subprocess
import sys
import time

import pytest

from tests import support


@pytest.mark.parametrize("count", [2, 4])
def test_several_processes(count, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    logs = [tmp_path / f"{index}.log" for index in range(count)]
    command = [sys.executable, "-m", "tests.host_program", address, str(count)]
    hosts = []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as out:
                options = {"stdout": out, "stderr": out, "env": support.environment(devices=2)}
                hosts.append(subprocess.Popen([*command, str(index)], **options))
        deadline = time.monotonic() + 170
        while time.monotonic() < deadline and None in (codes := [h.poll() for h in hosts]):
            if any(codes):
                break
            time.sleep(0.1)
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    texts = [log.read_text() for log in logs]
    assert codes == [0] * count and all("all passed" in text for text in texts), "\n".join(texts)
