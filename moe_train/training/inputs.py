"""Everything that a user may have got wrong, prepared and checked before a model is built."""

from typing import NamedTuple

from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.job import Job
from moe_train.config.schema import Config
from moe_train.config.tree import differences, flatten
from moe_train.data.corpus import Corpus, prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.data.sources import anchor_paths
from moe_train.data.tokenizer import boundary_ids, vocabulary_size
from moe_train.engines.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.models.building import backbone_config
from moe_train.models.routed_lm import RoutedConfig
from moe_train.routing.routers import router_class
from moe_train.training.precision import best_precision
from moe_train.training.schedules import total_steps


class Inputs(NamedTuple):
    corpus: Corpus
    sampler: Sampler
    steps: int
    backbone: RoutedConfig


def prepare_inputs(job: Job, origin: Checkpoint | None = None) -> Inputs:
    """Also settles the config's precision and paths."""
    config, device = job.config, local_device()
    if config.train.precision == "auto":
        config.train.precision = best_precision(device)
    job.deepspeed_settings(on_gpu=device.type == "cuda")  # for its errors, before the slow part
    for pool in config.model.moe.pools():
        router_class(pool.router)  # likewise
    anchor_paths(config.data)
    if config.run.init_from:
        config.run.init_from = str(user_path(config.run.init_from).absolute())
    corpus = prepare_corpus(config.data, origin.tokenizer() if origin else None)
    sampler = Sampler(corpus.train, config.data, job.batching, config.run.seed)
    tokenizer = corpus.tokenizer
    backbone = backbone_config(config, vocabulary_size(tokenizer), boundary_ids(tokenizer))
    return Inputs(corpus, sampler, total_steps(config, sampler.rows), backbone)


def check_agreement(config: Config, corpus: Corpus, ranks: Ranks) -> None:
    """Nodes can differ in their files, their arguments or their Python's builtin corpus."""
    settings = flatten(config.model_dump(mode="json"))
    own = {key: value for key, value in settings.items() if not key.endswith(".path")}
    first, *others = ranks.on_each(lambda: {**own, "the tokens of the data": corpus.fingerprint()})
    for rank, theirs in enumerate(others, 1):
        if keys := differences(first, theirs):
            raise UserError(
                f"ranks 0 and {rank} differ in {', '.join(keys)}; "
                "give every node the same arguments and files"
            )
