"""--bf16. Where the CPU lacks the instructions, torch emulates them, with the same rounding."""

import copy

import pytest
import torch

from helpers import drq, learner, name_of, ppo, same_weights, spy, stop_at, tiny, weights_in

each_script = pytest.mark.parametrize("script", [ppo, drq], ids=name_of)


def gradient(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


def test_ppos_gradient_is_near_float32s_and_its_first_ratio_near_1(monkeypatch):
    monkeypatch.setattr(
        torch.nn.init, "orthogonal_", lambda w, _: w.data.normal_(0, 0.2)
    )  # a policy that looks
    calls, gradients = spy(monkeypatch, ppo, "policy_loss"), []
    for bf16 in (False, True):
        agent, rollout = learner(ppo, bf16=bf16)
        logs = agent.update(rollout, torch.arange(16))
        gradients.append(gradient(agent))
        assert {x.dtype for x in [*logs.values(), *agent.parameters()]} == {torch.float32}
    assert 1e-4 < (gradients[0] - gradients[1]).norm() / gradients[0].norm() < 0.2
    assert calls[1][0][0].abs().max() < 1e-3


def test_rqdias_loss_is_not_rounding_noise_when_q_is_near_100():
    results = []
    for bf16 in (False, True):
        agent, replay = learner(drq, bf16=bf16, batch_size=8)
        for head in agent.critic.heads:
            head[-1].bias.data += 100
        agent.target = copy.deepcopy(agent.critic).requires_grad_(False)
        results.append(agent.update_critic(replay)[1] | {"gradient": gradient(agent.critic)})
    exact, rounded = results
    assert (
        rounded["q_values"] == pytest.approx(100, abs=1) and exact["aux_loss"] < 0.5**2 / 3
    )  # below bfloat16's step
    assert 0.98 < rounded["aux_loss"] / exact["aux_loss"] < 1.02
    assert 1e-4 < (exact["gradient"] - rounded["gradient"]).norm() / exact["gradient"].norm() < 0.2


def test_resume_stays_exact(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(drq, "evaluate", lambda *_: {"returns": [0.0]})
    settings = dict(total_timesteps=1500, action_repeat=250, learning_starts=2, bf16=True)
    drq.train(tiny(drq, **settings, run_dir=tmp_path / "whole"))
    stop_at(monkeypatch, drq, 1000)
    with pytest.raises(KeyboardInterrupt):
        drq.train(tiny(drq, **settings, run_dir=tmp_path / "broken"))
    drq.train(tiny(drq, **settings, run_dir=tmp_path / "broken"))
    assert same_weights(weights_in(tmp_path / "whole"), weights_in(tmp_path / "broken"))


@each_script
def test_a_cpu_without_the_instructions_is_refused(script, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with pytest.raises(script.RunError, match="no bfloat16 instructions"):
        script.train(tiny(script, bf16=True, run_dir=tmp_path / "run"))
    assert not list(tmp_path.iterdir())
