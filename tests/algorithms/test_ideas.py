"""The two papers' own functions, against plain float64 calculations."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import adat, der, drq, images, ppo
from saliency import saliency_map


def pair_losses(queries, keys, actions):
    losses = {}
    for i, j in itertools.product(range(len(actions)), repeat=2):
        p = 1 / (
            1 + math.exp(-sum(q * k for q, k in zip(queries[i].tolist(), keys[j].tolist(), strict=True)))
        )
        losses[i, j] = -math.log(p if actions[i] == actions[j] else 1 - p)
    return losses


def test_adat_loss():
    queries, keys, actions = torch.randn(5, 3), torch.randn(5, 3), torch.tensor([0, 1, 0, 2, 0])
    losses = pair_losses(queries, keys, actions)
    assert adat.adat_loss(queries, keys, actions).item() == pytest.approx(np.mean(list(losses.values())))


def test_adat_loss_reaches_zero_and_survives_huge_logits():
    signs, actions = torch.tensor([[100.0], [-100.0]]), torch.tensor([0, 1])
    assert adat.adat_loss(signs, signs, actions) == 0
    assert adat.adat_loss(signs, -signs, actions) == 10_000


def test_contrast_serves_an_encoder_of_fixed_input_size():
    encoder, obs = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2 * 9 * 9, 5)),
        torch.rand(6, 2, 9, 9),
    )
    queries, keys = (contrast := adat.Contrast(encoder, 5, der.random_shift))(obs)
    assert queries.shape == keys.shape == (6, 5) and not keys.requires_grad
    assert not torch.allclose(queries, keys @ contrast.W)  # of another shift


@given(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6), st.integers(0, 4))
def test_translation_pastes_each_image_at_its_offset(n, h, w, pad):
    batch, offsets = images(n, 2, h, w), torch.randint(pad + 1, (n, 2))
    expected = torch.zeros(n, 2, h + pad, w + pad, dtype=torch.uint8)
    for i, (y, x) in enumerate(offsets):
        expected[i, :, y : y + h, x : x + w] = batch[i]
    torch.testing.assert_close(ppo.translate(batch, offsets, pad), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("augment", [adat.random_translate, ppo.random_translate, der.random_shift])
def test_all_81_offsets_are_drawn_evenly_and_shared_by_a_stack(augment, dtype):
    image = (torch.randperm(2 * 10 * 11).view(2, 10, 11) + 1).to(dtype).numpy()
    if augment is der.random_shift:
        padded, h, w = np.pad(image, [(0, 0), (4, 4), (4, 4)], mode="edge"), 10, 11
    else:
        padded, h, w = np.pad(image, [(0, 0), (8, 8), (8, 8)]), 18, 19
    counts = {padded[:, y : y + h, x : x + w].tobytes(): 0 for y in range(9) for x in range(9)}
    for result in augment(torch.from_numpy(image).expand(8100, -1, -1, -1)):
        counts[result.numpy().tobytes()] += 1
    assert len(counts) == 81 and min(counts.values()) > 60 and max(counts.values()) < 140


def test_intensity_is_one_clipped_factor_an_image():
    result = der.random_intensity(torch.full((4000, 2, 2, 2), 250, dtype=torch.uint8)).flatten(1) / 250
    assert (result == result[:, :1]).all()
    assert (result.min().item(), result.max().item()) == pytest.approx((0.9, 1.1))
    assert result.std().item() == pytest.approx(0.05 * 0.9594, rel=0.03)  # the SD of a normal clipped at 2


@pytest.mark.parametrize(
    "name, shifts, scales",
    [("shift", True, False), ("intensity", False, True), ("shift-intensity", True, True)],
)
def test_each_augmentation_does_what_it_says(name, shifts, scales):
    dot = torch.zeros(20, 1, 11, 11, dtype=torch.uint8)
    dot[:, :, 5, 5] = 100
    result = der.augment(dot, name)
    assert bool((result[:, 0, 5, 5] == 0).any()) == shifts
    assert bool((result.sum((1, 2, 3)) != 100).any()) == scales


def test_unbiased_sampling_keeps_the_newer_half_of_uniform_draws():
    size, n, repeats = 10, 4, 4000
    drawn = torch.cat([adat.unbiased_sample(torch.tensor(size), n) for _ in range(repeats)])
    expected = np.sort(np.random.default_rng(0).integers(size, size=(200_000, 2 * n)))[:, n:].ravel()
    shares = np.bincount(drawn, minlength=size) / (n * repeats)
    np.testing.assert_allclose(shares, np.bincount(expected) / len(expected), atol=0.012)
    assert adat.unbiased_sample(torch.tensor(1), n).tolist() == [0] * n


@pytest.mark.parametrize("patch", [1, 4, 5])
def test_saliency_map(patch):
    obs, weights = images(2, 7, 9), torch.randn(2, 7, 9, dtype=torch.float64) / 500

    def value(batch):
        assert batch.dtype == torch.uint8
        return (batch * weights).sum((1, 2, 3)).tanh()

    expected = torch.zeros(7, 9, dtype=torch.float64)
    for y, x in itertools.product(range(7), range(9)):
        masked, top, left = obs.clone(), y - patch // 2, x - patch // 2
        masked[:, max(top, 0) : top + patch, max(left, 0) : left + patch] = 0
        expected[y, x] = (value(masked[None]) - value(obs[None])).item() ** 2 / 2
    torch.testing.assert_close(saliency_map(value, obs, patch), expected)


def test_discrete_rqdia_loss_moves_both_sides():
    clean, augmented = (torch.randn(3, 4, 5, requires_grad=True) for _ in range(2))
    loss = der.rqdia_loss(clean, augmented)
    loss.backward()
    difference = (clean.double() - augmented.double()).detach().numpy()
    assert loss.item() == pytest.approx((difference**2).sum() / 60)
    np.testing.assert_allclose(clean.grad, 2 * difference / 60, atol=1e-7)
    np.testing.assert_allclose(augmented.grad, -2 * difference / 60, atol=1e-7)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 3))
def test_continuous_rqdia_loss_is_a_double_loop(n, m, critics):
    features, augmented = torch.randn(2, n, 3, dtype=torch.float64)
    actions, weights = torch.randn(m, 2, dtype=torch.float64), torch.randn(critics, 5, dtype=torch.float64)
    expected = 0
    for w, i, j in itertools.product(weights.numpy(), range(n), range(m)):
        q, aug_q = (np.sin(w[:3] @ f[i].numpy() + w[3:] @ actions[j].numpy()) for f in (features, augmented))
        expected += (q - aug_q) ** 2 / (n * m)
    loss = drq.rqdia_loss(lambda f, a: (weights @ torch.cat([f, a], 1).T).sin(), features, augmented, actions)
    assert loss.item() == pytest.approx(expected)
