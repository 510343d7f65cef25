import json
import socket
import subprocess
import sys

import pytest

from synapse_detect import InputError, detect_to_folder

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")


def test_local_workers_give_the_same_files(small_blocks, images, unbroken, contents, tmp_path):
    hosts = set()

    def note_listeners(task, done, total):
        if task == "Detecting" and not hosts:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                hosts.update(link.laddr.ip for link in process.net_connections() if link.status == "LISTEN")

    detect_to_folder(small_blocks, images, tmp_path, tile_size_px=700, workers=2, progress=note_listeners)
    assert contents(tmp_path) == unbroken
    assert hosts == {"127.0.0.1"}


@pytest.fixture
def cluster(tmp_path):
    """The address of a real scheduler on loopback, a client of it, and two worker processes."""
    address_file = tmp_path / "scheduler.json"
    shared = ["--host=127.0.0.1", f"--scheduler-file={address_file}", "--dashboard-address=127.0.0.1:0"]
    commands = [["scheduler", "--port=0"], *[["worker", "--nthreads=1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *command, *shared, "--no-dashboard"])
        for command in commands
    ]
    try:
        with distributed.Client(scheduler_file=str(address_file), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield json.loads(address_file.read_text())["address"], client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_killed_worker_changes_nothing(cluster, small_blocks, images, unbroken, contents, tmp_path):
    address, client, workers = cluster
    tasks_held = []

    def kill_a_busy_worker(task, done, total):
        tasks_held.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        if done > total / 3 and all(worker.poll() is None for worker in workers):
            busiest = max(client.processing().items(), key=lambda item: len(item[1]))[0]
            pid = client.run(lambda: psutil.Process().pid, workers=[busiest])[busiest]
            victim = next(worker for worker in workers if worker.pid == pid)
            victim.kill()
            victim.wait()

    out = tmp_path / "out"
    detect_to_folder(
        small_blocks, images, out, tile_size_px=256, scheduler=address, progress=kill_a_busy_worker
    )
    assert contents(out) == unbroken
    assert len(client.nthreads()) == 1
    assert len(tasks_held) > 40
    assert max(tasks_held) < 15


def test_no_scheduler_answers(detector, images, tmp_path, monkeypatch):
    monkeypatch.setattr("synapse_detect.batch.dask_workers.CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Dask scheduler"):
            detect_to_folder(
                detector, images, tmp_path, scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}"
            )
    assert not list(tmp_path.glob("[!.]*"))


def test_a_lost_scheduler_is_not_blamed_on_a_path(monkeypatch):
    from synapse_detect.batch.dask_workers import score_on_cluster

    def timed_out():
        raise OSError("Timed out trying to connect")

    with distributed.Client(processes=False, dashboard_address="127.0.0.1:0", set_as_default=False) as client:
        monkeypatch.setattr(client, "nthreads", timed_out)
        with pytest.raises(InputError, match="scheduler was lost"):
            list(score_on_cluster(client, "job", iter([])))
