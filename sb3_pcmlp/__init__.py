"""PC-MLP for Stable-Baselines3: model-based RL that explores with a policy cover."""

from sb3_pcmlp import legacy
from sb3_pcmlp.baselines.mbpo import MBPO
from sb3_pcmlp.baselines.pets import PETS
from sb3_pcmlp.diagnosis.report import LearningWarning
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.pcmlp import PCMLP
from sb3_pcmlp.policies import MlpPolicy, MultiInputPolicy
from sb3_pcmlp.sb3.callbacks import CoverCallback
from sb3_pcmlp.wrappers import VecCoverBonus

__all__ = [
    "MBPO",
    "PCMLP",
    "PETS",
    "CoverCallback",
    "LearningWarning",
    "MlpPolicy",
    "ModelEnv",
    "MultiInputPolicy",
    "VecCoverBonus",
]

legacy.install_names()
