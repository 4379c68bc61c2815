"""Which pages `disk` reads on a CPU, and which it keeps."""

import errno
import mmap
import re
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import transformers

from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from moe_train.loading.placement import Placement
from moe_train.mapped_files import FileRange, file_ranges
from moe_train.offload import lender
from tests.support.families import SIZES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

LAYERS = 4
EXPERTS = 8
EXPERT_BYTES = 3 * 64 * 512 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": LAYERS}
    config = transformers.MixtralConfig(**SIZES | sizes, num_local_experts=EXPERTS)
    folder = tmp_path_factory.mktemp("paged")
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    return folder


class Watched:
    """A model on the disk, with a log of the experts that are fetched and that are computed."""

    def __init__(self, folder, monkeypatch):
        self.log = []
        source = open_source(folder)
        self._middles = {}  # an address in each expert, by layer and number
        for layer in range(LAYERS):
            stack = source.mapped(f"model.layers.{layer}.mlp.experts.down_proj")
            for expert, (matrix,) in enumerate(stack.pieces):
                self._middles[layer, expert] = matrix.data_ptr() + matrix.nbytes // 2
        [self._file] = {pages.file for pages in file_ranges([matrix])}
        monkeypatch.setattr(lender, "start_readers", lambda: self)
        self.model = materialize(source, placement=Placement(offload="disk"), packed=False)
        for layer, block in enumerate(self.model.model.layers):
            block.mlp.experts.register_forward_hook(self._noting(layer))

    def submit(self, read, ranges):
        """Read at once, in place of the threads."""
        for (layer, expert), address in self._middles.items():
            if any(0 <= address - pages.address < pages.size for pages in ranges):
                self.log.append(("fetched", layer, expert))
        done = Future()
        done.set_result(read(ranges))
        return done

    def _noting(self, layer):
        def note(_, inputs, __):
            self.log += [("computed", layer, expert) for expert in inputs[1].unique().tolist()]

        return note

    def experts(self, event):
        return [(layer, expert) for each, layer, expert in self.log if each == event]

    def resident_bytes(self):
        maps = Path("/proc/self/smaps").read_text()
        found = re.search(rf"^{self._file.address:x}-.*?^Rss: +(\d+)", maps, re.M | re.S)
        return 1024 * int(found[1])


@pytest.fixture
def watched(folder, monkeypatch):
    return Watched(folder, monkeypatch)


def test_one_token_reads_only_its_experts_even_after_a_long_prompt(watched):
    with torch.no_grad():
        watched.model(torch.arange(64)[None])
        watched.log.clear()
        watched.model(torch.tensor([[7]]))
    assert len(watched.experts("computed")) == 2 * LAYERS
    assert watched.experts("fetched") == watched.experts("computed")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_next_layer_is_fetched_during_this_one_each_way(watched, is_checkpointed):
    model = watched.model
    if is_checkpointed:
        model.activation_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    embedded = torch.randn(4, 64, 64, requires_grad=True)
    reached = {}  # the last layer that was fetched, by the layer whose attention is in backward

    def note(layer):
        return lambda *_: reached.update({layer: watched.experts("fetched")[-1:]})

    for layer, block in enumerate(model.model.layers):
        block.self_attn.o_proj.register_full_backward_hook(note(layer))
    loss = model.train()(inputs_embeds=embedded, use_cache=False).logits.sum()

    order = [(event, layer) for event, layer, _ in watched.log]
    for layer in range(LAYERS - 1):
        assert order.index(("fetched", layer + 1)) < order.index(("computed", layer))
    loss.backward()
    assert [reached[layer][0][0] for layer in (2, 1)] == [1, 0]


def test_no_more_than_two_layers_are_resident(watched):
    resident = []
    for block in watched.model.model.layers:
        block.register_forward_hook(lambda *_: resident.append(watched.resident_bytes()))
    torch.manual_seed(0)
    with torch.no_grad():
        watched.model(inputs_embeds=torch.randn(4, 64, 64))
    # The kernel may map up to 2 MB around a page that is asked for, which is 0.7 of a layer.
    assert 1.5 < max(resident) / (EXPERTS * EXPERT_BYTES) < 3.5


def test_the_embedding_is_let_go_after_a_lookup(watched):
    embedding = watched.model.get_input_embeddings()
    embedding(torch.arange(len(embedding.weight)))
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        middle = embedding.weight.data_ptr() + embedding.weight.nbytes // 2
        pagemap.seek(8 * (middle // mmap.PAGESIZE))
        is_present = int.from_bytes(pagemap.read(8), sys.byteorder) >> 63
    assert not is_present


def test_a_kernel_that_cannot_populate_is_asked_to_read_ahead(watched, monkeypatch):
    advise = FileRange.advise
    asked = []

    def as_an_old_kernel(pages, advice):
        if advice not in (mmap.MADV_WILLNEED, mmap.MADV_DONTNEED):
            raise OSError(errno.EINVAL, "Invalid argument")
        asked.append(pages.size * (advice == mmap.MADV_WILLNEED))
        advise(pages, advice)

    monkeypatch.setattr(FileRange, "advise", as_an_old_kernel)
    with torch.no_grad():
        watched.model(torch.tensor([[7]]))
    assert sum(asked) >= 2 * LAYERS * EXPERT_BYTES
