"""Our model, with the columns of events for its inputs and outputs."""

import torch
from torch import Tensor

from moe_train.extensions.events.schema import FIRST_LABEL
from moe_train.models.architectures import RoutedArchitecture
from moe_train.models.hf.export_forms import ExportForm


class EventArchitecture(RoutedArchitecture):
    learns_new_tokens = False

    def not_causal(self) -> str:
        return "this is a model of events"

    def export_form(self, biased: bool) -> ExportForm:
        return ExportForm(self.backbone, self.backbone, "columns of events")

    def random_inputs(self, shape: tuple[int, int], draw: torch.Generator) -> dict[str, Tensor]:
        columns = self.backbone.events["inputs"]
        # Every column has the codes below this one.
        codes = torch.randint(FIRST_LABEL, (*shape, columns), generator=draw)
        return {"events": codes.float()}
