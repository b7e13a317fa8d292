from math import e, exp, log

import pytest
import torch

from sffda import losses

STUDENT = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
TEACHER = torch.tensor([[0.95, 0.05], [0.5, 0.5]]).log()


def test_contrastive_averages_both_directions():
    images, captions = torch.eye(2), torch.tensor([[1.0, 0.0], [0.6, 0.8]])
    # The logits are [[2, 1.2], [0, 1.6]].
    image_to_text = log(1 + e**-0.8) + log(1 + e**-1.6)
    text_to_image = log(1 + e**-2) + log(1 + e**-0.4)
    assert losses.contrastive_loss(images, captions, 0.5).item() == pytest.approx((image_to_text + text_to_image) / 4)


@pytest.mark.parametrize(("form", "expected"), [("paper", -log(0.8) / 2), ("code", -log(0.8))])
def test_self_training_counts_confident_images_only(form, expected):
    assert losses.self_training_loss(STUDENT, TEACHER, 0.9, form).item() == pytest.approx(expected)


@pytest.mark.parametrize("form", ["paper", "code"])
def test_self_training_without_a_confident_image_is_zero(form):
    student = STUDENT.clone().requires_grad_()
    loss = losses.self_training_loss(student, TEACHER, 0.99, form)
    loss.backward()
    assert loss == 0
    assert not student.grad.any()


def test_printed_cmkd():
    first = exp(-(0.8 * log(0.8 / 0.95) + 0.2 * log(0.2 / 0.05)))
    second = exp(-(0.4 * log(0.4 / 0.5) + 0.6 * log(0.6 / 0.5)))
    # Gini impurities: student 0.32 and 0.48, mixture 0.21875 and 0.495, teacher 0.095 and 0.5.
    expected = 0.25 * (first * 0.32 + (1 - first) * 0.21875 + second * 0.48 + (1 - second) * 0.495) + 0.025 * 0.595
    assert losses.cmkd_loss(STUDENT, TEACHER, form="paper").item() == pytest.approx(expected / 2)


def test_cmkd_of_the_authors_code():
    first = exp(-(0.95 * log(0.95 / 0.8) + 0.05 * log(0.05 / 0.2)))
    second = exp(-(0.5 * log(0.5 / 0.4) + 0.5 * log(0.5 / 0.6)))
    task = first * (1 - 0.64 / 1.2 - 0.04 / 0.8) + second * (1 - 0.16 / 1.2 - 0.36 / 0.8)
    distillation = (1 - first) * (1 - 0.875**2 / 1.325 - 0.125**2 / 0.675)
    distillation += (1 - second) * (1 - 0.45**2 / 1.325 - 0.55**2 / 0.675)
    regulariser = 2 - (0.95**2 + 0.25) / 1.45 - (0.05**2 + 0.25) / 0.55
    expected = 0.25 * (task + distillation) + 0.025 * regulariser
    assert losses.cmkd_loss(STUDENT, TEACHER, form="code").item() == pytest.approx(expected)


@pytest.mark.parametrize(("form", "reaches_teacher"), [("paper", True), ("code", False)])
def test_the_code_detaches_the_teacher_in_the_mixture(form, reaches_teacher):
    student, teacher = STUDENT.clone().requires_grad_(), TEACHER.clone().requires_grad_()
    losses.cmkd_loss(student, teacher, beta=0, form=form).backward()
    assert teacher.grad.any() == reaches_teacher
    assert not losses.agreement(student, teacher, form).requires_grad


def test_class_totals_carry_no_gradient():
    probabilities = STUDENT.exp().requires_grad_()
    losses.gini_impurity(probabilities, "code").sum().backward()
    torch.testing.assert_close(probabilities.grad, -2 * STUDENT.exp() / torch.tensor([1.2, 0.8]))


@pytest.mark.parametrize("form", ["paper", "code"])
def test_cmkd_is_finite_when_a_class_has_no_mass(form):
    logits = torch.tensor([[200.0, -200.0], [200.0, -200.0]], requires_grad=True)
    losses.cmkd_loss(logits, -logits, form=form).backward()
    assert logits.grad.isfinite().all()


def test_ramp():
    assert [losses.distillation_ramp(0), losses.distillation_ramp(1)] == pytest.approx([0, 0.462117])
