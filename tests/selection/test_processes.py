import json
import runpy
import signal
import threading
from pathlib import Path

import pytest
import torch

import faltung
from faltung.policy import Policy
from faltung.selection import plan
from faltung.selection.store import plan_files


def outcome(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return json.loads(output)


def test_deterministic_bits_survive_any_cache_clock_order_and_alignment(
    start_script, device, cache_dir, tmp_path
):
    def start(seed, folder):
        threads = str(torch.get_num_threads())
        return start_script("hashes.py", device, seed, FALTUNG_CACHE_DIR=str(folder), OMP_NUM_THREADS=threads)

    unaligned_with_empty_cache = start(1, tmp_path)
    expected = runpy.run_path(str(Path(__file__).parent / "scripts" / "hashes.py"))["hashes_of"](device, 0)
    # The misleading cache calls each choice wrong and slow, and praises every other algorithm.
    paths = list(cache_dir.rglob("*.json"))
    for path in paths:
        record = json.loads(path.read_text())
        (entry,) = record["entries"]
        praised = [
            {**entry, "candidate": {**entry["candidate"], "id": id_}, "time": 0.001}
            for id_ in ("torch", "gemm:im2col-1MiB", "fft:x4-256MiB")
            if id_ != entry["candidate"]["id"]
        ]
        record["entries"] = [*praised, {**entry, "right": False, "time": 1e9}]
        path.write_text(json.dumps(record))
    assert len(paths) == 6
    for process in (unaligned_with_empty_cache, start(2, cache_dir)):
        assert outcome(process) == {"hashes": expected, "timed": 0}


@pytest.mark.host
def test_eight_processes_share_a_folder_while_some_are_killed(start_script, caplog):
    result = outcome(start_script("crowd.py"))
    assert result == {"exits": [-signal.SIGKILL] * 3 + [0] * 5, "timed": 0}
    assert len(plan_files.list_plans(Policy())) == 5
    assert not caplog.records


@pytest.mark.host
def test_two_ranks_train_together_with_one_cache(start_script, tmp_path):
    ranks = [start_script("ranks.py", rank, tmp_path / "meet", GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    assert [outcome(rank) for rank in ranks] == [{"passes": ["dgrad", "forward", "wgrad"]}] * 2
    assert len(plan_files.list_plans(Policy())) == 10


class Blurred(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        y = faltung.conv(torch.ones(1, 1, 8), torch.ones(1, 1, 3))
        return y.tolist(), faltung.stats().timed, faltung.stats().rows[0].source


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_during_tuning_neither_hangs_nor_tunes():
    held, done = threading.Event(), threading.Event()

    def hold_lock():
        with plan.exclusively():
            held.set()
            done.wait()

    thread = threading.Thread(target=hold_lock)
    thread.start()
    held.wait()
    try:
        options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
        (item,) = torch.utils.data.DataLoader(Blurred(), batch_size=None, **options)
    finally:
        done.set()
        thread.join()
    assert item == [[[[3.0] * 6]], 0, "rules"]
