"""Which fits a run makes, and what it does about its checks. Nothing here sees a label."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import datasets
import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.analysis import checks
from sffda.analysis.predictions import Embeddings, Predictions, head_logits, predict_heads
from sffda.analysis.verdict import Verdict, judge
from sffda.errors import CollapseError, UserError
from sffda.methods import METHODS
from sffda.methods.base import Method
from sffda.methods.graph_mixture import Solution, solve
from sffda.methods.guided import GuidedDSSG
from sffda.methods.linear_head import fit_linear_head
from sffda.models import SffdaForImageClassification
from sffda.settings import Settings
from sffda.training.encoding import embed_captions
from sffda.training.streams import ImageStream
from sffda.training.trainer import Trainer

log = logging.getLogger(__name__)

CAPTION_WEIGHT = 0.35  # the captions' largest share of the solver's teacher


@dataclass
class Outcome:
    """What was fitted, why, and what each head predicts. The last head knows the most."""

    method: str
    heads: dict[str, Predictions]
    verdict: Verdict = "unchanged"
    reasons: list[str] = field(default_factory=list)
    losses: list[dict[str, float]] = field(default_factory=list)


def may_train(settings: Settings, captions: int) -> bool:
    """Whether the run may change the towers, given the number of captions that it has."""
    method = settings.run.method
    if method in METHODS and captions < 2:
        raise UserError(f"The method {method} needs captions. Give them with --captions FILE, or leave out --method.")
    return method in METHODS or (method == "auto" and captions >= 2)


def check_classes(model: SffdaForImageClassification) -> None:
    names, pairs = model.class_names, checks.similar_classes(model.prototypes)
    same = [
        f"{names[first]!r} and {names[second]!r}" for cosine, first, second in pairs if cosine >= checks.SAME_COSINE
    ]
    if same:
        raise UserError(
            f"The text encoder cannot tell apart {'; '.join(same[:5])}. "
            "Reword them in plain English, in a --classes JSON file from label to wording."
        )
    for _, first, second in pairs[:10]:
        log.warning("The text encoder can hardly tell %r from %r. Consider rewording one.", names[first], names[second])


class Policy:
    """Adapts `model` in place. `images` are the dataset's embeddings under `original`, its untouched copy."""

    def __init__(
        self,
        model: SffdaForImageClassification,
        original: SffdaForImageClassification,
        dataset: datasets.Dataset,
        images: Tensor,
        settings: Settings,
        shares: Tensor | None,
    ) -> None:
        self.model, self.original, self.dataset, self.settings, self.shares = model, original, dataset, settings, shares
        self.embeddings = Embeddings(images)
        self.zero_shot = head_logits(model, self.embeddings)["image-only"]
        self.zero_shot_weight = (model.prototypes / model.temperature).cpu()
        self.outcome = Outcome(
            settings.run.method, {"zero-shot": Predictions.from_logits(self.zero_shot, "image-only")}
        )

    def fit(self) -> Outcome:
        method, heads = self.settings.run.method, self.outcome.heads
        if method == "zero-shot":
            heads |= predict_heads(self.model, self.embeddings)
            return self.outcome
        if method in METHODS:
            solution = solve(self.embeddings.images, self.zero_shot)  # It judges the result and takes no part in it.
            self._train(METHODS[method].build(**self.settings.method), self.dataset, solution)
            self._check_student(solution)
            heads |= predict_heads(self.model, self.embeddings)
        else:
            solution = self._solve_and_train(use_captions=method == "auto")
            heads |= predict_heads(self.model, self.embeddings)
            heads["transductive"] = Predictions.from_logits(solution.logits, "transductive")
        first, *_, last = heads.values()
        self.outcome.verdict = judge(first.labels, last.labels, solution.logits.exp(), solution.groups)
        return self.outcome

    def _solve_and_train(self, use_captions: bool) -> Solution:
        self.outcome.method = "graph-mixture"
        captions, rows = self._good_captions() if use_captions else (None, [])
        teacher = self.zero_shot if captions is None else self._with_captions(captions, rows)
        solution = solve(self.embeddings.images, teacher, self.shares)
        self._explain(solution)
        if rows:
            self._train_guided(rows, solution)
        weight, bias = fit_linear_head(self.embeddings.images, solution.logits, self.zero_shot_weight)
        self.model.image_head.set(weight * self.model.temperature.cpu(), self.model.temperature, bias)
        return solution

    def _train_guided(self, rows: list[int], solution: Solution) -> None:
        def guided(some: Sequence[int]) -> Method:
            return GuidedDSSG(solution.logits[list(some)], self.zero_shot[list(some)], **self.settings.method)

        try:
            self._train(guided(rows), self.dataset.select(rows), solution)
        except CollapseError as error:
            self.model.load_state_dict(self.original.state_dict())
            self.model.config.has_student = False
            self._say(f"{error} The model keeps the backbone's towers.")
            return
        self.outcome.method = "dssg-pac+graph-mixture"
        captioned, args = self.embeddings.captioned, self.settings.training.resolved()
        if args.head_epochs and len(rows) < len(captioned):
            # In use the student will meet bad captions too, so it has to learn how far to believe one.
            Trainer(self.model, guided(captioned), args, train_dataset=self.dataset).finish()
        self._check_student(solution)

    def _good_captions(self) -> tuple[Tensor | None, list[int]]:
        captions, rows = embed_captions(self.model, self.dataset["caption"][:])
        if captions is None:
            self._say("Chose graph-mixture, because there are no captions.")
            return None, []
        fit = checks.caption_fit(self.embeddings.images[rows], captions)
        good = checks.good_captions(fit)
        measure = f"their fit is {fit.mean():.2f}, where chance gives 0.5"
        if good.sum() < 2:
            self._say(f"Chose graph-mixture. The captions do not clearly describe their images: {measure}.")
            return None, []
        self._say(f"Chose DSSG-PAC, guided by graph-mixture, on {good.sum():,} of {len(rows):,} captions: {measure}.")
        return captions[good], torch.tensor(rows)[good].tolist()

    def _with_captions(self, captions: Tensor, rows: list[int]) -> Tensor:
        """The zero-shot logits, mixed with the captions' own as far as the two speak of the same thing."""
        teacher = self.zero_shot - self.zero_shot.mean(dim=1, keepdim=True)
        seen, read = teacher[rows], captions @ self.zero_shot_weight.T
        read = read - read.mean(dim=1, keepdim=True)
        correlation = F.cosine_similarity(
            (seen - seen.mean(dim=0)).flatten(), (read - read.mean(dim=0)).flatten(), dim=0
        )
        teacher[rows] = seen.lerp(read * seen.std() / read.std(), CAPTION_WEIGHT * (2 * correlation).clamp(0, 1))
        return teacher

    def _explain(self, solution: Solution) -> None:
        if self.shares is not None:
            self._say("The class prior that you gave guided the class sizes.")
        elif solution.completeness >= 0.5:
            self._say("All classes seem to be present, so each was given its own cluster of images.")
        else:
            self._say("Some classes may be rare or absent, so labels followed close neighbours and none was forced.")
        if repeats := len(solution.groups) - 1 - int(solution.groups.max()):
            self._say(f"{repeats:,} near-duplicates took the answer of the image that they repeat.")

    def _train(self, method: Method, dataset: datasets.Dataset, solution: Solution) -> None:
        losses = Trainer(self.model, method, self.settings.training, train_dataset=dataset).train()
        images = ImageStream(self.model, self.dataset).embeddings()
        tuned = Embeddings(images, *embed_captions(self.model, self.dataset["caption"][:]))
        if fault := self._collapse(head_logits(self.model, tuned)["image-only"], solution):
            raise CollapseError(f"Training collapsed: {fault}. Lower --learning-rate or --epochs.")
        self.embeddings, self.outcome.losses = tuned, losses

    def _check_student(self, solution: Solution) -> None:
        logits = head_logits(self.model, self.embeddings).get("student")
        if logits is not None and (fault := self._collapse(logits, solution)):
            self.model.config.has_student = False
            self._say(f"The student head was left out: {fault}. It may need more --head-epochs.")

    def _collapse(self, logits: Tensor, solution: Solution) -> str | None:
        return checks.collapse(logits, [self.zero_shot.argmax(dim=1), solution.logits.argmax(dim=1)])

    def _say(self, reason: str) -> None:
        self.outcome.reasons.append(reason)
