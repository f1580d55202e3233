import torch

from physpatch.objectives.base import is_adversarial
from physpatch.objectives.classification import Misclassification

FIRST_LOGITS = torch.tensor([[3.0, 1, 0], [0, 2, 1], [0, 1, 5]])
SECOND_LOGITS = torch.tensor([[0.0, 2, 1], [0, 2, 1], [0, 1, 5]])


def test_untargeted_margin_is_best_wrong_logit_minus_label_logit():
    assert Misclassification(label=0).compute_margin(FIRST_LOGITS).tolist() == [-2, 2, 5]


def test_targeted_margin_is_target_logit_minus_best_other_logit():
    assert Misclassification(label=0, target=1).compute_margin(FIRST_LOGITS).tolist() == [-2, 1, -4]


def test_image_is_adversarial_only_if_every_model_misclassifies():
    outputs = [FIRST_LOGITS, SECOND_LOGITS]
    assert is_adversarial(Misclassification(label=0), outputs).tolist() == [False, True, True]


def test_target_index_zero_is_not_treated_as_untargeted():
    outputs = [torch.tensor([[0.0, 1, 2], [2, 1, 0]])]
    assert is_adversarial(Misclassification(label=1, target=0), outputs).tolist() == [False, True]


def test_label_and_target_may_differ_for_each_image():
    objective = Misclassification(torch.tensor([0, 1, 2]), torch.tensor([1, 2, 0]))
    assert objective.compute_margin(FIRST_LOGITS).tolist() == [-2, -1, -5]
    assert objective.compute_paper_loss(FIRST_LOGITS).tolist() == [2, 1, 5]
