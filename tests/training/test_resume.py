"""A stopped run is saved and validated, and resumes exactly."""

import dataclasses
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import run_python

import yoloref
import yolotf
from yolotf.data.shapes import generate_shapes
from yolotf.errors import InputError, Interrupted
from yolotf.models import storage
from yolotf.training.checkpoint import read_checkpoint, write_checkpoint
from yolotf.training.run_directory import SETTINGS_FILE, lock_run_directory


def read_history(run):
    """Return the lines of `history.csv` without the two speed columns."""
    return [row.rsplit(",", 2)[0] for row in (run.folder / "history.csv").read_text().splitlines()]


def test_a_run_stopped_by_signals_resumes_exactly(
    fit, read_weights, interrupt_at, tmp_path, monkeypatch
):
    """It is stopped once with a frozen backbone, and once after unfreezing."""
    settings = {"epochs": 6, "freeze": 0.4, "batch_size": 2, "accumulate": 2, "seed": 3}
    uninterrupted = fit("uninterrupted", loss="yolov5", **settings)
    for batch_number, signal_number in (5, signal.SIGTERM), (14, signal.SIGINT):
        interrupt_at(batch_number, signal_number)
        with pytest.raises(Interrupted, match=f"saved at step {(batch_number + 1) // 2}") as stop:
            fit(resume=True, loss="yolov5", **settings)
        assert stop.value.signal == signal_number
    # The checkpoint's loss config applies, even if the preset has changed since.
    changed_preset = dataclasses.replace(yoloref.PRESETS["yolov5"], box_weight=9)
    monkeypatch.setattr("yolotf.training.recipe.PRESETS", {"yolov5": changed_preset})
    resumed = yolotf.fit(generate_shapes(8, 2, 0), out=tmp_path / "run", resume=True)
    assert np.array_equal(read_weights(resumed), read_weights(uninterrupted))
    assert read_history(resumed) == read_history(uninterrupted)

    with pytest.raises(InputError, match="has epochs 6, which --resume cannot change to 9"):
        fit(resume=True, **settings | {"epochs": 9})
    with pytest.raises(InputError, match="was trained on other labels"):
        fit(data=generate_shapes(9, 2, 0), resume=True, **settings)
    with pytest.raises(InputError, match=r"is not an empty directory.*--resume"):
        fit()
    with lock_run_directory(resumed, True), pytest.raises(InputError, match="is in use"):
        fit(resume=True, **settings)


def test_an_interrupted_run_validates_without_affecting_early_stopping(
    fit, interrupt_at, mock_validation, read_state, tmp_path, capsys
):
    """Validations are scheduled at even steps. The one at step 5 has the highest mAP."""
    mock_validation(lambda step: 0.9 if step == 5 else step / 100)
    run = tmp_path / "run"
    interrupt_at(5)
    with pytest.raises(Interrupted):
        fit(epochs=5, patience=1)
    assert (run / "best.keras").read_bytes() == (run / "last.keras").read_bytes()
    assert storage.find_model(run).metadata.epoch == 3
    assert (run / "history.csv").read_text().splitlines()[-1].startswith("2.5,5,")
    assert "best.keras, epoch 3 (val mAP50 0.900" in capsys.readouterr().out

    assert fit(epochs=5, resume=True).best["AP"] == 0.9
    assert f"resuming from {run / 'checkpoint.npz'}, epoch 2.5" in capsys.readouterr().out
    assert [row["step"] for row in read_state(run).history] == [2, 4, 6, 8, 10]
    assert storage.find_model(run / "last.keras").metadata.epoch == 5


def test_a_run_resumes_with_smaller_batches_and_another_precision(
    fit, interrupt_at, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    interrupt_at(3)
    with pytest.raises(Interrupted):
        fit("runs/mine", precision="mixed_float16")
    with pytest.raises(InputError, match="cannot change to 2"):
        yolotf.fit(generate_shapes(8, 2, 0), resume=True, batch_size=2)
    run = yolotf.fit(
        generate_shapes(8, 2, 0), resume=True, batch_size=2, accumulate=2, precision="auto"
    )
    state, _, _, (iterations, *_) = read_checkpoint(run.folder / "checkpoint.npz")
    assert (run.folder.name, state.step, iterations) == ("mine", 4, 4)


def test_sighup_saves_the_run_unless_it_is_ignored(fit, interrupt_at):
    interrupt_at(1, signal.SIGHUP)
    handler = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("SIGHUP would kill the run"))
    try:
        with pytest.raises(Interrupted, match="saved at step 1"):
            fit()
        interrupt_at(3, signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup.
        assert fit(resume=True).best
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_a_run_without_its_checkpoint_is_not_restarted(fit, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / SETTINGS_FILE).write_text("seed: 0")
    (tmp_path / "run/best.keras").write_text("weights")
    with pytest.raises(InputError, match=r"checkpoint\.npz is missing.*--model"):
        yolotf.fit(out=tmp_path / "run", resume=True)
    assert (tmp_path / "run/best.keras").read_text() == "weights"


@pytest.mark.parametrize("deleted", ["train/5.png", "val/0.png"])
def test_a_run_resumes_without_a_deleted_image(
    deleted, fit, small_data, before_each_batch, read_state, tmp_path
):
    data = shutil.copytree(small_data, tmp_path / "data")
    before_each_batch(lambda trainer, index, *_: (data / deleted).unlink() if index == 5 else None)
    with pytest.raises(InputError, match=f"{deleted}.*--resume --skip-bad-labels"):
        fit(data=data, epochs=6, cache_gib=0)
    assert read_state(tmp_path / "run").step > 5
    with pytest.raises(InputError, match="--skip-bad-labels"):
        yolotf.fit(out=tmp_path / "run", resume=True)
    run = yolotf.fit(out=tmp_path / "run", resume=True, skip_bad_labels=True)
    assert read_state(run).progress == 1


def test_a_full_disk_keeps_the_last_checkpoint(copy_stored_run):
    """A file size limit fails a write in the middle, as a full disk does."""
    path = copy_stored_run(3) / "run/checkpoint.npz"
    content = path.read_bytes()
    checkpoint = read_checkpoint(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"checkpoint\.npz"):
            write_checkpoint(path, checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(path.parent.glob(".partial*"))
    assert path.read_bytes() == content


@pytest.mark.soak
def test_a_run_killed_ten_times_resumes_exactly(small_data, read_weights, read_state, tmp_path):
    """Every second kill arrives while a file is being written."""
    command = ["-m", "yolotf.train", "--data", small_data, "--image-size", 64, "--epochs", 250]
    uninterrupted = tmp_path / "uninterrupted"
    assert run_python(*command, "--out", uninterrupted).returncode == 0
    run = tmp_path / "run"
    rng = random.Random(0)
    saved_steps = []
    command += ["--out", run, "--resume"]
    for kill_index in range(10):
        pattern = f".partial-*{rng.choice(['checkpoint.npz', 'last.keras', 'history.csv'])}"
        with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as job:
            next(line for line in job.stdout if b"val mAP50" in line)  # A save follows.
            time.sleep(0 if kill_index % 2 else rng.uniform(0, 1))
            while kill_index % 2 and job.poll() is None and not any(run.glob(pattern)):
                pass
            job.kill()
        assert job.returncode == -signal.SIGKILL
        if (run / "checkpoint.npz").exists():
            saved_steps.append(read_state(run).step)
    print(f"steps saved after each kill: {saved_steps}")
    assert len(set(saved_steps)) > 2
    assert run_python(*command).returncode == 0
    assert np.array_equal(read_weights(run), read_weights(uninterrupted))
    best_weights = [yolotf.load(path).network.get_weights() for path in (run, uninterrupted)]
    assert all(map(np.array_equal, *best_weights))


@pytest.mark.parametrize("is_resuming", [False, True])
def test_a_failure_before_the_first_save_removes_only_a_new_runs_settings(is_resuming, tmp_path):
    def fail_in_run():
        with lock_run_directory(tmp_path, is_resuming):
            (tmp_path / SETTINGS_FILE).touch()
            raise InputError("out of memory")

    with pytest.raises(InputError, match="out of memory"):
        fail_in_run()
    assert (tmp_path / SETTINGS_FILE).exists() == is_resuming
