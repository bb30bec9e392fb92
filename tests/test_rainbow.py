"""The Atari scripts' network, losses and update."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    adat,
    add_random_steps,
    assert_gradients,
    der,
    images,
    learner,
    same_weights,
    spy,
    tiny,
    weights_in,
)
from hypothesis import given
from hypothesis import strategies as st

SUPPORT = torch.linspace(-10, 10, 51, dtype=torch.float64)
BETA = torch.tensor(0.6)


def project(probs, returns, discounts):
    """Equation 7 of Bellemare et al. 2017."""
    moved = (returns.double()[:, None] + discounts.double()[:, None] * SUPPORT).clamp(-10, 10)
    return ((1 - (moved[:, None, :] - SUPPORT[:, None]).abs() / 0.4).clamp(0, 1) * probs[:, None, :]).sum(2)


def encode(encoder, obs):
    x = obs.double() / 255
    for layer in (encoder.conv1, encoder.conv2):
        x = F.conv2d(x, layer.weight.view(len(layer.weight), 5, 5, -1).permute(0, 3, 1, 2), layer.bias, 5).relu()
    return x.permute(0, 2, 3, 1).flatten(1)


def predict(network, obs):
    """Probabilities [N, A, Z] from real convolutions, in float64."""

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
    np.testing.assert_allclose(result.sum(1), 1, atol=1e-6)
    assert (result >= 0).all()
    if abs(returns[0]) + 10 * discount <= 10:
        np.testing.assert_allclose(result @ SUPPORT, returns + discount * (probs.double() @ SUPPORT), atol=1e-4)


@pytest.mark.parametrize("size", [84, 92])
def test_the_encoder_is_two_convolutions(size):
    encoder, obs = der.Encoder(), images(3, 4, size, size)
    torch.testing.assert_close(encoder(obs), encode(copy.deepcopy(encoder).double(), obs).float())


def test_noise_has_rank_one_is_redrawn_at_each_action_and_is_off_in_evaluation():
    agent, _ = learner(der)
    layer, obs, seen = agent.online.value[0], images(1, 4, 84, 84), []
    for _ in range(2):
        agent.act(obs)
        with torch.no_grad():
            seen.append((layer(torch.eye(576)) - layer(torch.zeros(576)) - layer.mean.weight.T).double())
    assert not torch.allclose(*seen) and torch.linalg.matrix_rank(seen[0], rtol=1e-4) == 1
    assert (seen[0] ** 2).mean().item() == pytest.approx(0.1**2 / 576 * 2 / np.pi, rel=0.25)  # E f(x)^2 = E|x|
    assert seen[0].sign().mean().abs() < 0.1
    agent.eval()
    quiet, state = agent.q_values(obs), torch.get_rng_state()
    agent.act(obs)
    assert torch.equal(state, torch.get_rng_state())
    agent.online.redraw_noise()
    assert torch.equal(agent.q_values(obs), quiet)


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
    for parameter in [*agent.online.parameters(), *agent.target.parameters()]:  # two networks, both with opinions
        parameter.data += 0.05 * torch.randn_like(parameter)
    replay.priorities[: replay.steps_added].uniform_(0.2, 2)
    agent.act(images(1, 4, 84, 84))
    reference, samples = copy.deepcopy(agent).double(), spy(monkeypatch, replay, "sample")
    views = spy(monkeypatch, script, "augment" if script is der else "random_translate")
    dictionaries = spy(monkeypatch, agent, "sample_dictionary") if script is adat else None
    logs = agent.update(replay, BETA)

    ((_, (slots, batch)),), rows = samples, range(6)
    for layer, drawn in zip(reference.target.noisy, agent.target.noisy, strict=True):
        assert drawn.noise_in.any()
        layer.noise_in, layer.noise_out = drawn.noise_in.double(), drawn.noise_out.double()
    obs, next_obs = (views[0][1], views[1][1]) if settings.get("translate_rl") else (batch.obs, batch.next_obs)
    best = (predict(reference.online, next_obs) @ SUPPORT).argmax(1)
    targets = project(predict(reference.target, next_obs)[rows, best], batch.returns, batch.discounts)
    probs = predict(reference.online, obs)
    td = -(targets * probs[rows, batch.actions].log()).sum(1)

    if agent.args.aux == "none":
        aux, loss = None, (batch.weights * td).mean()
    elif script is der:
        aug = predict(reference.online, views[0][1])
        aux = (((probs - aug) @ SUPPORT if "rqdia_target" in settings else probs.log() - aug.log()) ** 2).mean()
        loss = (batch.weights * (td + 30 * aux)).mean()
    else:
        contrast, ((_, (states, actions)),) = reference.contrast, dictionaries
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
def test_the_dictionary_is_drawn_by_age_when_replay_has_wrapped(unbiased):
    agent, replay = learner(adat, buffer_size=10, n_step=1, unbiased_sampling=unbiased)
    add_random_steps(adat, replay, 3)  # 15 steps in 10 slots
    replay.actions[:] = torch.tensor([10, 11, 12, 13, 14, 5, 6, 7, 8, 9])
    replay.priorities[5] = 1e6
    draws = [agent.sample_dictionary(replay) for _ in range(200)]
    assert torch.cat([steps for _, steps in draws]).double().mean() == pytest.approx(11.7 if unbiased else 9.5, abs=0.3)
    obs, steps = draws[0]
    assert torch.equal(obs, replay.frames[replay.stacks[steps % 10, 0]])


def test_translate_rl_acts_on_the_centred_frame():
    (agent, _), obs, canvas = learner(adat, translate_rl=True), images(1, 4, 84, 84), torch.zeros(1, 4, 92, 92)
    canvas[:, :, 4:88, 4:88] = obs
    torch.testing.assert_close(agent.q_values(obs), agent.online.q_values(agent.online(canvas)))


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
