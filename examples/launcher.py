"""Runs a script as several JAX processes on this machine, as if they were several hosts."""

import concurrent.futures
import signal
import socket
import subprocess
import sys
import tempfile

import jax
from absl import flags, logging

HOSTS = flags.DEFINE_integer("hosts", 2, "Processes to start: 1, 2, 3 or 4.", 1, 4)
HOST = flags.DEFINE_integer("host", None, "Set by the launcher: this process's number.")
ADDRESS = flags.DEFINE_string("address", None, "Set by the launcher: where the processes meet.")


def is_host() -> bool:
    """Whether this process was started by `launch`."""
    return HOST.value is not None


def join(devices: int) -> None:
    """Connects this host, with so many CPU devices, to the others."""
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    # On a real cluster, `jax.distributed.initialize()` finds all this by itself.
    jax.distributed.initialize(
        ADDRESS.value,
        HOSTS.value,
        HOST.value,
        coordinator_bind_address=ADDRESS.value,
        cluster_detection_method="deactivate",
    )


def launch(*arguments: str, count: int | None = None) -> int:
    """Runs Python with `arguments` for each host. The first to fail ends all, with its status."""
    count = count or HOSTS.value
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *arguments, f"--hosts={count}", f"--address={address}"]
    with tempfile.TemporaryFile("w+") as log:
        hosts = [
            subprocess.Popen(
                [*command, f"--host={index}"], stdout=subprocess.PIPE, stderr=log, text=True
            )
            for index in range(count)
        ]
        status = _wait(hosts)
        if status != -signal.SIGKILL:  # After a kill, the others only say that they lost a peer.
            log.seek(0)
            sys.stderr.write(log.read())
    return status


def _wait(hosts: list[subprocess.Popen[str]]) -> int:
    with concurrent.futures.ThreadPoolExecutor(len(hosts)) as pool:
        try:
            for ended in concurrent.futures.as_completed(
                pool.submit(_relay, host) for host in hosts
            ):
                if ended.result():
                    return ended.result()
            return 0
        finally:
            for host in hosts:
                host.kill()


def _relay(host: subprocess.Popen[str]) -> int:
    """Prints what a host prints, less the greetings of JAX's transport, until it ends."""
    with host:
        for line in host.stdout or ():
            if line.strip() and "[Gloo]" not in line:
                print(line, end="", flush=True)
    return host.returncode
