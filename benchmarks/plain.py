"""The baselines: what a careful reader of the paper would write on stock transformers. The tests use them too."""

import os
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from transformers import AutoModel, AutoProcessor, pipeline

TEMPLATE = "an image of a {}"


class PlainDSSG(nn.Module):
    """DSSG or DSSG-PAC with the losses of the authors' code, on a stock model and texts padded to full length."""

    def __init__(self, vlm, prompts, pac):
        super().__init__()
        self.vlm, self.prompts, self.pac = vlm, prompts, pac
        width = 2 * getattr(vlm.config, "projection_dim", vlm.config.text_config.hidden_size)
        classifier = nn.Linear(width, len(prompts), bias=False)
        nn.init.normal_(classifier.weight, std=0.001)
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.LayerNorm(width, eps=1e-6), classifier)
        self.head[0].bias.requires_grad_(False)
        for name, parameter in vlm.named_parameters():
            parameter.requires_grad_(name.startswith(("vision_model", "visual_projection", "text_model.encoder")))

    def texts(self, ids):
        return F.normalize(self.vlm.get_text_features(input_ids=ids).pooler_output.float(), dim=1)

    @torch.no_grad()
    def calibrate(self):
        self.prototypes = self.texts(self.prompts)

    def forward(self, pixels, caption_ids, progress):
        images = F.normalize(self.vlm.get_image_features(pixel_values=pixels).pooler_output.float(), dim=1)
        captions = self.texts(caption_ids)
        anchors = self.prototypes if self.pac else self.texts(self.prompts)
        with torch.autocast(pixels.device.type, enabled=False):
            return self.loss(images, captions, anchors, progress)

    def loss(self, images, captions, anchors, progress):
        def gini(probabilities, weights=1.0):
            return (weights * (1 - (probabilities**2 / probabilities.detach().sum(0)).sum(1))).sum()

        pairs, matches = images @ captions.T / 0.07, torch.arange(len(images), device=images.device)
        contrastive = (F.cross_entropy(pairs, matches) + F.cross_entropy(pairs.T, matches)) / 2
        teacher = (self.vlm.logit_scale.exp() * images @ anchors.T).softmax(1)
        logits = self.head(torch.cat([images, captions], dim=1))
        student = logits.softmax(1)
        confidence, labels = teacher.max(1)
        sure = confidence >= 0.9
        self_training = F.cross_entropy(logits[sure], labels[sure]) if sure.any() else 0
        agrees = (-F.kl_div(student.log(), teacher, reduction="none").sum(1)).exp().detach()
        distillation = 0.25 * (gini(student, agrees) + gini((student + teacher.detach()) / 2, 1 - agrees))
        ramp = 2 / (1 + torch.exp(-progress)) - 1
        return 0.5 * contrastive + 0.1 * self_training + 0.5 * ramp * (distillation + 0.025 * gini(teacher))

    def optimizer(self):
        groups = [{"params": self.vlm.parameters(), "lr": 3e-6}, {"params": self.head.parameters(), "lr": 3e-3}]
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=5e-4)


def _pixel_values(processor, files):
    return processor(images=[Image.open(file).convert("RGB") for file in files], return_tensors="pt").pixel_values


@torch.no_grad()
def predict_by_loop(checkpoint, files, classes, device, dtype):
    """A DataLoader, with workers if they feed a GPU, in the precision that we use and with the prompts encoded once."""
    model = AutoModel.from_pretrained(checkpoint, dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(checkpoint)
    prompts = processor(text=[TEMPLATE.format(name) for name in classes], padding="max_length", return_tensors="pt")
    anchors = F.normalize(model.get_text_features(input_ids=prompts.input_ids.to(device)).pooler_output, dim=1)
    on_gpu = {"batch_size": 256, "num_workers": max(os.cpu_count() - 2, 1), "pin_memory": True}
    options = on_gpu if device.type == "cuda" else {"batch_size": 32}
    labels = []
    for pixels in torch.utils.data.DataLoader(files, collate_fn=partial(_pixel_values, processor), **options):
        images = model.get_image_features(pixel_values=pixels.to(device, non_blocking=True).to(dtype)).pooler_output
        labels.append((images @ anchors.T).argmax(dim=1))
    return [classes[label] for label in torch.cat(labels).tolist()]


def load_by_pillow(files):
    """To uint8, as SigLIP's processor resizes."""
    return np.stack([Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC) for file in files])


def openvino_encoder(checkpoint, batch, precision):
    """The image tower, compiled for one batch size."""
    import openvino

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = AutoModel.from_pretrained(checkpoint).vision_model

        def forward(self, pixels):
            return self.tower(pixels).pooler_output

    graph = openvino.convert_model(
        Pooled().eval(), example_input=torch.zeros(2, 3, 224, 224), input=[batch, 3, 224, 224]
    )
    settings = {"INFERENCE_PRECISION_HINT": {"fp32": "f32"}.get(precision, precision)}
    return openvino.compile_model(graph, "CPU", settings | {"INFERENCE_NUM_THREADS": torch.get_num_threads()})


def predict_by_pipeline(checkpoint, files, classes, device):
    classify = pipeline("zero-shot-image-classification", model=str(checkpoint), device=device)
    results = classify([str(file) for file in files], candidate_labels=classes, hypothesis_template=TEMPLATE)
    return [result[0]["label"] for result in results]
