"""Real processes on loopback, with two devices each."""

import socket
import subprocess
import sys
import time

import pytest

from tests import support


@pytest.fixture
def address():
    """A port that the coordinator may bind, and that is given to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.subprocess
@pytest.mark.parametrize("count", [2, 4])
def test_several_processes(count, address, tmp_path):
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
