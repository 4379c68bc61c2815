"""A run keeps its frozen weights once: in its base's own files, or else in files that it writes."""

import errno
import hashlib
import json
import os
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train import TrainingError, UserError, files
from moe_train.checkpoint import file_copies, manifest, shared_files, slices, tensor_files
from moe_train.checkpoint.file_copies import FileCopies
from moe_train.loading import transformers_source
from moe_train.loading.opening import open_run, open_source
from moe_train.training.run_dir import original
from moe_train_kernels.matrices import Quantized, Scattered
from tests.checkpoint.test_damage import flip
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until, train_on
from tests.support.published import published, reference
from tests.support.runs import series, status_of

LORA = "train={lora: {rank: 2}, precision: fp32, steps: 3}", "optim.lr=0.01", "checkpoint.every=1"
LAST = "checkpoints/step-000003"


@pytest.fixture(scope="module")
def model():
    return saved("mixtral", torch.bfloat16, wide=True)


@pytest.fixture
def base(model):
    """A user's own folder."""
    return shutil.copytree(model, Path("base").absolute())


@pytest.fixture
def train(tuning):
    def train(base, *overrides):
        return moe_train.train(None, f"model.pretrained={base}", *tuning, *LORA, *overrides).dir

    return train


@pytest.fixture(scope="module")
def untroubled(model, tuning, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen") / "run"
    return moe_train.train(
        None, f"model.pretrained={model}", *tuning, *LORA, f"run.dir={folder}"
    ).dir


def cached(folder):
    """Return a model's snapshot in a new hub cache."""
    snapshot = Path("hub/models--a--b/snapshots", "0" * 40).absolute()
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "blobs").mkdir()
    for path in folder.iterdir():
        blob = Path("../../blobs", hashlib.sha256(path.read_bytes()).hexdigest())
        shutil.copyfile(path, snapshot / blob)
        (snapshot / path.name).symlink_to(blob)
    return snapshot


def weight_files(folder):
    return sorted(folder.glob("*.safetensors"))


def inodes(paths):
    return {path.stat().st_ino for path in paths}


def overwrite(folder):
    """Give a model's files other weights in place, as `cp` would."""
    for path in weight_files(folder):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        path.write_bytes(content[:start].ljust(len(content), b"\0"))


def decay(path):
    """Damage a file as a failing disk does, which leaves its times alone."""
    status = path.stat()
    flip(path, 0.9)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class Meddling(moe_train.Callback):
    """Calls a test's functions before the steps that they are for."""

    actions = {}  # noqa: RUF012

    def before_step(self, run):
        self.actions.get(run.step, lambda _: None)(run)


@pytest.fixture
def meddling(monkeypatch):
    def meddling(actions):
        monkeypatch.setattr(Meddling, "actions", actions)
        return f"train.callbacks=[{__name__}:Meddling]"

    return meddling


@pytest.fixture
def slow_copy(monkeypatch):
    """Holds the copying back until it is called, and then waits for its end."""
    may_go, work, copying = threading.Event(), FileCopies._do_tasks, []

    def held_back(copies):
        copying.append(copies)
        assert may_go.wait(60)
        work(copies)

    def finish(*_):
        may_go.set()
        copying[-1].has_ended(None)

    monkeypatch.setattr(FileCopies, "_do_tasks", held_back)
    monkeypatch.setattr(original, "QUICK_BYTES", 0)
    yield finish
    may_go.set()


@pytest.fixture
def hashed(monkeypatch):
    """The weight files of a base that are read for a checksum, with each file taken for large."""
    names, sha256 = [], manifest.sha256

    def spy(path):
        if "-of-" in path.name:
            names.append(path.name)
        return sha256(path)

    monkeypatch.setattr(manifest, "sha256", spy)
    monkeypatch.setattr(shared_files, "ALWAYS_READ_BYTES", 0)
    return names


def negate_output_matrix(run):
    with run.model() as model:
        model.lm_head.weight.neg_()


@pytest.mark.parametrize("form", ["mxfp4", pytest.param("fp8", marks=pytest.mark.matrix)])
def test_a_hub_s_files_are_linked_and_a_lone_checkpoint_maps_them(form, train, hashed):
    snapshot = cached(published(form))
    run = train(snapshot, "optim.lr=0")
    assert inodes(run.glob("**/original/*.safetensors")) == inodes(weight_files(snapshot))
    assert not list(run.glob("**/frozen-*"))
    assert open_run(run).has_files_of(open_source(snapshot))
    alone = shutil.move(run / LAST, "alone")
    shutil.rmtree(run)
    shutil.rmtree("hub")
    source = open_run(alone)
    stack = "model.layers.0.mlp.experts.down_proj"
    expected = reference(form)
    assert source.mapped(stack).encoding == source.encoding(stack) is not None
    assert source.mapped(stack).decode(torch.float32).equal(expected.get_parameter(stack))
    assert_same_logits(moe_train.load_model(alone), expected)
    assert not hashed


def test_a_blob_that_was_edited_is_not_taken_at_its_name(model):
    path = weight_files(cached(model))[0]
    assert shared_files.blob_checksum(path) == files.sha256(path)
    os.utime(path, ns=(0, path.lstat().st_mtime_ns + 1))
    assert shared_files.blob_checksum(path) is None


def test_a_model_s_identity_is_the_same_in_a_hub_cache_and_in_a_folder(model):
    checksums = "".join(map(files.sha256, weight_files(model)))
    expected = hashlib.sha256(checksums.encode()).hexdigest()
    assert open_source(cached(model)).identity() == open_source(model).identity() == expected


def test_a_user_s_folder_is_copied_once_beside_the_steps_and_may_then_be_overwritten(
    base, model, train, untroubled, meddling, slow_copy
):
    def finish_copying(run):
        assert not (run.dir / "original").exists()
        assert not list(run.dir.glob("checkpoints/step-*"))
        slow_copy()

    run = train(base, meddling({2: finish_copying, 3: lambda _: overwrite(base)}))
    assert_same_run(run, untroubled, 0)
    assert len(list(run.glob("checkpoints/step-*"))) == 3
    assert len(inodes(run.glob("**/original/*.safetensors"))) == len(weight_files(model))
    for path in weight_files(model):
        assert (run / LAST / "original" / path.name).read_bytes() == path.read_bytes()
    assert_same_logits(stock(run / LAST / "original"), stock(model), 0)
    assert not open_run(run).has_files_of(open_source(base))
    assert open_run(run).has_files_of(open_source(model))


def test_a_folder_that_is_overwritten_during_the_copy_stops_the_run(
    base, train, meddling, slow_copy
):
    def spoil(_):
        overwrite(base)
        slow_copy()

    with pytest.raises(UserError, match=r"base/model-.* overwritten"):
        train(base, meddling({2: spoil}), "run.dir=run", "checkpoint.every=0")
    assert not [*Path("run").glob("*original*"), *Path("run").glob("checkpoints/step-*")]


@pytest.mark.matrix
def test_a_folder_that_is_deleted_during_the_copy_is_not_missed(
    base, train, untroubled, meddling, slow_copy
):
    run = train(base, meddling({1: lambda _: shutil.rmtree(base), 2: slow_copy}))
    assert_same_run(run, untroubled, 0)


@pytest.mark.matrix
def test_a_folder_that_is_not_kept_is_not_mapped_either(base, train, meddling):
    run = train(base, "model.quantize=int8", meddling({2: lambda _: overwrite(base)}))
    assert not weight_files(run / "original")
    assert open_run(run).read("lm_head.weight").any()


@pytest.mark.matrix
def test_a_clone_takes_the_place_of_a_copy(base, train, untroubled, monkeypatch):
    def clone(file, to):
        to.write_bytes(file.read())
        return True

    monkeypatch.setattr(file_copies, "clone", clone)
    run = train(base)
    index = "original/index.json"
    assert (run / index).read_text() == (untroubled / index).read_text()


def test_files_are_read_again_only_after_a_write_a_copy_or_a_month(
    base, model, train, hashed, monkeypatch
):
    run = train(base)
    shutil.rmtree(base)
    moe_train.train(run, "train.steps=4")
    open_run(run).check()
    assert not hashed

    names = [path.name for path in weight_files(model)]
    alone = shutil.copytree(run / LAST, Path("alone"))
    for _ in range(2):
        open_run(alone).check()
    assert hashed == names

    first, second, *_ = weight_files(alone / "original")
    decay(first)
    flip(second, 0.9)
    with pytest.raises(UserError, match=f"{second.name} does not match its checksum"):
        open_run(alone).check()
    monkeypatch.setattr(shared_files, "TRUST_SECONDS", 0)
    with pytest.raises(UserError, match=f"{first.name} does not match its checksum"):
        open_run(alone).check()


@pytest.mark.matrix
def test_a_blob_that_has_decayed_does_not_repair_its_own_link(model, train, hashed, monkeypatch):
    snapshot = cached(model)
    run = train(snapshot, "train.steps=1")
    path = weight_files(snapshot)[0]
    decay(path)
    monkeypatch.setenv("MOE_TRAIN_CACHE", "another-machine")
    for _ in range(2):
        with pytest.raises(UserError, match=f"{path.name} .* cannot be repaired"):
            open_run(run).check()


@pytest.fixture
def distill(model, base, train, meddling, monkeypatch):
    """Learns from `base`, which a function gets before its files are read for their checksums."""
    may_hash, remembered_hash = threading.Event(), tensor_files.remembered_hash

    def held_back(*arguments):
        assert may_hash.wait(20)
        return remembered_hash(*arguments)

    def distill(meddle):
        def meddle_and_let_hash(_):
            meddle(base)
            may_hash.set()

        teacher = f"objective={{name: distill, teacher: {base}}}"
        return train(model, teacher, "train.steps=1", meddling({1: meddle_and_let_hash}))

    monkeypatch.setattr(tensor_files, "remembered_hash", held_back)
    monkeypatch.setattr(transformers_source, "_HASHING_THREADS", 1)
    return distill


def test_a_teacher_s_checksums_neither_hold_up_the_first_step_nor_miss_its_files(distill, model):
    run = distill(shutil.rmtree)
    pin = open_run(run).checkpoint.manifest.state["callbacks"]["frozen model"]
    checksums = "".join(map(files.sha256, weight_files(model)))
    assert pin["identity"] == hashlib.sha256(checksums.encode()).hexdigest()


@pytest.mark.matrix
def test_a_teacher_that_is_overwritten_before_its_checksum_costs_no_checkpoint(distill, caplog):
    run = distill(overwrite)
    assert "only run.init_from can continue it" in caplog.text
    assert open_run(run).checkpoint.manifest.step == 1
    with pytest.raises(UserError, match="has other weights"):
        moe_train.train(run, "train.steps=2")


@pytest.mark.matrix
def test_a_lost_original_is_restored_from_the_base(untroubled):
    alone = shutil.copytree(untroubled / LAST, Path("alone"))
    shutil.rmtree(alone / "original")
    assert_same_logits(moe_train.load_model(alone), moe_train.load_model(untroubled), 0)


@pytest.mark.matrix
def test_checkpoints_stay_whole_if_the_run_s_own_folder_of_them_is_deleted(
    base, train, untroubled, meddling
):
    def delete(run):
        shutil.rmtree(run.dir / "original")
        shutil.rmtree(base)

    assert_same_run(train(base, meddling({2: delete}), "checkpoint.keep=1"), untroubled, 0)


def test_a_run_does_not_delete_the_folder_that_it_starts_from(model, train, untroubled):
    kept = shutil.copytree(untroubled / "original", Path("run/original"))
    with pytest.raises(UserError, match=r"needs .*original for itself"):
        train(kept, f"data.tokenizer={model}", "run.dir=run")
    assert len(weight_files(kept)) == len(weight_files(model))


@pytest.mark.matrix
def test_forks_and_later_runs_link_to_them_and_an_average_does_not(untroubled, tuning):
    shared = inodes(weight_files(untroubled / "original"))
    starts = f"run.fork_from={untroubled}/checkpoints/step-000002", f"run.init_from={untroubled}"
    fork = moe_train.train(None, starts[0], "run.dir=fork").dir
    later = moe_train.train(None, starts[1], *tuning, *LORA, "run.dir=later").dir
    assert_same_run(fork, untroubled, 0)
    for run in (fork, later):
        assert inodes(run.glob("**/original/*.safetensors")) == shared
    mean = moe_train.average(untroubled, fork, out="mean")
    assert not weight_files(mean / "original")
    assert_same_logits(moe_train.load_model(mean), moe_train.load_model(untroubled))


@pytest.mark.matrix
def test_a_base_that_is_wider_than_the_run_holds_it_is_read_rounded(train):
    wide = saved("mixtral")
    source = open_run(train(wide, "model.dtype=bf16", "train.steps=1"))
    assert source.is_unchanged("lm_head.weight")
    assert source.mapped("lm_head.weight") is None
    assert source.read("lm_head.weight").equal(stock(wide).lm_head.weight.bfloat16().float())


@pytest.mark.matrix
def test_weights_that_an_engine_has_rounded_stay_so_in_an_adapter_and_under_another(base, tuning):
    norm = "model.norm.weight"
    [path] = (path for path in weight_files(base) if norm in load_file(path))
    tensors = load_file(path)
    exact = tensors[norm].float() * 1.003
    save_file(tensors | {norm: exact}, path, {"format": "pt"})
    overrides = f"model.pretrained={base}", *tuning, *LORA, "train={precision: bf16, steps: 1}"
    run = train_on("zero2", 1, None, *overrides)
    assert moe_train.export(run, "adapter", format="adapter").in_full == ("model.norm",)

    moe_train.train(run, "train.steps=2")
    resumed = open_run(run)
    assert resumed.read(norm).equal(exact.bfloat16().float())
    assert resumed.is_unchanged("lm_head.weight")


@pytest.mark.matrix
def test_the_files_of_a_model_with_its_own_code_open_in_any_process(train):
    base = shutil.copytree(saved("llama"), Path("base"))
    (base / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'kept'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(settings | {"model_type": "kept", "auto_map": code})
    )
    source = open_run(train(base, "model.trust_remote_code=true"), trust_remote_code=True)
    name = "model.embed_tokens.weight"
    expected = stock(saved("llama")).get_parameter(name)
    assert source.is_unchanged(name)
    assert source.read(name).equal(expected)
    assert pickle.loads(pickle.dumps(source)).read(name).equal(expected)


def test_quantised_weights_have_one_file_and_each_checkpoint_opens_alone(base, train):
    run = train(base, "model.quantize=nf4", "checkpoint.keep=2")
    shutil.rmtree(base)
    assert [path.stat().st_nlink for path in run.glob("*/*/frozen-*")] == [2, 2]
    trained = load_file(run / LAST / "model-00000.safetensors")
    assert all(".lora_" in name or ".routing." in name for name in trained)

    resumed = moe_train.train(copy_until(run, 2)).dir
    assert [path.stat().st_nlink for path in resumed.glob("*/*/frozen-*")] == [2, 2]
    assert_same_run(resumed, run, 0)
    alone = shutil.move(run / LAST, "moved")
    shutil.rmtree(run)
    assert_same_logits(moe_train.load_model(alone), moe_train.load_model(resumed), 0)


def test_weights_that_are_cut_over_several_files_are_mapped_too(model, train, monkeypatch):
    monkeypatch.setattr(slices, "FILE_BYTES", 10_000)
    source = open_run(train(model, "model.quantize=nf4", "train.steps=1"))
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "lm_head.weight"):
        assert isinstance(source.mapped(name), Scattered)
        assert source.mapped(name).decode(torch.float32).equal(source.read(name))
    name = "model.layers.0.self_attn.q_proj.weight"
    whole = Quantized(source.mapped(name), source.encoding(name))
    assert whole.decode(torch.float32).equal(source.read(name))


@pytest.mark.parametrize("quantize", ["null", "int8"])
def test_a_weight_that_a_callback_changes_is_saved(quantize, base, train, meddling, slow_copy):
    actions = {1: negate_output_matrix, 2: slow_copy} if quantize == "null" else {}
    run = train(base, meddling(actions or {3: negate_output_matrix}), f"model.quantize={quantize}")
    assert open_run(run).read("lm_head.weight").equal(-stock(base).lm_head.weight)
    assert moe_train.evaluate(run)["val/loss"] == pytest.approx(series(run, "val/loss")[3])


@pytest.mark.parametrize(
    ("offload", "name"),
    [("disk", "lm_head.weight"), ("none", "model.layers.0.mlp.experts.down_proj")],
)
def test_a_callback_s_write_that_would_be_lost_is_refused(offload, name, model, train, meddling):
    def negate(run):
        with run.model() as lent:
            lent.get_parameter(name).data.neg_()

    with pytest.raises(UserError, match=f"has written to {name}"):
        train(model, meddling({1: negate}), f"model.offload={offload}")


@pytest.mark.matrix
def test_a_rollback_undoes_a_callback_s_write_to_a_mapped_weight(model, train, meddling):
    def spoil_once(run):
        del Meddling.actions[2]
        with run.model() as lent:
            lent.lm_head.weight.data.fill_(torch.nan)

    recovery = "recovery={max_rollbacks: 1, non_finite_steps: 1}"
    run = train(model, meddling({2: spoil_once}), recovery)
    assert len(status_of(run)["rollbacks"]) == 1
    assert open_run(run).read("lm_head.weight").equal(stock(model).lm_head.weight)


def test_a_frozen_file_that_is_damaged_meanwhile_is_saved_anew(model, train, meddling):
    def damage(run):
        flip(next(run.dir.glob("*/*/frozen-*")), 0.9)

    run = train(model, "model.quantize=int8", "checkpoint.every=2", meddling({3: damage}))
    assert [path.stat().st_nlink for path in run.glob("*/*/frozen-*")] == [1, 1]
    assert moe_train.evaluate(run / LAST)["val/loss"] == pytest.approx(series(run, "val/loss")[3])


@pytest.mark.parametrize(
    ("quantize", "warning"), [("null", "each checkpoint has a copy"), ("int8", "saved again: no")]
)
def test_a_file_system_without_links_gets_copies_and_a_warning(
    quantize, warning, model, train, monkeypatch, caplog
):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    monkeypatch.setattr(files, "clone", lambda *_: False)
    run = train(cached(model), f"model.quantize={quantize}")
    assert {path.stat().st_nlink for path in run.rglob("*.safetensors")} == {1}
    open_run(run).check()
    assert caplog.text.count(warning) == 1


def test_a_disk_without_room_is_refused_before_training(base, train, monkeypatch):
    size = sum(path.stat().st_size for path in weight_files(base))
    disk = SimpleNamespace(total=10**12, free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(file_copies, "clone", lambda *_: False)
    with pytest.raises(UserError, match=r"needs .* for 3 checkpoints at once, of which .* copy"):
        train(base, "run.dir=run")
    assert [path.name for path in Path("run").iterdir()] in ([], [".lock"])

    run = train(cached(base), "run.dir=run")  # which needs no copy
    assert open_run(run).checkpoint.manifest.step == 3


@pytest.fixture
def small_disk(untroubled, monkeypatch):
    """Gives `run` a disk that takes a number of checkpoints, beside files that it links to."""

    def size_of(folder):
        paths = (path for path in folder.rglob("*") if "original" not in path.parts)
        return sum(path.stat().st_size for path in paths if path.is_file())

    def small_disk(checkpoints):
        total = int(checkpoints * size_of(untroubled / LAST))

        def disk_usage(_):
            return SimpleNamespace(total=total, free=total - size_of(Path("run/checkpoints")))

        monkeypatch.setattr(shutil, "disk_usage", disk_usage)

    return small_disk


def test_a_disk_must_take_the_kept_checkpoints_and_a_new_one(model, train, small_disk):
    small_disk(2.1)
    run = train(cached(model), "run.dir=run", "checkpoint.keep=1")
    with pytest.raises(UserError, match=r"2 checkpoints at once.* with checkpoint.keep=1 "):
        moe_train.train(run, "train.steps=5", "checkpoint.keep=2")
    assert open_run(run).checkpoint.manifest.step == 3


def test_a_run_stops_at_the_last_checkpoint_that_fits_and_loses_no_step(
    model, train, untroubled, small_disk
):
    by_the_clock = "checkpoint={every: 0, every_minutes: 1.0e-9, background: true}"
    small_disk(1.1)
    with pytest.raises(TrainingError, match="all of its steps saved in step-000001"):
        train(cached(model), "run.dir=run", by_the_clock)
    assert list(series(Path("run"), "train/loss")) == [1]
    with pytest.raises(UserError, match="for its next checkpoint"):
        moe_train.train("run")
    small_disk(9)
    assert_same_run(moe_train.train("run").dir, untroubled, 0)


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["ddp", "zero2+ep2", "zero3", "fsdp"])
def test_ranks_keep_one_copy_and_resume_without_the_base(layout, tuning):
    base = shutil.copytree(published("fp8"), Path("base").absolute())
    run = train_on(layout, 2, None, *tuning, *LORA, f"model.pretrained={base}")
    assert len(inodes(run.glob("**/original/*.safetensors"))) == len(weight_files(base))
    assert not list(run.glob("**/frozen-*"))
    shutil.rmtree(base)
    assert_same_run(train_on(layout, 2, copy_until(run, 2)), run, 0)
