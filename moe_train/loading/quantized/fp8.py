"""FP8 with a scale for each block, as DeepSeek has it, or each matrix. Experts may be in FP4."""

import math
from typing import Any

from transformers import FineGrainedFP8Config
from transformers.quantizers.quantizers_utils import should_convert_module

from moe_train.checkpoint.tensor_files import StoredTensor
from moe_train.loading.quantized.method import Headers, QuantMethod, kind_of_scales, uncovered
from moe_train.loading.quantized.packed import Packed
from moe_train_kernels.formats import MXFP4, Format

_CODES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "I8": "e2m1"}
_OF_ACTIVATIONS = ("activation_scale", "qscale_act", "input_scale", "output_scale")
_USUAL_BLOCK = 128, 128


class Fp8(QuantMethod):
    def __init__(self, settings: dict[str, Any], precision: str) -> None:
        super().__init__(settings, precision)
        self._settings = settings
        checked = FineGrainedFP8Config(weight_block_size=settings.get("weight_block_size"))
        self._stated_block = checked.weight_block_size

    def find(self, headers: Headers) -> dict[str, Packed]:
        return {
            key: self._packed(headers, key)
            for key, stored in headers.items()
            if stored.dtype in _CODES or f"{key}_scale_inv" in headers
        }

    def _packed(self, headers: Headers, key: str) -> Packed:
        codes = headers[key]
        module = key.removesuffix(".weight")
        names = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"
        if (scales := next((headers[name] for name in names if name in headers), None)) is None:
            raise ValueError(f"{names[0]} is missing")
        if codes.dtype not in _CODES or len(codes.shape) < 2:
            raise ValueError(f"{key} has scales, but is no matrix of 8-bit codes")
        kind = _CODES[codes.dtype]
        size = [*codes.shape[:-1], codes.shape[-1] * (2 if kind == MXFP4.codes else 1)]
        rows, columns = self._block(codes, size, scales)
        format = self._format(kind, kind_of_scales(scales), columns)
        unused = [f"{key}_activation_scale", *(f"{module}.{end}" for end in _OF_ACTIVATIONS)]
        extras = [name for name in unused if name in headers]
        return Packed(format, size, codes, scales, rows_per_scale=rows, extras=extras)

    def _block(self, codes: StoredTensor, size: list[int], scales: StoredTensor) -> tuple[int, int]:
        """Return the rows and columns that share a scale. Only the stated block may be cut short.

        No columns stand for all of them, as in a `Format`.
        """
        *stack, height, width = size
        if scales.shape in ([], [1], stack):
            return height, 0
        rows, columns = self._stated_block or _USUAL_BLOCK
        if scales.shape == [*stack, math.ceil(height / rows), math.ceil(width / columns)]:
            return rows, columns
        if len(scales.shape) == len(size) and scales.shape[:-2] == stack and scales.numel:
            down, across = scales.shape[-2:]
            if not (height % down or width % across):
                return height // down, width // across if across > 1 else 0
        raise uncovered(codes, size, scales)

    def _format(self, codes: str, scales: str, group: int) -> Format:
        is_exact = scales == "e8m0"  # in bf16 too, so there is nothing to round
        return Format(codes, scales, group, rounding="fp32" if is_exact else self.precision)

    def stated_format(self, module: str, is_expert: bool) -> Format | None:
        settings = self._settings
        skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
        if not should_convert_module(module, skipped):
            return None
        has_fp4 = settings.get("expert_dtype") == "fp4"
        if has_fp4 and is_expert:
            return MXFP4
        scales = "e8m0" if has_fp4 or self.name == "mxfp8" else "fp32"
        return self._format("e4m3", scales, self._stated_block[1] if self._stated_block else 0)
