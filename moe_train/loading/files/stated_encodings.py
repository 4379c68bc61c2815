"""Tells from config.json alone how a model's weights are quantised, for a plan."""

from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.models.components import HIDDEN, dissect
from moe_train.models.finetune.narrow_weights import narrowable
from moe_train_kernels.formats import Encoding


def stated_encodings(weights: WeightFiles, model: PreTrainedModel) -> dict[str, Encoding]:
    """Return the encodings that the matrices within an empty model's blocks should have.

    The settings name modules as the files do. A stack goes by the keys of its first expert.
    """
    components = dissect(model).components
    matrices = {
        name: each for name, each in narrowable(model).items() if components[name] in HIDDEN
    }
    samples = {name: each[:1] if each.ndim == 3 else each for name, each in matrices.items()}
    conversions = Conversions(model, revert_weight_conversion(model, samples))
    encodings = {}
    for name, matrix in matrices.items():
        key, *_ = conversions.keys_of(name) or [name]
        if encoding := weights.stated_encoding(key, matrix.shape, is_expert=matrix.ndim == 3):
            encodings[name] = encoding
    return encodings
