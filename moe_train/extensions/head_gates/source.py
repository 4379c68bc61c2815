"""A dense pretrained model as the frozen backbone of new gates."""

import copy
from pathlib import Path

from torch import Tensor

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.extensions.head_gates.model import GRAPH, GraphRecord
from moe_train.extensions.head_gates.sentence_encoder import SentenceEncoder
from moe_train.extensions.head_gates.settings import GATED_FAMILIES
from moe_train.files import anchored
from moe_train.loading.source import ModelSource, SourceView
from moe_train.models.architectures import Frozen
from moe_train.records import LazyTensor


class GatedSource(SourceView):
    """Its config names the backbone and any sentence encoder, which checkpoints leave out."""

    def __init__(self, base: ModelSource, run: Config) -> None:
        super().__init__(base)
        assert base.files is not None
        settings = run.model.connections
        record = GraphRecord(settings=settings, backbone=base.files.frozen())
        if settings.encoder_in_use:
            name = anchored(settings.encoder)
            encoder = SentenceEncoder(name)
            fingerprint = encoder.fingerprint()
            record.encoder = Frozen(name=name, revision=encoder.revision, sha256=fingerprint)
            record.encoder_width = encoder.width
        self.config = copy.deepcopy(base.config)
        self.config.head_graph = record.model_dump(mode="json")

    @staticmethod
    def check_base(base: ModelSource, run: Config) -> None:
        """Refuse a pretrained model that cannot take gates."""
        refusal = f"model.connections.kind=heads cannot take {run.model.pretrained}"
        family = base.config.model_type
        if family not in GATED_FAMILIES:
            families = ", ".join(GATED_FAMILIES)
            raise UserError(f"{refusal}, a {family} model. The families are {families}")
        if base.added:
            raise UserError(f"{refusal}, which has an adapter; give a merged model")

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        return None if name.startswith(GRAPH) else self.base.tensor(name)

    def keep_original(self, folder: Path) -> None:
        """Keep nothing, since gates are not exported."""
