"""Every default, against the papers. Each script's page says where a default is a reading."""

import pytest

from helpers import adat, der, drq, learner, name_of, ppo

COMMON = dict(
    seed=1,
    run_dir=None,
    allow_edits=False,
    checkpoint_seconds=120,
    track=False,
    cuda=True,
    cudagraphs=False,
    gamma=0.99,
    aux_coef=1,
)
DER = dict(  # ADAT's Table 1; rQdia's Table 4
    env="ms_pacman",
    total_timesteps=100_000,
    eval_frequency=50_000,
    eval_episodes=10,
    sticky_actions=False,
    whole_frame=False,
    buffer_size=100_000,
    learning_starts=1_600,
    batch_size=32,
    n_step=20,
    v_min=-10,
    v_max=10,
    learning_rate=1e-4,
    max_grad_norm=10,
    target_network_frequency=2_000,
    priority_exponent=0.5,
    priority_beta=0.4,
)
DEFAULTS = {
    adat: DER | dict(aux="adat", unbiased_sampling=True, key_tau=0.001, translate_rl=False),
    der: DER | dict(aux="rqdia", augmentation="shift", rqdia_target="log-probs"),
    ppo: dict(  # ADAT's Table 2
        env="bigfish",
        bf16=False,
        total_timesteps=40_000_000,
        eval_frequency=4_000_000,
        eval_episodes=256,
        distribution_mode="easy",
        num_levels=200,
        action_repeat=None,
        frame_stack=2,
        normalize_rewards=False,
        aux="adat",
        aux_batch_size=32,
        key_tau=0.001,
        translate_rl=True,
        latent_size=50,
        num_envs=64,
        num_steps=256,
        num_minibatches=8,
        update_epochs=3,
        learning_rate=5e-4,
        gae_lambda=0.95,
        clip_coef=0.2,
        ent_coef=0.01,
        vf_coef=0.5,  # not the printed 0.01: see docs/adat_ppo_procgen.md
        max_grad_norm=0.5,
    ),
    drq: dict(  # rQdia's Table 3
        env="cheetah_run",
        bf16=False,
        total_timesteps=500_000,
        eval_frequency=100_000,
        eval_episodes=10,
        action_repeat=None,
        aux="rqdia",
        rqdia_action_fraction=1,
        rqdia_min_q=False,
        buffer_size=100_000,
        learning_starts=1_000,
        batch_size=128,
        learning_rate=1e-3,
        alpha_learning_rate=1e-4,
        initial_alpha=0.1,
        policy_frequency=2,
        target_network_frequency=2,
        tau=0.01,
        encoder_tau=0.05,
    ),
}


@pytest.mark.parametrize("script", DEFAULTS, ids=name_of)
def test_every_default_is_the_papers(script):
    assert vars(script.Args()) == COMMON | DEFAULTS[script] | {"exp_name": script.SCRIPT}


def test_what_is_no_flag():
    tasks = [
        "ball_in_cup_catch",
        "cartpole_swingup",
        "cheetah_run",
        "finger_spin",
        "reacher_easy",
        "walker_walk",
    ]
    assert [drq.make_env(drq.Args(env=task)).get_wrapper_attr("num_repeats") for task in tasks] == [
        4,
        8,
        4,
        2,
        4,
        2,
    ]
    assert [group["betas"] for group in learner(drq)[0].actor_optimizer.param_groups] == [
        (0.9, 0.999),
        (0.5, 0.999),
    ]
