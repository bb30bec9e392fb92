"""The Atari scripts' network, losses and update."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    CPU,
    adat,
    assert_gradients,
    der,
    images,
    learner,
    same_weights,
    spy,
    tiny,
    weights_in,
)

SUPPORT = torch.linspace(-10, 10, 51, dtype=torch.float64)
BETA = torch.tensor(0.6)


def project(probs, returns, discounts):
    """Equation 7 of Bellemare et al. 2017."""
    moved = (returns.double()[:, None] + discounts.double()[:, None] * SUPPORT).clamp(-10, 10)
    return ((1 - (moved[:, None, :] - SUPPORT[:, None]).abs() / 0.4).clamp(0, 1) * probs[:, None, :]).sum(2)


def encode(encoder, obs):
    """Each convolution as a product with windows that do not overlap."""
    x = F.pad(obs.double(), [0, 25, 0, 25])[:, :, : encoder.reach, : encoder.reach] / 255
    for layer in (encoder.conv1, encoder.conv2):
        windows = x.unfold(2, 5, 5).unfold(3, 5, 5)
        x = (torch.einsum("nchwij,ocij->nohw", windows, layer.weight) + layer.bias[:, None, None]).relu()
    return x.flatten(1)


def predict(network, obs):
    """Probabilities [N, A, Z] in float64."""

    def noisy(layer, x):
        weight = layer.mean.weight + layer.weight_sigma * layer.noise_out[:, None] * layer.noise_in[None, :]
        return x @ weight.T + layer.mean.bias + layer.bias_sigma * layer.noise_out

    x = encode(network.encoder, obs)
    value, advantage = (noisy(s[2], noisy(s[0], x).relu()) for s in (network.value, network.advantage))
    advantage = advantage.view(len(obs), -1, 51)
    return (value[:, None] + advantage - advantage.mean(1)[:, None]).softmax(2)


@given(st.integers(-60, 60), st.sampled_from([0, 0.5, 0.99**20, 1]), st.sampled_from([0, 0.013]))
def test_projection_keeps_mass_on_atoms_when_clipped_and_at_terminals(fifths, discount, nudge):
    probs, returns, discounts = (
        torch.randn(2, 51).softmax(1),
        torch.full([2], fifths / 5 + nudge),
        torch.full([2], discount),
    )
    result = der.project_distribution(probs, returns, discounts.float(), SUPPORT.float()).double()
    torch.testing.assert_close(result, project(probs, returns, discounts), atol=2e-5, rtol=0)
    np.testing.assert_allclose(result.sum(1), 1, atol=1e-5)
    assert (result >= 0).all()
    if abs(returns[0]) + 10 * discount <= 10:
        np.testing.assert_allclose(
            result @ SUPPORT, returns + discount * (probs.double() @ SUPPORT), atol=1e-4
        )


def pixels_read(network, view, size):
    """Which pixels of a frame reach the output, when every unit is active."""
    for layer in (network.encoder.conv1, network.encoder.conv2):
        layer.weight.data.abs_(), layer.bias.data.abs_()
    obs = torch.ones(1, 4, size, size, requires_grad=True)
    network.encoder(view(obs)).sum().backward()
    return obs.grad[0, 0] != 0


def test_the_papers_network_reads_the_top_left_75_pixels():
    read = pixels_read(learner(der)[0].online, lambda obs: obs, 84)
    assert read[:75, :75].all() and read.sum() == 75 * 75


@pytest.mark.parametrize("corner", [(0, 0), (0, 8), (8, 0), (8, 8)])
def test_whole_frame_and_translate_rl_read_every_pixel_of_every_view(corner, monkeypatch):
    size = der.make_env(tiny(der, whole_frame=True)).observation_space.shape[-1]
    monkeypatch.setattr(torch, "randint", lambda _, shape, **__: torch.tensor(corner).view(shape))
    for script, view in [(der, der.random_shift), (adat, adat.random_translate), (der, lambda obs: obs)]:
        network = script.Agent(tiny(script, whole_frame=True), (4, size, size), 3, CPU).online
        assert pixels_read(network, view, size)[4:-4, 4:-4].all() and size == 84 + 8
    network = adat.Agent(tiny(adat, translate_rl=True), (4, 84, 84), 3, CPU).online
    assert pixels_read(network, adat.random_translate, 84).all()


def test_noise_has_rank_one_is_redrawn_at_each_action_and_is_off_in_evaluation():
    agent, _ = learner(der)
    layer, obs, seen = agent.online.value[0], images(1, 4, 84, 84), []
    for _ in range(2):
        agent.act(obs)
        with torch.no_grad():
            seen.append((layer(torch.eye(576)) - layer(torch.zeros(576)) - layer.mean.weight.T).double())
    assert not torch.allclose(*seen) and torch.linalg.matrix_rank(seen[0], rtol=1e-4) == 1
    assert (seen[0] ** 2).mean().item() == pytest.approx(
        0.1**2 / 576 * 2 / np.pi, rel=0.25
    )  # E f(x)^2 = E|x|
    assert seen[0].sign().mean().abs() < 0.1
    agent.eval()
    quiet, state = agent.online(obs), torch.get_rng_state()
    agent.act(obs)
    assert torch.equal(state, torch.get_rng_state())
    agent.online.redraw_noise()
    assert torch.equal(agent.online(obs), quiet)


CASES = [
    (der, {"aux": "none"}),
    (der, {}),
    (der, {"rqdia_target": "q", "augmentation": "shift-intensity"}),
    (adat, {}),
    (adat, {"aux": "curl", "unbiased_sampling": False}),
    (adat, {"translate_rl": True}),
]


@pytest.mark.parametrize("script, settings", CASES, ids=[f"{s.SCRIPT}-{settings}" for s, settings in CASES])
def test_the_update_follows_the_gradient_of_the_papers_loss(script, settings, monkeypatch):
    agent, replay = learner(script, **settings, aux_coef=30.0, max_grad_norm=1e9, batch_size=6)
    for parameter in [
        *agent.online.parameters(),
        *agent.target.parameters(),
    ]:  # two networks, both with opinions
        parameter.data += 0.05 * torch.randn_like(parameter)
    replay.priorities *= 0.2 + 2 * torch.rand(replay.capacity)
    agent.act(images(1, 4, 84, 84))
    reference, samples = copy.deepcopy(agent).double(), spy(monkeypatch, replay, "sample")
    views = spy(monkeypatch, script, "augment" if script is der else "random_translate")
    if hasattr(agent, "contrast"):
        agent.contrast.augment = adat.random_translate  # the spy
    dictionaries = spy(monkeypatch, replay, "sample_by_age") if script is adat else None
    logs = agent.update(replay, BETA)

    ((_, (slots, weights)),), rows = samples, range(6)
    batch = SimpleNamespace(
        weights=weights, **{k: getattr(replay, k)[slots] for k in ("actions", "returns", "discounts")}
    )
    batch.obs, batch.next_obs = replay.observations(slots), replay.observations(replay.next_slots[slots])
    for noise, drawn in zip(reference.target.buffers(), agent.target.buffers(), strict=True):
        assert drawn.any()
        noise.copy_(drawn)
    obs, next_obs = (
        (views[0][1], views[1][1]) if settings.get("translate_rl") else (batch.obs, batch.next_obs)
    )
    best = (predict(reference.online, next_obs) @ SUPPORT).argmax(1)
    targets = project(predict(reference.target, next_obs)[rows, best], batch.returns, batch.discounts)
    probs = predict(reference.online, obs)
    td = -(targets * probs[rows, batch.actions].log()).sum(1)

    if agent.args.aux == "none":
        aux, loss = None, (batch.weights * td).mean()
    elif script is der:
        aug = predict(reference.online, views[0][1])
        aux = (
            ((probs - aug) @ SUPPORT if "rqdia_target" in settings else probs.log() - aug.log()) ** 2
        ).mean()
        loss = (batch.weights * (td + 30 * aux)).mean()
    else:
        contrast, ((_, drawn),) = reference.contrast, dictionaries
        states, actions = replay.observations(drawn), replay.actions[drawn]
        assert all(torch.equal(arguments[0], states) for arguments, _ in views[-2:])
        queries = contrast.query_encoder[1](encode(reference.online.encoder, views[-2][1]))
        keys = contrast.key_encoder[1](encode(contrast.key_encoder[0], views[-1][1]))
        logits = queries @ contrast.W @ keys.T
        p = torch.where(actions[:, None] == actions, logits.sigmoid(), 1 - logits.sigmoid())
        aux = -(p if agent.args.aux == "adat" else logits.softmax(1).diagonal()).log().mean()
        loss = (batch.weights * td).mean() + 30 * aux

    assert logs["td_loss"].item() == pytest.approx(td.mean().item(), rel=1e-4)
    assert aux is None or logs["aux_loss"].item() == pytest.approx(aux.item(), rel=1e-3)
    assert_gradients(agent, reference, loss)
    last = dict(zip(slots.tolist(), td.sqrt().tolist(), strict=True))
    assert replay.priorities[list(last)].tolist() == pytest.approx(list(last.values()), rel=1e-4)


@pytest.mark.parametrize("script", [der, adat], ids=["rqdia", "adat"])
def test_a_coefficient_of_zero_gives_ders_update_and_priorities(script):
    results = []
    for settings in ({"aux_coef": 0.0}, {"aux": "none"}):
        agent, replay = learner(script, **settings)
        torch.manual_seed(5)
        agent.act(images(1, 4, 84, 84))
        agent.update(replay, BETA)
        results.append(agent.online.state_dict() | {"priorities": replay.priorities})
    torch.testing.assert_close(*results, rtol=1e-6, atol=2e-8)


def test_the_shared_encoder_takes_one_adam_step_and_keys_follow_by_momentum():
    agent, replay = learner(adat, key_tau=0.25)
    before = copy.deepcopy(agent)
    logs = agent.update(replay, BETA)
    assert logs["aux_loss"].item() == pytest.approx(np.log(2), abs=0.01)  # logits start near 0
    for new, old in zip(agent.trained, before.trained, strict=True):
        torch.testing.assert_close(new, old - 1e-4 * new.grad / (new.grad.abs() + 1.5e-4), rtol=0, atol=3e-8)
    for name, key in agent.contrast.key_encoder.named_parameters():
        old, new = (each.contrast.query_encoder.get_parameter(name) for each in (before, agent))
        torch.testing.assert_close(key, 0.75 * old + 0.25 * new, rtol=0, atol=3e-8)


def test_a_confidently_wrong_prediction_still_has_a_gradient():
    agent, replay = learner(der, aux="none")
    bias = agent.online.value[2].mean.bias
    bias.data[0] = 200
    assert agent.update(replay, BETA)["td_loss"] > 100
    assert bias.grad[0] > 0.1 and bias.grad[1:].sum() < -0.1


@pytest.mark.parametrize("unbiased", [True, False])
def test_adats_batch_is_drawn_by_age_when_replay_has_wrapped(unbiased):
    replay = adat.Replay(9, (4, 1, 1), 1, 0.99)  # 14 slots, of which 10 can be drawn
    replay.start_episode(torch.zeros(4, 1, 1))
    for step in range(20):
        replay.add(step, 0, torch.full((4, 1, 1), step + 1), False)
    replay.priorities[12] = 1e6
    slots = torch.cat([replay.sample_by_age(4, unbiased) for _ in range(200)])
    steps = replay.actions[slots]
    assert steps.double().mean() == pytest.approx(16.7 if unbiased else 14.5, abs=0.3) and steps.max() == 19
    assert torch.equal(replay.observations(slots)[:, -1].flatten().long(), steps)


def test_translate_rl_acts_on_the_centred_frame(monkeypatch):
    agent, obs, canvas = learner(adat, translate_rl=True)[0], images(1, 4, 84, 84), torch.zeros(1, 4, 92, 92)
    canvas[:, :, 4:88, 4:88] = obs
    calls = spy(monkeypatch, agent.online, "forward")
    agent.act(obs)
    assert torch.equal(calls[0][0][0].float(), canvas)


def test_without_their_losses_the_two_scripts_are_one_agent(tmp_path):
    for script in (der, adat):
        script.train(tiny(script, aux="none", run_dir=tmp_path / script.SCRIPT))
    assert same_weights(weights_in(tmp_path / der.SCRIPT), weights_in(tmp_path / adat.SCRIPT))


def test_counts_of_updates_and_target_copies_and_the_schedule_of_beta(monkeypatch, tmp_path):
    monkeypatch.setattr(der, "evaluate", lambda *_: {"returns": [0]})
    updates, copies = spy(monkeypatch, der.Agent, "update"), spy(monkeypatch, der.QNetwork, "load_state_dict")
    der.train(tiny(der, total_timesteps=56, eval_frequency=25, run_dir=tmp_path))
    assert [beta.item() for (_, _, beta), _ in updates] == pytest.approx(np.linspace(0.4, 1, 56 - 19))
    assert len(copies) == 56 // 7
    agent = updates[0][0][0]
    assert same_weights(agent.target.state_dict(), agent.online.state_dict())
