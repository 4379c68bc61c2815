"""A frozen sentence encoder. It is no part of a model, so no engine shards, casts or saves it."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file, extract_commit_hash

from moe_train.errors import UserError, first_line


class SentenceEncoder:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.revision: str | None = None  # for a hub model, the commit that is loaded
        try:
            if not Path(name).is_dir():
                config = cached_file(name, "config.json", revision=revision)
                self.revision = extract_commit_hash(config, None) or revision
            options = {"revision": self.revision, "trust_remote_code": False}
            self._model, report = AutoModel.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
            )
            self._tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except Exception as error:  # a damaged file can raise anything
            raise UserError(
                f"model.connections.encoder: {name} did not load: {first_line(error)}"
            ) from error
        self._random = set(report["missing_keys"])
        incomplete = any("pooler" not in key for key in self._random)
        if incomplete or self._model.config.is_encoder_decoder:
            raise UserError(
                f"model.connections.encoder: {name} is not a whole encoder; "
                "give a model such as BERT"
            )
        self.width: int = self._model.config.hidden_size

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in self._model.named_parameters():
            if name not in self._random:
                digest.update(tensor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()

    @torch.no_grad()
    def embed(self, ids: Tensor, tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Map `tokenizer`'s ids [R, L] to [R, width], the mean of the encoder's outputs."""
        model = self._model.to(ids.device)
        means = []
        positions = getattr(model.config, "max_position_embeddings", 512)
        longest = min(self._tokenizer.model_max_length, positions)
        for text in tokenizer.batch_decode(ids):  # one by one, so that no row rounds by another
            inputs = self._tokenizer(text, truncation=True, max_length=longest, return_tensors="pt")
            with torch.autocast(ids.device.type, enabled=False):
                means.append(model(**inputs.to(ids.device)).last_hidden_state[0].mean(0))
        return torch.stack(means)
