"""What must hold for every family. The expected values are transformers' own."""

import contextlib
import functools
import io
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.sampling.abilities import abilities_of
from moe_train.sampling.forward import Forward
from tests.families.steering import check_steering
from tests.families.tiny import auto_class, saved, stock, text_part
from tests.support.families import assert_same_logits
from tests.support.layouts import assert_same_run, copy_until
from tests.support.prompts import PLAIN_SGD, grpo_settings
from tests.support.runs import lines_of, series
from tests.support.sampling import assert_greedy_as_transformers, mixed_prompts

LR, ROWS = 0.1, 2
SETTINGS = (
    "data={seq_len: 48, val_fraction: 0.05}",
    f"optim={{name: sgd, lr: {LR}, warmup_steps: 0, schedule: constant, weight_decay: 0}}",
    f"train={{steps: 2, batch_size: {ROWS}, clip: 0}}",
    "balance={load: 0, z: 0}",
    "checkpoint.every=1",
    "log={every: 1, diag_steps: 1, sample_tokens: 0, mlflow: false, report: false, peak_tflops: 1}",
    "dynamics.enabled=false",
)
FROM_SCRATCH = (
    "model.hidden_size=64",
    "data={train: text.jsonl, tokenizer: bytes, seq_len: 48, val_fraction: 0.05}",
    "optim={name: muon, lr: 0.02, warmup_steps: 0}",
    f"train={{steps: 6, batch_size: {ROWS}}}",
    *SETTINGS[-2:],
)
STOCK_OPTIONS = {"experts_implementation": "eager", "dtype": torch.float32}
NOT_REPLAYED = "phimoe", "inkling2_loop"
PROCESSOR = "preprocessor_config.json"


class Trial:
    """Of one family, in the working folder. Each of `CHECKS` is a method."""

    def __init__(self, family):
        self.family, self.source = family, shutil.copytree(saved(family), Path("source"))
        self.tensors = load_file(path := self.source / "model.safetensors")
        self.tensors["mtp.fc.weight"] = torch.rand(3, 5).half()  # which no class loads
        save_file(self.tensors, path, {"format": "pt"})
        (self.source / PROCESSOR).write_text('{"size": 7}')
        words = ["a cat sat", "the dog ran far, far away", "hi", "experts take turns to speak"]
        lines = (json.dumps({"text": f"{words[n % 4]} {n}"}) for n in range(40))
        Path("text.jsonl").write_text("\n".join(lines))
        self.summary = {}
        self.batching = ""

    def train(self, *overrides):
        given = f"model.pretrained={self.source}", "data.train=text.jsonl", *SETTINGS, *overrides
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run = moe_train.train(None, *given).dir
        rows = re.findall(
            r"^\W*(kernels|documents|trainable)\W+(.*)", output.getvalue(), re.MULTILINE
        )
        self.summary = self.summary or dict(rows)
        return run

    @functools.cached_property
    def run(self):
        return self.train()

    @functools.cached_property
    def reference(self):
        """With each document alone: the first loss, the model after it, and the loads."""
        data = moe_train.load_config(self.run / "config.yaml").data
        corpus = prepare_corpus(data, moe_train.load_tokenizer(self.run))
        sampler = Sampler(corpus.train, data, Batching(1, ROWS, 1), seed=0)
        [(ids, targets, positions, valid, *_)] = sampler.micro_batches(1, 0)
        starts = (positions[valid] == 0).nonzero()[1:, 0]
        assert len(starts) > ROWS, "the rows are not packed"
        model, loss = stock(self.family, self.source), 0
        loads = {}

        def count(experts, args, kwargs):
            _, indices, weights, *_ = *args, *kwargs.values()
            taken = indices[weights != 0].bincount(minlength=len(experts.down_proj))
            loads[experts] = loads.get(experts, 0) + taken

        for experts in (module for module in model.modules() if hasattr(module, "has_gate")):
            experts.register_forward_pre_hook(count, with_kwargs=True)
        for x, y in zip(*(t[valid].tensor_split(starts) for t in (ids, targets)), strict=True):
            logits = model(input_ids=x[None], use_cache=False).logits[0]
            loss = loss + cross_entropy(logits, y, reduction="sum") / valid.sum()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=LR).step()
        return loss.item(), model, loads

    def first_loss(self):
        first = next(line for line in lines_of(self.run) if "train/loss" in line)
        assert first["train/loss"] == pytest.approx(self.reference[0], abs=2e-5)

    def isolation(self):
        """Every gradient is that of documents that ran alone, and no other weight moves."""
        ours = moe_train.load_model(self.run / "checkpoints" / "step-000001", merge=True)
        actual, expected = text_part(ours), self.reference[1]
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)

    def trainable(self):
        """DDP fails on a trained weight without a gradient, and ZeRO would decay it."""
        learning = (p for p in self.reference[1].parameters() if p.grad is not None)
        assert self.summary["trainable"].split()[0] == f"{sum(p.numel() for p in learning):,}"

    def routing(self):
        """The loads are those of transformers' own routers, where its experts are told them."""
        first = next(line for line in lines_of(self.run) if "train/loss" in line)
        assert 0 < first["moe/entropy"] <= 1
        assert first["grad/experts"] > 0
        if loads := self.reference[2].values():
            busiest = max((len(own) * own.max() / own.sum()).item() for own in loads)
            assert first["moe/max_load"] == pytest.approx(busiest, rel=1e-5)

    def resume(self):
        with contextlib.redirect_stdout(io.StringIO()):
            assert_same_run(moe_train.train(copy_until(self.run, 1)).dir, self.run)

    def export(self):
        moe_train.export(self.run, "export")
        folders = self.source, Path("export")
        theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in folders)
        assert ours["architectures"] == theirs["architectures"]
        assert Path("export", PROCESSOR).read_bytes() == (self.source / PROCESSOR).read_bytes()
        exported = load_file("export/model.safetensors")
        for key, tensor in self.tensors.items():
            assert (exported[key].shape, exported[key].dtype) == (tensor.shape, tensor.dtype), key
        assert exported["mtp.fc.weight"].equal(self.tensors["mtp.fc.weight"])
        # Two families get an untied head, which the serving engines need.
        assert exported.keys() - self.tensors.keys() <= {"lm_head.weight"}
        loaded = auto_class(self.family).from_pretrained("export").state_dict()
        torch.testing.assert_close(
            loaded, moe_train.load_model(self.run, merge=True).state_dict(), rtol=0, atol=0
        )

    def lora(self):
        run = self.train("train.lora.rank=2", "optim.lr=1")
        merged = moe_train.load_model(run, merge=True)
        moe_train.export(run, "adapter", format="adapter")
        base = auto_class(self.family).from_pretrained(self.source, **STOCK_OPTIONS)
        assert any(not x.equal(base.state_dict()[n]) for n, x in merged.state_dict().items())
        adapted = peft.PeftModel.from_pretrained(base, "adapter").get_base_model()
        assert_same_logits(text_part(merged), text_part(adapted), 1e-4)

    def steering(self):
        check_steering(self.family)

    def sampling(self):
        ours = text_part(moe_train.load_model(self.source))
        prompts = mixed_prompts()
        if self.family == "unlimited_ocr":
            # Its window slides only over new tokens, which a full pass takes for a prompt.
            prompts = [p._replace(max_new_tokens=min(p.max_new_tokens, 8)) for p in prompts]
        assert_greedy_as_transformers(ours, stock(self.family, self.source), prompts)
        abilities = abilities_of(Forward(ours, ours.device, reads_routes=False))
        self.batching = "slots" if abilities.takes_slots else "cohorts"

    def grpo(self):
        """The trainer has the sampler's probabilities, and its routes after the routers move."""
        own = *grpo_settings(model=self.source), "objective.updates=2", "optim.lr=1"
        job = None, *PLAIN_SGD, *own, "train.steps=2"
        with contextlib.redirect_stdout(io.StringIO()):
            if self.family in NOT_REPLAYED:
                with pytest.raises(moe_train.UserError, match="cannot be replayed"):
                    moe_train.train(*job)
                run = moe_train.train(*job, "objective.replay=false", "run.dir=unreplayed").dir
            else:
                run = moe_train.train(*job).dir
                assert series(run, "rl/route_mismatch") == {1: 0, 2: 0}
        assert series(run, "rl/mismatch_kl")[1] < 1e-9
        assert series(run, "grad/experts")[1] > 0

    def scratch(self):
        """It learns from its config alone, at other sizes, and transformers loads the export."""
        config = shutil.copy(self.source / "config.json", "architecture.json")
        with contextlib.redirect_stdout(io.StringIO()):
            run = moe_train.train(None, f"model.architecture={config}", *FROM_SCRATCH).dir
        first, *_, last = series(run, "train/loss").values()
        assert last < first - 0.1, (first, last)
        moe_train.export(run, "from-scratch")
        [name] = json.loads(Path("from-scratch/config.json").read_text())["architectures"]
        loaded = getattr(transformers, name).from_pretrained("from-scratch", **STOCK_OPTIONS)
        assert loaded.config.get_text_config().hidden_size == 64
        for ours in map(moe_train.load_model, (run, "from-scratch")):
            assert_same_logits(text_part(ours), text_part(loaded), 1e-4)


CHECKS = "first_loss", "isolation", "trainable", "routing", "resume", "export", "lora"
CHECKS += "steering", "sampling", "grpo", "scratch"
