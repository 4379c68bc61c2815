import json

import pytest

import moe_train
from tests.support.chats import SAYINGS


@pytest.fixture(scope="session")
def chat_run(quick, tmp_path_factory, _private_cache):
    """A run on bytes that knows `SAYINGS` by heart."""
    folder = tmp_path_factory.mktemp("sayings")
    rows = [{"prompt": asked, "completion": said} for asked, said in SAYINGS.items()]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows * 20)))
    (folder / "val.txt").write_text("held out")
    settings = (
        f"data={{train: {folder}/chats.jsonl, val: {folder}/val.txt, seq_len: 96}}",
        "data={tokenizer: bytes, vocab_size: null}",
        "train={steps: 60, batch_size: 4}",
        "optim.lr=0.01",
        "model.hidden_size=32",
        "log.every=60",
    )
    return moe_train.train(None, *quick, *settings, f"run.dir={folder}/run").dir
