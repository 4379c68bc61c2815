"""MXFP4 as gpt-oss publishes it: a layer's experts in one tensor of codes and one of scales."""

from moe_train.loading.quantized.method import Headers, QuantMethod, required, uncovered
from moe_train.loading.quantized.packed import Packed
from moe_train_kernels.formats import MXFP4, Format


class Mxfp4(QuantMethod):
    is_flipped = True

    def find(self, headers: Headers) -> dict[str, Packed]:
        keys = [key.removesuffix("_blocks") for key in headers if key.endswith("_blocks")]
        return {key: self._packed(headers, key) for key in keys}

    def _packed(self, headers: Headers, key: str) -> Packed:
        codes = headers[f"{key}_blocks"]
        scales = required(headers, f"{key}_scales")
        if len(scales.shape) != 3 or codes.shape != [*scales.shape, MXFP4.group // MXFP4.per_byte]:
            raise uncovered(codes, codes.shape, scales)
        for part in (codes, scales):
            if part.torch_dtype.itemsize != 1:
                raise ValueError(f"{part.key} is in {part.dtype}, and not in bytes")
        experts, outputs, groups = scales.shape
        size = [experts, outputs, groups * MXFP4.group]
        return Packed(MXFP4, size, codes, scales, is_flipped=self.is_flipped)

    def stated_format(self, module: str, is_expert: bool) -> Format | None:
        return MXFP4 if is_expert else None
