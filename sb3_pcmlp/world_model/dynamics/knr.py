"""A kernelised nonlinear regulator (appendix A.1)."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.features import FEATURE_MAPS
from sb3_pcmlp.core.regression import averaged_projected_sgd, ridge_regression
from sb3_pcmlp.interfaces import Dynamics, FeatureMap, FitData

# Bounds the memory of a fit, which holds the features of all its samples in float64.
_MAX_FEATURE_VALUES = 2**24
# The median size of a standard Gaussian's values.
_GAUSSIAN_MEDIAN = 0.6745


class Knr(Dynamics):
    """
    The change of state is ``W φ(s, a)`` plus Gaussian noise, with ``φ`` fixed. Each fit starts from ``W = 0``.

    :param solver: ``"ridge"`` for the closed form, or ``"sgd"`` for Lemma 16's averaged projected SGD, which takes
        one step on each of ``gradient_steps * batch_size`` samples
    :param feature_map: ``"rff"``, ``"random_net"`` or a class. It is the model's own, not the cover's.
    :param feature_map_kwargs: Its options
    :param reg: Ridge regression's regulariser
    :param norm_bound: F: the radius of the ball that SGD projects ``W`` on
    :param step_size: SGD's; None takes the lemma's
    """

    weights: th.Tensor
    noise_std: th.Tensor

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        solver: str = "ridge",
        feature_map: str | type[FeatureMap] = "rff",
        feature_map_kwargs: dict | None = None,
        reg: float = 1e-4,
        norm_bound: float = 100.0,
        step_size: float | None = None,
    ) -> None:
        super().__init__()
        self.solver = checks.choice("solver", solver, ["ridge", "sgd"])
        self.reg = checks.number("reg", reg, exclusive=True)
        self.norm_bound = checks.number("norm_bound", norm_bound, exclusive=True)
        self.step_size = None if step_size is None else checks.number("step_size", step_size, exclusive=True)
        self.features = checks.build_part(
            "feature_map", feature_map, feature_map_kwargs or {}, FEATURE_MAPS, state_size + action_size
        )
        self.register_buffer("weights", th.zeros(state_size, self.features.n_features))
        self.register_buffer("noise_std", th.zeros(state_size))

    @staticmethod
    def inner_parts(options: Mapping[str, Any]) -> dict[str, tuple[type, dict[str, Any]]]:
        return {"feature_map_kwargs": (checks.part_class("feature_map", options["feature_map"], FEATURE_MAPS), {})}

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.features(th.cat([state, action], dim=-1)) @ self.weights.T

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        change = self(state, action)
        return change + self.noise_std * th.randn_like(change), th.zeros_like(change)

    @th.no_grad()
    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        limit = _MAX_FEATURE_VALUES // self.features.n_features
        if self.solver == "ridge":
            rows = th.randperm(len(data.state))[:limit]
        else:
            rows = th.multinomial(data.probability, min(gradient_steps * batch_size, limit), replacement=True)
        features, change = self.features(th.cat([data.state[rows], data.action[rows]], dim=-1)), data.change[rows]
        if self.solver == "ridge":
            self.weights.copy_(ridge_regression(features, change, self.reg))
        else:
            self.weights.copy_(averaged_projected_sgd(features.cpu(), change.cpu(), self.norm_bound, self.step_size))
        residuals = change - features @ self.weights.T
        # The median ignores the few steps that no smooth model fits, such as collisions.
        self.noise_std.copy_(residuals.abs().median(dim=0).values / _GAUSSIAN_MEDIAN)
        return {"dynamics_loss": residuals.norm(dim=1).mean().item()}
