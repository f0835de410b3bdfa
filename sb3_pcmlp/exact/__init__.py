"""PC-MLP as Theorems 14 and 15 analyse it, for linear MDPs and KNRs with known features and rewards."""

from sb3_pcmlp.core.linalg import information_gain
from sb3_pcmlp.exact.algorithm import ExactPCMLP
from sb3_pcmlp.exact.knr import KNR
from sb3_pcmlp.exact.linear_mdp import LinearMDP
from sb3_pcmlp.exact.theorems import SampleSizes, information_gain_bound, knr_sample_sizes, linear_mdp_sample_sizes

__all__ = [
    "KNR",
    "ExactPCMLP",
    "LinearMDP",
    "SampleSizes",
    "information_gain",
    "information_gain_bound",
    "knr_sample_sizes",
    "linear_mdp_sample_sizes",
]
