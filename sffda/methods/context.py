"""Prompt learning (CoOp, Zhou et al., 2022)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda.classifiers import SffdaForImageClassification
from sffda.errors import UserError
from sffda.fast.towers import FastTextEncoder


class LearnedContext(nn.Module):
    """Class anchors from prompts whose first `tokens` words are learned, the same for all classes.

    The words start as the template's own. Their gradient passes through the whole text tower, whatever is frozen.
    They move in units of `pace` times their own size or, without one, as plain weights.
    """

    def __init__(self, model: SffdaForImageClassification, tokens: int, pace: float | None = 20) -> None:
        super().__init__()
        if not isinstance(model.text, FastTextEncoder):
            raise UserError("Learning a context needs the text tower of a CLIP or SigLIP. Choose another --method.")
        with torch.no_grad():
            self.prompts = model.text.embed(model.tokenize_prompts())
        self.start = model.text.first_word
        _, length, width = self.prompts.hidden.shape
        self.shift = nn.Parameter(torch.zeros(min(tokens, length - self.start), width, device=model.device))
        # SigLIP's word embeddings are many times larger than CLIP's. In this unit, one learning rate suits both.
        size = self.prompts.hidden[:, self.start : self.start + tokens].square().mean().sqrt()
        self.unit = pace * size if pace else 1.0

    def forward(self, model: SffdaForImageClassification) -> Tensor:
        words = self.prompts.hidden
        shift = F.pad(self.unit * self.shift, (0, 0, self.start, words.shape[1] - self.start - len(self.shift)))
        return model.pool_prompts(model.encode_texts(replace(self.prompts, hidden=words + shift)))
