from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sffda.features.table import Features
from sffda.solvers import neighbours
from sffda.solvers.captions import caption_logits
from sffda.solvers.graph_mixture import match_names
from sffda.solvers.linear_head import fit_linear_head
from sffda.solvers.neighbours import group_duplicates, nearest
from sffda.solvers.problem import Problem
from sffda.solvers.solve import solve as solve_problem

CLASSES, WIDTH = 8, 64


def domain(counts, seed=0):
    """Clustered embeddings with a large common part, as real ones have, their labels, and a biased zero-shot weight."""
    fixed = torch.Generator().manual_seed(0)
    common, *centres = torch.linalg.qr(torch.randn(WIDTH, CLASSES + 1, generator=fixed)).Q.T
    centres = torch.stack(centres)
    bias = torch.tensor([-0.3, 0.1, 0, 0, 0.05, -0.1, 0, 0])[:, None] * common
    weight = 10 * (centres + bias + 0.08 * torch.randn(CLASSES, WIDTH, generator=fixed))
    labels = torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed + 1))
    return F.normalize(2 * common + centres[labels] + 0.16 * noise, dim=1), labels, weight


def problem_of(images, zero_shot, class_prior=None, labels=None, **views):
    return Problem(Features([""] * len(images), {"backbone": images} | views), zero_shot, class_prior, labels)


def solve(*arguments, **options):
    return solve_problem(problem_of(*arguments, **options))


def accuracy(logits, labels):
    return 100 * (logits.argmax(dim=1) == labels).float().mean().item()


def test_a_biased_teacher_is_corrected_on_a_complete_set():
    images, labels, weight = domain([100] * CLASSES)
    solution = solve(images, images @ weight.T)
    assert accuracy(images @ weight.T, labels) < 85
    assert accuracy(solution.logits, labels) > 97
    assert solution.estimated_accuracy.low > 80


def test_the_gain_does_not_need_one_scale_of_logits():
    images, labels, weight = domain([60] * CLASSES)
    logits = images @ weight.T
    for scale in (0.01, 0.3, 3):
        assert accuracy(solve(images, scale * logits - 30).logits, labels) > accuracy(logits, labels) + 10


def test_a_few_images_do_not_overrule_a_sure_teacher():
    images, labels, weight = domain([0, 2, 1, 0, 3, 0, 0, 1])
    logits = images @ weight.T + 5 * F.one_hot(labels, CLASSES)
    solution = solve(images, logits)
    assert torch.equal(solution.labels, labels) and solution.estimated_accuracy.value > 80


def test_a_second_view_supplies_the_structure_that_the_backbone_lacks():
    clean, labels, weight = domain([40] * CLASSES)
    noisy = F.normalize(clean + 0.15 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(7)), dim=1)
    alone = solve(noisy, noisy @ weight.T)
    joined = solve(noisy, noisy @ weight.T, second=clean)
    assert accuracy(joined.logits, labels) > accuracy(alone.logits, labels) + 10


def test_texts_that_say_nothing_get_low_scores():
    images, _, weight = domain([60] * CLASSES)
    nonsense = images @ torch.randn(weight.shape, generator=torch.Generator().manual_seed(3)).T
    solution = solve(images, nonsense)
    assert solution.estimated_accuracy.value < solve(images, images @ weight.T).estimated_accuracy.value - 20


@pytest.mark.parametrize("count", [1, 2, 3, 4, 30])
@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_any_size_gives_probabilities(count, classes):
    generator = torch.Generator().manual_seed(0)
    solution = solve(torch.randn(count, WIDTH, generator=generator), torch.randn(count, classes, generator=generator))
    estimate = solution.estimated_accuracy
    torch.testing.assert_close(solution.probs.sum(dim=1), torch.ones(count))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 100


@pytest.mark.parametrize(
    "counts", [[0, 60, 60, 0, 60, 0, 0, 0], [0, 90, 0, 0, 0, 0, 0, 0], [2, 120, 40, 20, 9, 5, 3, 2]]
)
def test_absent_and_rare_classes_are_not_forced(counts):
    images, labels, weight = domain(counts)
    solution = solve(images, images @ weight.T)
    assert accuracy(solution.logits, labels) >= accuracy(images @ weight.T, labels)


def test_a_known_prior_is_used():
    counts = [60, 0, 0, 20, 0, 30, 0, 0]
    images, labels, weight = domain(counts)
    blind, told = solve(images, images @ weight.T), solve(images, images @ weight.T, torch.tensor(counts) / 110)
    assert set(told.logits.argmax(dim=1).tolist()) == {0, 3, 5}
    assert accuracy(told.logits, labels) > max(97, accuracy(blind.logits, labels) - 1e-3)


def test_repeats_and_bursts_count_once():
    images, _, weight = domain([15] * CLASSES)
    once = solve(images, images @ weight.T).logits
    repeated = images.repeat(5, 1)
    torch.testing.assert_close(solve(repeated, repeated @ weight.T).logits, once.repeat(5, 1), atol=0.01, rtol=0.01)
    shaken = images[[20] * 100] + 0.002 * torch.randn(100, WIDTH, generator=torch.Generator().manual_seed(0))
    burst = torch.cat([images, shaken])
    assert solve(burst, burst @ weight.T).embedding.groups.tolist() == [*range(120), *[20] * 100]


def test_a_chain_of_similar_points_is_not_one_group():
    angles = torch.arange(10) * 0.1
    groups = group_duplicates(*nearest(torch.stack([angles.cos(), angles.sin()], dim=1), 4), 0.99)
    assert groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("rows", [[0], [0, 0, 0, 0], [0, 9], [0, 9, 18]])
def test_the_smallest_sets_get_answers(rows):
    images, _, weight = domain([3] * CLASSES)
    logits = solve(images[rows], images[rows] @ weight.T).logits
    head, bias = fit_linear_head(images[rows], logits, weight)
    assert torch.equal((images[rows] @ head.T + bias).argmax(dim=1), logits.argmax(dim=1))


def test_the_order_of_classes_does_not_matter():
    images, _, weight = domain([20] * CLASSES)
    forward, backward = solve(images, images @ weight.T), solve(images, images @ weight.flip(0).T)
    torch.testing.assert_close(backward.logits.flip(1), forward.logits, atol=0.01, rtol=0.01)


def test_the_head_carries_the_gain_to_new_images():
    images, _, weight = domain([40] * CLASSES)
    head, bias = fit_linear_head(images, solve(images, images @ weight.T).logits, weight)
    new, labels, _ = domain([40] * CLASSES, seed=5)
    assert accuracy(new @ head.T + bias, labels) > 95


def test_the_tree_search_finds_most_true_neighbours(monkeypatch):
    images, _, _ = domain([100] * CLASSES)
    expected = (images @ images.T).fill_diagonal_(-1).topk(10)
    torch.testing.assert_close(nearest(images, 10), tuple(expected))
    monkeypatch.setattr(neighbours, "LEAF_SIZE", 200)
    cosines, indices = nearest(images, 10)
    assert (indices[:, :, None] == expected.indices[:, None]).any(dim=2).float().mean() > 0.9
    assert all(len({row, *found}) == 11 for row, found in enumerate(indices.tolist()))
    torch.testing.assert_close(cosines, (images @ images.T).gather(1, indices))


def test_no_matrix_of_images_by_images_is_made(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(neighbours, "LEAF_SIZE", 256)
    images, _, weight = domain([250] * CLASSES)
    with Largest() as largest:
        solve(images, images @ weight.T)
    assert 0 < largest.size < len(images) ** 2 / 10


def test_clusters_take_the_names_that_the_teacher_prefers_whatever_a_prompts_bias():
    labels = torch.arange(3).repeat_interleave(20)
    clusters = F.one_hot(torch.tensor([1, 3, 0])[labels], 4).float()  # The third column is empty.
    teacher = 3.0 * F.one_hot(torch.tensor([0, 1, 3])[labels], 4) + torch.tensor([5.0, 0, 0, -5])
    assert match_names(clusters, teacher, 2 * teacher.softmax(dim=1)).tolist() == [1, 3, 2, 0]


def test_between_synonyms_the_votes_decide():
    clusters = torch.eye(3).repeat_interleave(20, dim=0)
    zero_shot = torch.tensor([[2.0, 1, 3], [8, 7, 0], [0, 0, 5]]).repeat_interleave(20, dim=0)
    teacher = zero_shot + 0.05 * clusters  # which alone would just keep the names
    orders = [match_names(clusters, teacher, weight * zero_shot.softmax(dim=1)).tolist() for weight in (0, 2)]
    assert orders == [[0, 1, 2], [1, 0, 2]]


def test_a_caption_is_not_credited_to_a_class_with_a_similar_name():
    anchors = F.normalize(torch.tensor([[1.0, 0.4, 0, 0], [1, -0.4, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]))

    def lead(logits):
        return (logits[0] - logits[1]) / (logits[0] - logits[2])

    assert lead(caption_logits(anchors[:1], anchors)[0]) > 1.5 * lead(anchors @ anchors[0])


@pytest.mark.parametrize("captioned", [1, 0.5])
def test_good_captions_mend_a_poor_teacher_and_poor_ones_change_nothing(captioned):
    images, labels, weight = domain([40] * CLASSES)
    zero_shot = images @ weight.T
    zero_shot[:, :2] = zero_shot[:, :2].flip(1).lerp(zero_shot[:, :2], 0.45)  # Two names are just the wrong way round.
    noise = torch.randn(zero_shot.shape, generator=torch.Generator().manual_seed(0))
    noise[torch.arange(len(noise)) % 2 >= 2 * captioned] = torch.nan
    plain = problem_of(images, zero_shot)
    good, poor = (solve_problem(replace(plain, captions=F.one_hot(labels) + size * noise)) for size in (0.2, 2))
    assert accuracy(good.probs, labels) > 95 > 80 > accuracy(poor.probs, labels)
    assert good.used_captions and torch.equal(poor.probs, solve_problem(plain).probs)
