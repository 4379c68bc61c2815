"""The modes of what a run writes, and a disk that fills up under it."""

import os
import resource
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

import moe_train
from moe_train import TrainingError
from moe_train.files import sha256
from tests.support.runs import repeatable_lines


@pytest.mark.parametrize(("umask", "tracked"), [(0o027, False), (0o002, True)])
def test_every_file_and_folder_follows_the_umask(quick, finished_run, umask, tracked):
    cache = Path(os.environ["MOE_TRAIN_CACHE"], "tokens")
    earlier, before = set(cache.rglob("*")), os.umask(umask)
    own = "dynamics.enabled=true", f"log.mlflow={tracked}", f"data.val_max_bytes={9000 + umask}"
    try:
        run = moe_train.train(None, *quick, *own)
        moe_train.export(run.dir, "out")
    finally:
        os.umask(before)
    written = {*Path().rglob("*"), *cache.rglob("*")} - earlier
    assert {"tokens", "checkpoints", "dynamics", "out"} <= {p for w in written for p in w.parts}
    assert {str(path): oct(stat.S_IMODE(path.stat().st_mode)) for path in written} == {
        str(path): oct((0o777 if path.is_dir() else 0o666) & ~umask) for path in written
    }


@contextmanager
def files_of_at_most(size):
    """The kernel refuses a write past it, as it does one to a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def checksums(folder):
    return {path: sha256(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("capsys")  # which keeps what is printed out of a file
def test_each_write_that_fails_is_named_and_the_run_goes_on_as_if_none_had(finished_run):
    run, untroubled = (shutil.copytree(finished_run.dir, Path(name)) for name in ("a", "b"))
    moe_train.train(untroubled, "train.steps=7")
    saved, last = checksums(run / "checkpoints"), untroubled / "checkpoints/step-000007"
    for path in (
        untroubled / "run.json",
        untroubled / "config.yaml",
        untroubled / "metrics.jsonl",
        last / "model-00000.safetensors",
        last / "optimizer-00000.safetensors",
    ):
        with (
            pytest.raises(TrainingError, match="File too large") as error,
            files_of_at_most(path.stat().st_size - 200),
        ):
            moe_train.train(run, "train.steps=7")
        assert path.name in str(error.value)
        assert checksums(run / "checkpoints") == saved
        assert not list(run.rglob("*.partial"))
    moe_train.train(run, "train.steps=7")
    assert repeatable_lines(run) == repeatable_lines(untroubled)


@pytest.mark.usefixtures("capsys")
def test_so_is_a_tokenizer_whose_library_raises_no_oserror(quick):
    tiny = "model={hidden_size: 2, heads: 1, layers: 1, moe: {experts: 0}}", "optim.name=sgd"
    settings = (
        *quick,
        *tiny,
        "model.tie_embeddings=true",
        "data={tokenizer: bytes, vocab_size: null}",
        "train.steps=1",
    )
    first = moe_train.train(None, *settings).dir
    size = (first / "checkpoints/step-000001/tokenizer/tokenizer.json").stat().st_size
    with (
        pytest.raises(TrainingError, match=r"File too large.*step-000001.partial/tokenizer"),
        files_of_at_most(size - 1),
    ):
        moe_train.train(None, *settings)


@pytest.mark.usefixtures("capsys")
def test_a_trace_that_is_cut_short_is_not_passed_off_as_whole(quick, finished_run, caplog):
    with files_of_at_most(170_000):
        run = moe_train.train(None, *quick, "log.profile_steps=[1,1]")
    assert run.step == 5
    assert f"cannot write {run.dir}/trace-rank0.json: File too large" in caplog.text
    assert not list(run.dir.glob("*trace*"))
