"""Dynamics models, by the name that ``dynamics=`` takes."""

from sb3_pcmlp.interfaces import Dynamics
from sb3_pcmlp.world_model.dynamics.ensemble import Ensemble
from sb3_pcmlp.world_model.dynamics.gaussian import GaussianEnsemble
from sb3_pcmlp.world_model.dynamics.hybrid import HybridEnsemble
from sb3_pcmlp.world_model.dynamics.knr import Knr
from sb3_pcmlp.world_model.dynamics.noisy import NoisyEnsemble
from sb3_pcmlp.world_model.dynamics.table import Table

DYNAMICS: dict[str, type[Dynamics]] = {
    "hybrid": HybridEnsemble,
    "ensemble": Ensemble,
    "gaussian": GaussianEnsemble,
    "noisy": NoisyEnsemble,
    "knr": Knr,
    "table": Table,
}
