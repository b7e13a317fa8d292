"""DPC's dynamic mask prompting: which patches an image loses, and what takes their place."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda.classifiers import DpcForImageClassification
from sffda.encoders.base import Inputs
from sffda.methods.activation import grad_cam, patch_similarity, scaled, traced

TILE = 16  # the side, in pixels, of the pattern that the text gives the fill
FILL_NOISE = 0.2  # the deviation that the fill starts with, since the paper warns against a constant one


@dataclass(frozen=True)
class Reading:
    """What the branches make of clean images.

    Attributes:
        labels: The pseudo-labels.
        losses: The branches' mean cross-entropy against them.
        activation: The [B, side, side] mean of the branches' activation maps for those labels, from 0 to 1.
    """

    labels: Tensor
    losses: Tensor
    activation: Tensor


def pseudo_labels(model: DpcForImageClassification, source: Tensor, vision_language: Tensor) -> tuple[Tensor, Tensor]:
    """From the branches' [B, K] logits, their joint labels and the loss of each. It is high where they disagree."""
    labels = model.mix(source, vision_language).argmax(dim=1)
    first, second = (F.cross_entropy(logits, labels, reduction="none") for logits in (source, vision_language))
    return labels, torch.lerp(second, first, float(model.config.source_share))


def read(model: DpcForImageClassification, images: Inputs, pixels: Tensor, anchors: Tensor) -> Reading:
    """One pass through each branch gives both its logits and its map. A branch that is left out takes none."""
    share = model.config.source_share
    vision = model.vision
    maps = []
    training = model.source.training
    source = vision_language = anchors.new_zeros(len(pixels), len(anchors))
    if share > 0:
        model.source.eval()
        hidden, source = traced(model.source_encoder, pixels)
        model.source.train(training)
    with torch.no_grad():
        if share < 1:
            embeddings, patches = vision.encode_with_patches(images)
            vision_language = embeddings @ anchors.T / model.temperature
        labels, losses = pseudo_labels(model, source, vision_language)
        if share < 1:
            cosines = patch_similarity(patches, anchors[labels])
            # SigLIP's are as high on the background as on the object, and once scaled would drown Grad-CAM.
            maps.append(scaled(cosines) if vision.patches_find_objects else cosines)
    if share > 0:
        with torch.enable_grad():
            maps.append(grad_cam(hidden, source, labels))
    side = max(each.shape[-1] for each in maps)
    resized = [F.interpolate(each[:, None], side, mode="bilinear")[:, 0] for each in maps]
    return Reading(labels, losses, scaled(torch.stack(resized).mean(dim=0)))


class LossMixture(nn.Module):
    """Two Gaussians over the images' losses. The first has the lower mean, and stands for the right pseudo-labels."""

    def __init__(self) -> None:
        super().__init__()
        self.components = nn.Buffer(torch.ones(3, 2))  # weights, means and variances

    def fit(self, losses: Tensor) -> None:
        from sklearn.mixture import GaussianMixture  # slow to import

        values = losses.cpu().double().numpy()[:, None]  # MPS has no float64.
        start = {"means_init": [[values.min()], [values.max()]], "init_params": "random", "random_state": 0}
        fitted = GaussianMixture(2, covariance_type="spherical", reg_covar=5e-4, **start).fit(values)
        components = torch.tensor(
            [each.ravel().tolist() for each in (fitted.weights_, fitted.means_, fitted.covariances_)]
        )
        self.components.copy_(components[:, components[1].argsort()])

    def forward(self, losses: Tensor) -> Tensor:
        """The probability that each loss is of the first component."""
        weights, means, variances = self.components
        losses = losses.clamp(means[0], means[1])  # Beyond the means, the wider component would win on both sides.
        scores = weights.log() - variances.log() / 2 - (losses[:, None] - means) ** 2 / (2 * variances)
        return scores.softmax(dim=1)[:, 0].clamp(min=1e-30)  # Rounded to 0, it would not pass a threshold of 0.


def choose_patches(activation: Tensor, trusted: Tensor, share: float) -> Tensor:
    """The masked patches: the least active share ξ of a trusted image's, and the most active of another's."""
    scores = torch.where(trusted[:, None], -activation.flatten(1), activation.flatten(1))
    chosen = scores.topk(round(share * scores.shape[1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True).view_as(activation)


class Fill(nn.Module):
    """The visual prompt: a learned image g, plus a tile that an MLP h makes of the class texts.

    The MLP reads the mean of all classes. The pseudo-label's own text would write the answer into the image.
    """

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.prompt = nn.Parameter(FILL_NOISE * torch.randn(3, size, size))
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 3 * TILE * TILE))

    def forward(self, pixels: Tensor, masks: Tensor, anchors: Tensor) -> Tensor:
        size = pixels.shape[-1]
        tiles = self.mlp(anchors.mean(dim=0)).view(3, TILE, TILE).repeat(1, *[-(-size // TILE)] * 2)
        covered = F.interpolate(masks[:, None].float(), size, mode="nearest") > 0
        return torch.where(covered, self.prompt + tiles[:, :size, :size], pixels)
