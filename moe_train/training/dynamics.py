"""Saves the learning dynamics. No weight, controller or random state that training uses changes."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from moe_train.checkpoint.dynamics import Index, RouterInfo, write_dynamics
from moe_train.data.packing import Row, documents_in, pack
from moe_train.data.sampler import evenly_spaced
from moe_train.diagnostics.probes import CONNECTIONS, probe, route_key
from moe_train.engines.engine import Engine
from moe_train.models.initial_weights import plain_name, whole_shards
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.models.moe.routed_layer import routing_context
from moe_train.objectives.objective import mean_loss, outcome_of
from moe_train.records import Batch, Shard
from moe_train.routing.context import PATHS
from moe_train.training.counts import count
from moe_train.training.session import Session
from moe_train_kernels.quantization import is_quantized

_MOST_TOKENS = 8192
_FP16_SCALE = 1024.0


def save_dynamics(session: Session) -> None:
    if not session.config.dynamics.enabled or session.signalled:  # a signal leaves no time
        return
    step = session.step
    engine, corpus, length = session.engine, session.corpus, session.config.data.seq_len
    wanted = session.config.dynamics.rows or min(session.batching.rows, _MOST_TOKENS // length)
    batches = {"probe": evenly_spaced(corpus.val.values(), length, wanted)}
    if session.config.dynamics.training_batch:
        batches["train"] = list(map(session.sampler.row, session.sampler.draws(step)))
    stores = {store: name for part in (corpus.train, corpus.val) for name, store in part.items()}
    sources = list(dict.fromkeys([*corpus.val, *corpus.train]))

    shards = {f"weights/{plain_name(s.name)}": s for s in _chosen(session, engine.weights())}
    ids: set[int] = set()
    for label, rows in batches.items():
        tensors = _observed(session, rows, [sources.index(stores[store]) for store, _ in rows])
        ids.update(tensors["ids"].tolist())
        if engine.ranks.is_first:
            shards |= {f"{label}/{shard.name}": shard for shard in whole_shards(tensors.items())}
        shards |= {f"{label}/gradients/{plain_name(s.name)}": s for s in _gradients(session, rows)}
    anatomy = engine.anatomy
    decode = partial(corpus.tokenizer.decode, clean_up_tokenization_spaces=False)
    index = Index(
        step=step,
        sources=sources,
        pieces={token: decode([token]) for token in sorted(ids)},
        routers=dict(_routers(engine)),
        stacks={plain_name(name): anatomy.numbers[place] for name, place in anatomy.stacks.items()},
        selected={
            block: layer.stack.selected_experts.among
            for block, layer in zip(anatomy.numbers, anatomy.layers, strict=True)
            if layer.stack.selected_experts
        },
    )
    write_dynamics(session.folder, index, shards, engine.ranks)


def _observed(session: Session, rows: list[Row], sources: list[int]) -> dict[str, Tensor]:
    """Every rank runs all the rows, so nothing need be gathered."""
    compute = partial(probe, session.engine.model, session.probed)
    parts: dict[str, list[Tensor]] = {}
    done = 0
    for batch, source in _batches(session, rows, sources):
        found = session.observe(compute, batch)
        found["sources"] = torch.full((int(batch.valid.sum()),), source)
        for key, tensor in found.items():
            parts.setdefault(key, []).append(tensor + done if key.endswith("/tokens") else tensor)
        done += len(found["ids"])
    whole = {key: torch.cat(tensors) for key, tensors in parts.items()}
    return {k: v.sum(0) / done if k.startswith(CONNECTIONS) else v for k, v in whole.items()}


def _batches(session: Session, rows: list[Row], sources: list[int]) -> Iterator[tuple[Batch, int]]:
    """With the tokens in order. Each is of one source, since an objective may add sequences."""
    way, length = isolation_of(session.engine.model), session.config.data.seq_len
    size = session.batching.micro_batch_size if way is Isolation.POSITIONS else 1
    for source, run in groupby(zip(sources, rows, strict=True), itemgetter(0)):
        own = [row for _, row in run]
        for start in range(0, len(own), size):
            batch = session.objective.prepare(pack(own[start : start + size], length))
            for part in documents_in(batch) if way is Isolation.SEQUENCES else [batch]:
                yield part, source


def _gradients(session: Session, rows: list[Row]) -> list[Shard]:
    """Of the objective's mean over the rows. The engine takes a step that it does not apply."""
    engine, (ranks, most, *_) = session.engine, session.batching
    trained = engine.anatomy.components.keys() - engine.frozen
    if not any(_is_chosen(session, name) for name in trained):
        return []
    objective, length = session.objective, session.config.data.seq_len
    nothing = rows[0][0], rows[0][0].row_count(length)  # past the end, a row is padding
    own = rows[session.batching.reader(engine.ranks.rank) :: ranks]
    parts = -(-len(rows) // (ranks * most))
    own += [nothing] * (parts * -(-len(rows) // (ranks * parts)) - len(own))
    batches = [pack(own[n::parts], length) for n in range(parts)]
    batches = objective.prepare_apart(engine.model, batches, engine.ranks.max)
    batches = [engine.own_part(batch.to(engine.ranks.device)) for batch in batches]
    terms = count(objective, batches, engine.ranks).terms
    compute = session.autocast()(partial(outcome_of, objective, engine.model))
    scaled = session.config.train.precision == "fp16" and engine.dtype == torch.float32
    scale = _FP16_SCALE if scaled else 1.0
    torch.manual_seed(session.step)  # for any dropout. The next step seeds itself
    with engine.rehearsing():
        for number, batch in enumerate(batches, 1):
            session.watchdog.beat()
            routing = routing_context(engine.anatomy.layers, batch)
            with engine.micro_step(number, len(batches)), routing:
                engine.backward(mean_loss(engine.forward(compute, batch).loss, terms) * scale)
        scale *= engine.gradient_scale
        chosen = _chosen(session, engine.gradients())
        found = [shard._replace(values=shard.values.float() / scale) for shard in chosen]
        engine.step(apply=False)
    return found


def _chosen(session: Session, shards: list[Shard]) -> list[Shard]:
    matrices = (s for s in shards if len(s.shape) > 1 and session.engine.owns(s.name))
    chosen = (shard for shard in matrices if _is_chosen(session, shard.name))
    return [shard for shard in chosen if not is_quantized(shard.values)]


def _is_chosen(session: Session, parameter: str) -> bool:
    return any(parameter.startswith(f"{module}.") for module in session.probed)


def _routers(engine: Engine) -> Iterator[tuple[str, RouterInfo]]:
    for block, layer in zip(engine.anatomy.numbers, engine.anatomy.layers, strict=True):
        for number, (name, router, first) in enumerate(layer.groups):
            info = RouterInfo(layer=block, group=name or None, first=first, experts=router.experts)
            yield route_key(block, number), info
        if layer.path_router:
            paths = list(map(str, layer.path_router.paths.choices))
            info = RouterInfo(layer=block, group=None, experts=len(paths), paths=paths)
            yield route_key(block, PATHS), info
