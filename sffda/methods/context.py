"""Prompt learning (CoOp, Zhou et al., 2022)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda.models import SffdaForImageClassification


class LearnedContext(nn.Module):
    """Class anchors from prompts whose first `tokens` words are learned, the same for all classes.

    The words start as the template's own. Their gradient passes through the whole text tower, whatever is frozen.
    They move in units of `pace` times their own size.
    """

    def __init__(self, model: SffdaForImageClassification, tokens: int, pace: float = 20) -> None:
        super().__init__()
        with torch.no_grad():
            self.prompts = model.text.embed(model.tokenize_prompts())
        self.start, (_, length, width) = model.text.first_word, self.prompts.hidden.shape
        self.shift = nn.Parameter(torch.zeros(min(tokens, length - self.start), width, device=model.device))
        # SigLIP's word embeddings are many times larger than CLIP's. In this unit, one learning rate suits both.
        self.unit = pace * self.prompts.hidden[:, self.start : self.start + tokens].square().mean().sqrt()

    def forward(self, model: SffdaForImageClassification) -> Tensor:
        words = self.prompts.hidden
        shift = F.pad(self.unit * self.shift, (0, 0, self.start, words.shape[1] - self.start - len(self.shift)))
        return model.pool_prompts(model.encode_texts(replace(self.prompts, hidden=words + shift)))
