"""The two classifiers on top of the towers' embeddings."""

import torch
from torch import Tensor, nn


class ImageHead(nn.Module):
    """The image-only head: logits = features · weight / temperature + bias. It is set, never trained."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(classes, width))
        self.bias = nn.Buffer(torch.zeros(classes))
        self.temperature = nn.Buffer(torch.ones(()))

    @torch.no_grad()
    def set(self, weight: Tensor, temperature: Tensor | float, bias: Tensor | float = 0.0) -> None:
        self.weight.copy_(weight)
        self.temperature.copy_(torch.as_tensor(temperature))
        self.bias.copy_(torch.as_tensor(bias))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.float().T / self.temperature.float() + self.bias.float()


class StudentHead(nn.Module):
    """The student h of Eq. 7, on the joined [B, d] embeddings of images and their captions."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(2 * width)
        self.layer_norm = nn.LayerNorm(2 * width, eps=1e-6)
        self.linear = nn.Linear(2 * width, classes, bias=False)

    def reset_parameters(self) -> None:
        self.batch_norm.reset_parameters()
        self.layer_norm.reset_parameters()
        nn.init.normal_(self.linear.weight, std=0.001)

    def forward(self, images: Tensor, captions: Tensor) -> Tensor:
        joined = torch.cat([images, captions], dim=1).to(self.linear.weight.dtype)
        return self.linear(self.layer_norm(self.batch_norm(joined))).float()
