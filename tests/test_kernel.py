"""The kernel head's solver, on made-up features."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near

from vlprompt.model import kernel_fit
from vlprompt.model.kernel import Block, joined, mixed_kernel, prior
from vlprompt.model.kernel_fit import fit_kernel
from vlprompt.model.kernel_ridge import JITTER

BLOCKS = [Block(24, True), Block(16, False), Block(8, False)]


class World:
    """Classes are Gaussian clouds, but in the last block, which is noise. Zero-shot knows their centres roughly."""

    def __init__(self, classes, noise=1.0, text_noise=0.5):
        self.centres, self.noise = F.pad(torch.randn(classes, 40), (0, 8)), noise
        self.texts = F.normalize(self.centres[:, :24] + text_noise * torch.randn(classes, 24), dim=-1)

    def draw(self, counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        features = self.centres[labels] + self.noise * torch.randn(len(labels), 48)
        return features, 15 * F.normalize(features[:, :24], dim=-1) @ self.texts.T, labels

    def fit(self, counts, **options):
        features, zero_shot, labels = self.draw(counts)
        return fit_kernel(features, BLOCKS, zero_shot, labels, **options)

    def tested(self, fit):
        """The head's logits, zero-shot's, and the labels, for new images."""
        features, zero_shot, labels = self.draw([200] * len(self.centres))
        return fit.head.logits(fit.head.kernel(features, BLOCKS), zero_shot), zero_shot, labels


def accuracy(logits, labels):
    return 100 * (logits.argmax(-1) == labels).float().mean().item()


def refitted(fit, features, zero_shot, labels, kept, exact):
    """Every image's scores and variances from a plain Gaussian process on the images `kept`."""
    head, x = fit.head, ((features - fit.head.mean) / fit.head.spread).double()

    def kernel(a, b):
        return mixed_kernel(a.double(), b.double(), BLOCKS, head.mix.double())

    full = kernel(x, x)
    if not exact:
        cross, among = kernel(x, head.landmarks), kernel(head.landmarks, head.landmarks)
        full = cross @ torch.linalg.solve(among + JITTER * torch.eye(len(among)), cross.T)
    weights = full[:, kept] @ torch.linalg.inv(full[kept][:, kept] + fit.choice.ridge * torch.eye(int(kept.sum())))
    classes, start = zero_shot.shape[1], head.trust * prior(zero_shot).double()
    scores = start + weights @ (F.one_hot(labels, classes) - 1 / classes - start)[kept] + head.offsets
    return scores.float(), (1 - (weights * full[:, kept]).sum(-1)).float()


@pytest.mark.parametrize("landmarks", [100, 12], ids=["full", "low rank"])
@pytest.mark.parametrize("grouped", [False, True])
def test_leave_one_out_equals_refitting(landmarks, grouped, monkeypatch):
    monkeypatch.setattr(kernel_fit, "ROWS_AT_ONCE", 7)
    features, zero_shot, labels = World(4).draw([14, 9, 6, 1])
    groups = 3 * torch.randperm(30)
    if grouped:  # a copy, two near copies, and a copy under another label
        for first, second, noise in [(0, 5, 0), (14, 15, 0.1), (14, 20, 0.1), (2, 24, 0)]:
            features[second], groups[second] = features[first] + noise * torch.randn(48), groups[first]
    fit = fit_kernel(features, BLOCKS, zero_shot, labels, groups, landmarks=landmarks, familiarity=True)
    assert len(fit.head.landmarks) == min(landmarks, 30)
    assert fit.measured.tolist() == [True] * 29 + [False]
    for group in groups.unique():
        out = groups == group
        scores, variances = refitted(fit, features, zero_shot, labels, ~out, landmarks > 30)
        torch.testing.assert_close(fit.scores[out], scores[out], atol=2e-4, rtol=0)
        torch.testing.assert_close(fit.variances[out], variances[out], atol=2e-4, rtol=0)

    new_features, new_zero_shot, new_labels = World(4).draw([3] * 4)
    joint = map(torch.cat, [(features, new_features), (zero_shot, new_zero_shot), (labels, new_labels)])
    scores, variances = refitted(fit, *joint, torch.arange(42) < 30, landmarks > 30)
    kernel = fit.head.kernel(new_features, BLOCKS)
    assert_near(fit.head.scores(kernel, new_zero_shot), scores[30:], 1e-3)
    assert_near(fit.head.familiarity(kernel, new_zero_shot), scores[30:].amax(-1) - variances[30:], 1e-3)


def test_copies_do_not_vouch_for_each_other():
    features, zero_shot, _ = World(1).draw([60])
    labels, zero_shot = torch.arange(60) % 2, torch.zeros(120, 2)
    twice = (features.repeat(2, 1), BLOCKS, zero_shot, labels.repeat(2))
    assert accuracy(fit_kernel(*twice).scores, twice[-1]) > 95
    assert accuracy(fit_kernel(*twice, torch.arange(60).repeat(2)).scores, twice[-1]) < 70


def test_one_shot_keeps_a_good_zero_shot_and_drops_a_meaningless_one():
    good, meaningless = World(10, noise=1.3, text_noise=0.1), World(10, noise=0.8, text_noise=100)
    fit = good.fit([1] * 10)
    logits, zero_shot, labels = good.tested(fit)
    assert accuracy(logits, labels) >= accuracy(zero_shot, labels) - 1 > 85
    assert fit.head.trust > 0.4
    fit = meaningless.fit([1] * 10)
    assert fit.head.trust < 0.05
    assert accuracy(*meaningless.tested(fit)[::2]) > 90


def test_a_large_class_does_not_swallow_small_ones():
    world = World(6, noise=1.2, text_noise=100)
    logits, _, labels = world.tested(world.fit([50, 10, 1, 1, 1, 1]))
    assert (logits.argmax(-1) == 0).float().mean() < 0.25
    assert accuracy(logits, labels) > 75


def test_a_block_of_noise_loses_weight():
    mix = World(5, noise=2).fit([16] * 5).choice.mix
    assert mix.sum() == pytest.approx(1)
    assert mix[2] < 0.22 and mix[1] > 0.3  # with no evidence, each has 0.27


def test_probabilities_are_calibrated():
    for noise in (1.5, 3):
        world = World(8, noise=noise)
        logits, _, labels = world.tested(world.fit([24] * 8))
        assert 100 * logits.softmax(-1).amax(-1).mean() == pytest.approx(accuracy(logits, labels), abs=5)


def test_wrong_labels_have_the_lowest_margins():
    features, zero_shot, labels = World(5).draw([10] * 5)
    labels[[3, 17, 44]] = torch.tensor([2, 0, 1])
    assert set(fit_kernel(features, BLOCKS, zero_shot, labels).margins.argsort()[:3].tolist()) == {3, 17, 44}


def test_strangers_are_less_familiar_than_left_out_images():
    world = World(5, noise=0.7)
    fit = world.fit([8] * 5, familiarity=True)
    strangers = World(5, noise=0.7)
    strangers.texts = world.texts

    def turned_away(source):
        features, zero_shot, _ = source.draw([100] * 5)
        familiarity = fit.head.familiarity(fit.head.kernel(features, BLOCKS), zero_shot)
        return (familiarity < fit.familiarity.quantile(0.1)).float().mean()

    assert 0.02 < turned_away(world) < 0.25
    assert turned_away(strangers) > 0.9


def test_many_images_are_searched_in_part_and_fitted_at_low_rank(monkeypatch):
    monkeypatch.setattr(kernel_fit, "SEARCHED", 64)
    world = World(12, noise=1.5, text_noise=2)
    features, zero_shot, labels = world.draw([60] * 11 + [1])
    full, low = (fit_kernel(features, BLOCKS, zero_shot, labels, landmarks=count) for count in (700, 150))
    assert accuracy(*world.tested(low)[::2]) > accuracy(*world.tested(full)[::2]) - 3
    assert (low.head.landmarks == (features[-1] - low.head.mean) / low.head.spread).all(-1).any()


@pytest.mark.parametrize("counts", [[1], [3], [1, 1], [2, 0, 2]])
@pytest.mark.parametrize("alike", [False, True])
def test_the_smallest_sets_give_finite_float32_tensors(counts, alike):
    features, zero_shot, labels = World(len(counts)).draw(counts)
    features = features[:1].expand_as(features) if alike else features
    first, second = (fit_kernel(features, BLOCKS, zero_shot, labels, familiarity=True) for _ in range(2))
    assert all(t.dtype == torch.float32 and t.isfinite().all() for t in (*first.head, first.scores, first.variances))
    assert all(map(torch.equal, first.head, second.head))


def test_a_blocks_reach_widens_its_kernel():
    features, zero_shot, labels = World(4).draw([5] * 4)
    wide = [BLOCKS[0]._replace(reach=3.0), *BLOCKS[1:]]
    usual, wider = (fit_kernel(features, blocks, zero_shot, labels).head.spread for blocks in (BLOCKS, wide))
    assert_near(wider, torch.cat([3 * usual[:24], usual[24:]]))


def test_seen_classes_share_the_probability_that_zero_shot_gives_them():
    zero_shot, head, seen = torch.randn(3, 5), torch.randn(3, 5), torch.tensor([False, True, False, False, True])
    before, after = zero_shot.softmax(-1), joined(head, zero_shot, seen).softmax(-1)
    assert_near(after[:, ~seen], before[:, ~seen])
    assert_near(F.normalize(after[:, seen], p=1, dim=-1), head[:, seen].softmax(-1))
