"""A source classifier and a frozen vision-language model teach each other, on images with masked patches."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda.classifiers import DpcForImageClassification
from sffda.config.dpc import DPCConfig
from sffda.encoders.base import Encoder
from sffda.errors import UserError
from sffda.fast.towers import ClipText
from sffda.losses import diversity_loss
from sffda.methods.base import Batch, Method
from sffda.methods.context import LearnedContext
from sffda.methods.dpc.masking import Fill, LossMixture, choose_patches, pseudo_labels, read

SOURCE_SHARES = {"both": 0.5, "source": 1.0, "vision-language": 0.0}
SIGLIP_CONTEXT_PACE = 8  # A faster context learns the pseudo-labels' mistakes, and falls below zero-shot.
MARGINAL_IMAGES_PER_CLASS = 10  # how far back the running mean of the predictions reaches


class DPC(Method):
    """The objective of Eq. 9. The keywords are the fields of `DPCConfig`.

    From "Towards Dynamic-Prompting Collaboration for Source-Free Domain Adaptation" (IJCAI 2024).
    """

    Config = DPCConfig
    config: DPCConfig
    model: DpcForImageClassification
    needs_captions = False
    needs_pixels = True

    def attach(self, model: Any) -> None:
        if not isinstance(model, DpcForImageClassification):
            raise UserError("DPC needs a source classifier. Give one with --source-model.")
        super().attach(model)
        model.config.source_share = SOURCE_SHARES[self.config.branches]
        pace = None if isinstance(model.text, ClipText) else SIGLIP_CONTEXT_PACE  # CLIP's learns as in CoCoOp.
        self.context = LearnedContext(model, self.config.context_tokens, pace)
        self.fill = Fill(model.config.image_size, model.prototypes.shape[1])
        self.mixture = LossMixture()
        self.marginal = nn.Buffer(torch.zeros(len(model.prototypes)))

    def prepare(self, images: int) -> None:
        self.last_losses = nn.Buffer(torch.zeros(images))

    def head_parameters(self) -> list[nn.Parameter]:
        context = self.context.parameters() if self.config.branches != "source" else ()
        last_layers = nn.ModuleList(layer for each in self.model.trained_encoders for layer in each.exit).parameters()
        return [*context, *last_layers, *(self.fill.parameters() if self.config.mask_share else ())]

    @torch.no_grad()
    def before_epoch(self, epoch: int, embed: Callable[[Encoder], Tensor]) -> None:
        """Fit the mixture. After the first epoch it has the losses that the steps saw, and needs no pass of its own."""
        model = self.model
        if epoch == 0:
            branches = embed(model.source_encoder), model.image_head(embed(model.vision))
            self.last_losses.copy_(pseudo_labels(model, *branches)[1])
            self.marginal.copy_(model.mix(*branches).exp().mean(dim=0))
        if self.config.mask_share:
            self.mixture.fit(self.last_losses)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        model = self.model
        labels = None
        assert batch.pixels is not None
        inputs = {"source": batch.pixels, "vision-language": batch.images}
        anchors = model.prototypes if config.branches == "source" else self.context(model)
        if config.mask_share:
            masked, labels = self._prompt(batch, batch.pixels, anchors)
            inputs |= {branch: masked for branch in inputs if config.masked_branches in (branch, "both")}

        logits = {}
        if config.branches != "vision-language":
            logits["source"] = batch.gather(model.source_encoder.encode(inputs["source"]))
        if config.branches != "source":
            embeddings = batch.gather(model.encode_images(inputs["vision-language"]))
            logits["vision_language"] = embeddings @ anchors.T / model.temperature
        first, *others = logits.values()
        together = model.mix(first, *others or [first])
        labels = together.argmax(dim=1) if labels is None else labels  # Without masks, this was the clean pass.
        self.observed["pseudo_labels"] = labels

        weights = {"source": 1.0, "vision_language": config.vision_language_weight}
        terms = {name: weights[name] * F.cross_entropy(values, labels) for name, values in logits.items()}
        return terms | {"diversity": config.diversity_weight * diversity_loss(together, self._track_marginal(together))}

    @torch.no_grad()
    def finalize(self) -> None:
        self.model.use_anchors(self.context(self.model))

    @torch.no_grad()
    def _track_marginal(self, logits: Tensor) -> Tensor:
        """The set's mean prediction. A batch's own is noise: it may have fewer images than there are classes."""
        images, classes = logits.shape
        share = min(images / (MARGINAL_IMAGES_PER_CLASS * classes), 1)
        return self.marginal.lerp_(logits.softmax(dim=1).mean(dim=0), share)

    def _prompt(self, batch: Batch, pixels: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The share's images with their masked patches filled, and the whole batch's pseudo-labels."""
        reading = read(self.model, batch.images, pixels, anchors.detach())
        trusted = self.mixture(reading.losses) > self.config.trust_threshold
        self.last_losses[batch.rows] = batch.gather(reading.losses)
        self.observed["trusted_share"] = batch.gather(trusted.float()).mean()
        masks = choose_patches(reading.activation, trusted, self.config.mask_share)
        return self.fill(pixels, masks, anchors), batch.gather(reading.labels)
