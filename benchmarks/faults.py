"""Plants a collapse and a bad batch in runs of `tiny`. Run it as `python -m benchmarks.faults`."""

import moe_train
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from tests.support.rigging import collapsing, planted

SETTINGS = "tiny", "train.steps=300", "log.mlflow=false", "log.diag_steps=0"
FAULT_STEP = 150

if __name__ == "__main__":
    config = moe_train.load_config(*SETTINGS)
    batching = Batching(1, config.train.batch_size, 1)
    sampler = Sampler(prepare_corpus(config.data).train, config.data, batching, config.data_seed)
    runs = {"clean": moe_train.train(*SETTINGS, "run.dir=runs/clean")}
    with collapsing(layer=2, from_step=FAULT_STEP):
        runs["collapsed"] = moe_train.train(*SETTINGS, "run.dir=runs/collapsed")
    with planted({row for source, row in sampler.places(FAULT_STEP, FAULT_STEP) if source == 0}):
        runs["planted"] = moe_train.train(
            *SETTINGS, "run.dir=runs/planted", "recovery.max_rollbacks=2"
        )
    for name, run in runs.items():
        print(f"{name}: validation loss {run.metrics['val/loss']:.4f}")
