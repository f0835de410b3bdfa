"""Dynamics models, by the name that ``dynamics=`` takes."""

from sb3_pcmlp.dynamics.ensemble import Ensemble
from sb3_pcmlp.dynamics.gaussian import GaussianEnsemble
from sb3_pcmlp.dynamics.knr import Knr
from sb3_pcmlp.interfaces import Dynamics

DYNAMICS: dict[str, type[Dynamics]] = {"ensemble": Ensemble, "gaussian": GaussianEnsemble, "knr": Knr}
