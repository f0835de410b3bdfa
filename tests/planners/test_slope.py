"""The slope against finite differences and a closed form, and its way through sb3-contrib's ``train``."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import lambda_returns
from sb3_pcmlp.interfaces import Dynamics, Simulator
from sb3_pcmlp.planners.trpo import slope
from sb3_pcmlp.planners.trpo.bonus_policy import with_flag
from tests.envs import TINY_SLOPE, AnySpaces, Slider, distance_to_half, modelling, posed, same_weights, tiny, weights

GAMMA, DECAY, PUSH, EFFORT = 0.9, 0.9, 0.5, 0.3
CPU = th.device("cpu")


class Regulator(Simulator):
    """``s' = DECAY·s + PUSH·a``, at a cost of ``s² + EFFORT·a²``."""

    def advance(self, state, action):
        return DECAY * state + PUSH * action, th.zeros(len(state))

    def outcome(self, state, action, next_state):
        return -(state**2 + EFFORT * action**2)[:, 0], th.zeros(len(state), dtype=th.bool)


def cost_to_go(gain):
    """The ``p`` of ``V(s) = -p·s²``, for the policy ``a = -gain·s``."""
    return (1 + EFFORT * gain**2) / (1 - GAMMA * (DECAY - PUSH * gain) ** 2)


def linear_planner(action_space=None, **options):
    env = AnySpaces(spaces.Box(-1, 1, (1,)), action_space)
    arguments = {"gamma": GAMMA, "policy_kwargs": {"net_arch": []}, "buffer_size": 10, "seed": 0, "device": "cpu"}
    return PCMLP("MlpPolicy", env, planner_kwargs={"horizon": 10**6} | options, **arguments)._planner


def regulation():
    return Problem(Regulator(), th.linspace(-0.7, 0.7, 101)[:, None], 1.0)


def test_train_is_upstreams():
    assert slope.SlopeTRPO.train is TRPO.train


def test_the_slope_is_that_of_the_closed_form_action_value():
    planner, gain = linear_planner(n_envs=16), 0.4
    planner.newest.action_net.weight.data.fill_(-gain)
    planner.newest.log_std.data.fill_(-30)
    planner.trpo.critic = lambda inputs: -cost_to_go(gain) * inputs[:, 0] ** 2
    planner.episodes.begin(regulation())
    imagined = planner.trpo.imagine(planner.episodes, 5)
    state, action = imagined.inputs[..., 0], imagined.actions[..., 0]
    th.testing.assert_close(imagined.returns, -cost_to_go(gain) * state**2)
    of_q = -2 * EFFORT * action - 2 * GAMMA * cost_to_go(gain) * PUSH * (DECAY * state + PUSH * action)
    th.testing.assert_close(imagined.slopes[..., 0], GAMMA ** th.arange(5)[:, None] * of_q)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1], ids=["plain", "slope flipped"])
def test_planning_finds_the_gain_of_the_riccati_equation(sign, monkeypatch):
    evened, gains = slope._evened, np.linspace(0, 2, 2001)
    monkeypatch.setattr(slope, "_evened", lambda slopes: sign * evened(slopes))
    planner = linear_planner(n_envs=64, min_std=0.1, critic_arch=[32], target_kl=0.05)
    planner.plan_task(regulation(), 80, is_new=False)
    error = -planner.policy.action_net.weight.item() - gains[cost_to_go(gains).argmin()]
    assert (abs(error) < 0.05) == (sign > 0)


@pytest.mark.slow
def test_the_slope_in_a_learned_model_with_its_bonus_matches_finite_differences(monkeypatch):
    monkeypatch.setattr("sb3_pcmlp.world_model.dynamics.hybrid.fastest_dtype", lambda _: th.float32)
    options = TINY_SLOPE | {"n_envs": 32, "n_updates": 5, "min_std": 0.05, "horizon": 10**6}
    agent = modelling(Slider(), planner_kwargs=options, bonus_coef=15, gradient_steps=50).learn(100)
    # The slope leaves out how the size of the model's noise depends on the step.
    agent.world_model.dynamics.most_noise.zero_()
    planner = agent._planner
    problems, step = posed(agent)[:2], planner.episodes.step

    def imagined(nudge):
        nudges = iter([nudge, 0, 0, 0])
        monkeypatch.setattr(planner.episodes, "step", lambda action: step(action + next(nudges)))
        with seeded(CPU, 0):
            planner.episodes.begin(*problems)
            return planner.trpo.imagine(planner.episodes, 4)

    differences, plain = (imagined(1e-3).returns[0] - imagined(-1e-3).returns[0]) / 2e-3, imagined(0.0)
    is_free = plain.actions[0, :, 0].abs() < 1
    misses = (plain.slopes[0, :, 0] - differences)[is_free] / differences.abs().mean()
    # A few rollouts cross a kink of the policy, or a bound.
    assert is_free[:16].sum() > 8 < is_free[16:].sum() and misses.abs().quantile(0.8) < 0.005


def test_the_gradient_of_trpos_surrogate_is_the_slope():
    planner = linear_planner(spaces.Box(-1, 1, (3,)), n_envs=8)
    planner.episodes.begin(regulation())
    planner.episodes._has_varied[:] = True
    inputs, slopes = with_flag(th.randn(2, 8, 1), 0.0), th.randn(2, 8, 3)
    outputs = planner.learning.outputs(inputs.flatten(0, 1)).detach().requires_grad_()
    imagined = slope.Imagined(inputs, outputs.view(2, 8, 3), None, th.zeros(2, 8), slopes)
    samples = planner.trpo._as_samples(planner.episodes, imagined)
    ratios = (planner.learning.around(outputs).log_prob(samples.actions) - samples.old_log_prob).exp()
    (gradient,) = th.autograd.grad((samples.advantages * ratios).sum(), outputs)
    th.testing.assert_close(gradient, slopes.flatten(0, 1) / slopes.square().mean().sqrt())


class Prices(Simulator):
    """Each choice pays its price, under much noise."""

    def __init__(self, prices):
        self.prices = prices

    def advance(self, state, action):
        return state + th.randn_like(state), th.zeros(len(state))

    def outcome(self, state, action, next_state):
        return action @ self.prices + 10 * next_state[:, 0], th.zeros(len(state), dtype=th.bool)


@pytest.mark.parametrize("sizes", [[3], [2, 3]])
def test_the_slope_of_a_discrete_choice_is_its_advantage(sizes):
    planner, prices = linear_planner(spaces.MultiDiscrete(sizes), n_envs=8), th.arange(sum(sizes)) ** 2.0
    planner.newest.action_net.weight.data.zero_()
    planner.newest.action_net.bias.data.copy_(logits := th.linspace(1, -1, sum(sizes)))
    planner.episodes.begin(Problem(Prices(prices), th.zeros(1, 1), 1.0))
    slopes = planner.trpo.try_other_actions(planner.episodes, planner.trpo.imagine(planner.episodes, 2)).slopes
    parts = zip(prices.split(sizes), logits.split(sizes), strict=True)
    expected = th.cat([price - price @ logit.softmax(0) for price, logit in parts])
    th.testing.assert_close(slopes, expected.expand_as(slopes), atol=1e-4, rtol=0)


@pytest.mark.parametrize("illegal", [-1e4, -np.inf])
def test_lagging_logits_are_pulled_up_and_illegal_ones_are_left_alone(illegal):
    # With two others, a lag of ln(2 / 0.15) is free. Each 1.5 beyond it adds 2 to the slope, before centring.
    lag = np.log(2 / 0.15) + 1.5
    logits = th.tensor([[0.0, -1.0, -lag, illegal], [illegal, 5.0, illegal, illegal]]).float()
    slopes = slope._within_reach(th.tensor([[1.0, 0.0, 0.0, 9.0]] * 2), logits, logits > -5e3)
    th.testing.assert_close(slopes, th.tensor([[0.0, -1.0, 1.0, 0.0], [0.0, 0.0, 0.0, 0.0]]))


def test_a_return_stops_at_a_termination_and_takes_the_value_at_a_truncation():
    rewards, values = th.ones(3, 3), th.full((3, 3), 10.0)
    terminated, truncated = th.zeros(3, 3), th.zeros(3, 3, dtype=th.bool)
    terminated[1, 1], truncated[1, 2] = 0.25, True
    returns = lambda_returns(rewards, terminated, truncated, values, 0.5, 1.0)
    assert returns.T.tolist() == [[3, 4, 6], [2.625, 3.25, 6], [4, 6, 6]]
    assert lambda_returns(rewards, terminated, truncated, values, 0.5, 0.0)[0].tolist() == [6, 6, 6]


@pytest.mark.slow
@pytest.mark.parametrize("has_stand_in", [True, False], ids=["stand-in", "control"])
def test_a_numpy_reward_that_only_the_last_action_decides_gets_its_slope_from_the_stand_in(has_stand_in, monkeypatch):
    if not has_stand_in:
        monkeypatch.setattr("sb3_pcmlp.world_model.stand_in.StandIn.fit", lambda self: None)
    options = {"planner_kwargs": {"n_envs": 1024, "n_steps": 1}, "gradient_steps": 20, "gamma": 0.0, "bonus_coef": 0}
    agent = modelling(Slider(), reward_fn=lambda obs, action, _: np.abs(action[:, 0] - 0.5) < 0.2, **options).learn(100)
    actions = agent.predict(np.linspace(-0.5, 0.5, 5)[:, None], deterministic=True)[0]
    assert (np.abs(actions - 0.5) < 0.2).all() == has_stand_in


@pytest.mark.parametrize("options", [{}, {"reward_fn": distance_to_half}], ids=["learned", "given"])
def test_a_slope_that_is_not_finite_leaves_the_policy_and_the_critic_as_they_were(options, monkeypatch):
    agent = tiny(Slider(), **options).learn(40)
    draw = agent.world_model.dynamics.draw
    # The value is as it was, and the gradient is infinite.
    monkeypatch.setattr(agent.world_model.dynamics, "draw", lambda s, a: draw(s, a) + (a - a.detach()).sqrt())

    def planned():
        return {name: value for name, value in weights(agent).items() if name.startswith(("policy", "_planner"))}

    before = planned()
    with pytest.warns(UserWarning, match="was skipped"):
        agent.update()
    assert same_weights(planned(), before)


class InNumpy(Dynamics):
    """The slider's own."""

    def __init__(self, state_size, action_size):
        super().__init__()

    def forward(self, state, action):
        return th.as_tensor(1.7 * action.numpy())

    def fit(self, *_):
        return {}


class Detached(InNumpy):
    def forward(self, state, action):
        return 1.7 * action.detach()


@pytest.mark.slow
@pytest.mark.parametrize("dynamics", [InNumpy, Detached])
def test_a_users_model_with_no_gradient_is_planned_in_by_trying_actions(dynamics):
    options = {"planner_kwargs": {"n_envs": 32, "n_updates": 20}, "gradient_steps": 100, "gamma": 0.9, "bonus_coef": 0}
    agent, obs = modelling(Slider(), dynamics=dynamics, dynamics_kwargs={}, **options), np.array([[-0.5], [0], [1]])
    assert np.abs(agent.predict(obs, deterministic=True)[0]).max() < 0.1
    assert (agent.learn(300).predict(obs, deterministic=True)[0][:, 0] * [1, 1, -1] > 0.5).all()


def test_a_single_discrete_action_leaves_nothing_to_compare():
    assert tiny(AnySpaces(action_space=spaces.Discrete(1))).learn(20).predict(np.zeros(2))[0] == 0
