"""Our model, with bits and their runs for tokens."""

from moe_train.models.architectures import RoutedArchitecture


class BitArchitecture(RoutedArchitecture):
    def not_causal(self) -> str:
        return "this is a model of bits"
