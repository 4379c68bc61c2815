"""Frozen experts that stay beside the GPU: in host memory, or in their files."""

import re
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

import moe_train
from moe_train.errors import UserError
from moe_train.offload import courier
from moe_train.offload.host_weights import HeldForm, HostWeight
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.families import saved
from tests.support.layouts import sampled, train_here
from tests.support.offload import assert_same_bits, job

CASES = [
    *((name, "single", "cpu") for name in ("fp8", "mxfp4", "bf16", "nf4", "unfused", "teacher")),
    *((name, "single", "disk") for name in ("fp8", "mxfp4", "bf16", "nf4")),
    *(("fp8", layout, "cpu") for layout in ("ddp", "zero0", "zero1", "zero2", "zero2+ep2")),
    ("fp8", "zero2+ep2", "disk"),
]


@pytest.mark.parametrize(("name", "layout", "offload"), sampled(CASES, [("bf16", "single", "cpu")]))
def test_offload_changes_no_bit(name, layout, offload, tuning):
    def run(offload):
        overrides = *tuning, *job(name), GROUPED, f"model.offload={offload}", f"run.dir={offload}"
        return on_gpus(1 if layout == "single" else 2, train_here, layout, None, *overrides)[0]

    assert_same_bits(run(offload), run("none"))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model of five layers, and the bytes of one layer's experts."""
    config = transformers.AutoConfig.from_pretrained(saved("mixtral"), num_hidden_layers=5)
    folder = tmp_path_factory.mktemp("deep")
    model = transformers.MixtralForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    moe_train.load_tokenizer(saved("mixtral")).save_pretrained(folder)
    return folder, sum(stack.nbytes for stack in model.model.layers[0].mlp.experts.parameters())


@pytest.mark.parametrize("offload", sampled([("cpu",), ("disk",)], [("cpu",)]))
def test_a_step_holds_two_layers_of_experts_and_never_waits_for_them(offload, deep, tuning):
    folder, layer_bytes = deep
    lora = "train.lora={rank: 1, alpha: 1}"  # so that no scaled copies of the factors count
    short = "train={steps: 4, batch_size: 2}", lora, "data.val_max_bytes=100"
    overrides = *tuning, f"model.pretrained={folder}", *short, GROUPED
    held, lent = (
        on_gpu(recorded_run, "single", None, *overrides, f"model.offload={each}", f"run.dir={each}")
        for each in ("none", offload)
    )
    flags = 512  # the allocator's unit, for an op's list of its busy experts
    assert held.peak - lent.peak >= (5 - 2) * layer_bytes - flags
    assert re.search(rf"offload +{offload}: ", lent.output)
    assert not [wait for wait in lent.step.waits if wait.in_pass]


def _experts_sent_for_one_token(folder, offload):
    model = moe_train.load_model(folder, "cuda", offload=offload)
    busy = []
    for block in model.model.layers:
        block.mlp.experts.register_forward_hook(
            lambda _, inputs, __: busy.append(sorted(inputs[1].cpu().flatten().tolist()))
        )
    deliver = courier.Courier._deliver
    with patch.object(courier.Courier, "_deliver", autospec=True, side_effect=deliver) as spy:
        logits = model(torch.tensor([[7]]).cuda()).logits
    expected = moe_train.load_model(folder, "cuda")(torch.tensor([[7]]).cuda()).logits
    return [call.args[2] for call in spy.call_args_list], busy, logits.equal(expected)


@pytest.mark.parametrize("offload", sampled([("cpu",), ("disk",)], [("disk",)]))
def test_one_token_brings_over_only_its_experts(offload, deep):
    sent, busy, is_same = on_gpu(_experts_sent_for_one_token, deep[0], offload)
    assert sent == busy
    assert is_same


def _page_locked_files(*overrides):
    """Return the inode of each file that has been page-locked."""
    inodes = []
    register = torch.cuda.cudart().cudaHostRegister

    def noting(address, *others):
        maps = Path("/proc/self/maps").read_text()
        inodes.append(re.search(rf"^{address:x}-\S+ \S+ \S+ \S+ (\d+)", maps, re.M)[1])
        return register(address, *others)

    with patch.object(torch.cuda.cudart(), "cudaHostRegister", noting):
        train_here("ddp", None, *overrides)
    return inodes


@pytest.mark.matrix
def test_a_machines_ranks_share_one_copy(tuning):
    overrides = *tuning, *job("fp8"), GROUPED, "model.offload=cpu"
    first, second = on_gpus(2, _page_locked_files, *overrides)
    assert len(first) == 1
    assert first == second


def _refusal(*overrides):
    with pytest.raises(UserError) as refusal:
        moe_train.train(None, *overrides)
    return str(refusal.value)


def test_a_model_without_frozen_experts_is_refused(tuning):
    dense = f"model.pretrained={saved('llama')}", "train.lora.rank=2", "model.offload=cpu"
    assert "is for frozen experts" in on_gpu(_refusal, *tuning, *dense)


class _Streams:
    """Streams whose work is put off, and then done in the worst order that their events allow."""

    def __init__(self, favours_copies):
        self._compute = _Stream(self)
        self._streams = [self._compute]
        self._favours_copies = favours_copies
        self._local = threading.local()
        self.lock = threading.RLock()

    def current(self, *_):
        return getattr(self._local, "stream", self._compute)

    def new(self, *_):
        self._streams.insert(0 if self._favours_copies else 1, stream := _Stream(self))
        return stream

    @contextmanager
    def using(self, stream):
        self._local.stream = stream
        yield
        del self._local.stream

    def run(self, until=lambda: False):
        with self.lock:
            while not until() and any(stream.advance() for stream in self._streams):
                pass

    def installed(self):
        copy = torch.Tensor.copy_

        def put_off(target, source, non_blocking=False):
            if non_blocking:
                self.current().put(lambda: copy(target, source))
                return target
            return copy(target, source)

        stack = ExitStack()
        cuda = {"Stream": self.new, "current_stream": self.current, "stream": self.using}
        stack.enter_context(patch.multiple(torch.cuda, **cuda, Event=lambda **_: _Event(self)))
        stack.enter_context(patch.multiple(torch.Tensor, copy_=put_off, record_stream=lambda *_: 0))
        return stack


class _Stream:
    def __init__(self, streams):
        self._streams = streams
        self._queue = deque()

    def put(self, work=lambda: None, once=lambda: True):
        with self._streams.lock:
            self._queue.append((work, once))

    def advance(self):
        if not (self._queue and self._queue[0][1]()):
            return False
        self._queue.popleft()[0]()
        return True

    def record_event(self):
        event = _Event(self._streams)
        event.record(self)
        return event

    def wait_event(self, event):
        self.put(once=event.reached.is_set)


class _Event:
    def __init__(self, streams):
        self._streams = streams
        self.reached = threading.Event()
        self.reached.set()

    def record(self, stream=None):
        self.reached = threading.Event()
        (stream or self._streams.current()).put(self.reached.set)

    def synchronize(self):
        self._streams.run(until=self.reached.is_set)


def _misread_layers(from_files, favours_copies):
    """Borrow five layers forward and backward, and return those whose ops saw other bytes."""
    form = HeldForm((4, 2, 8), torch.float32, None)
    stacks = torch.randn(5, *form.shape)
    layers = [{"stack": HostWeight(form, stack)} for stack in stacks]
    order = [0, 1, 2, 3, 4, 4, 3, 2, 1, 0, 0, 1, 2]
    seen = []
    streams = _Streams(favours_copies)
    with streams.installed(), patch.object(courier, "_STAGING_BYTES", 64):
        carrier = courier.Courier(layers, torch.device("cuda", 0), from_files)
        for turn, number in enumerate(order):
            with (
                patch.object(courier.ModuleTracker, "is_bw", 5 <= turn < 10),
                carrier.lending(number, "stack", None, 0) as rows,
            ):
                streams.current().put(lambda rows=rows: seen.append(rows.cpu()))
        carrier._thread.shutdown()
        streams.run()
    return [
        number for number, rows in zip(order, seen, strict=True) if not rows.equal(stacks[number])
    ]


def _misread_in_any_order():
    return [_misread_layers(files, copies) for files in (False, True) for copies in (False, True)]


def test_events_order_the_copies_however_the_streams_run():
    assert on_gpu(_misread_in_any_order) == [[]] * 4
