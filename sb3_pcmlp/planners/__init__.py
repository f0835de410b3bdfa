"""Planners, by the name that ``planner=`` takes."""

from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.planners.shooting.cem import CemPlanner
from sb3_pcmlp.planners.shooting.mppi import MppiPlanner
from sb3_pcmlp.planners.trpo.planner import TrpoPlanner
from sb3_pcmlp.planners.trpo.q_planner import QTrpoPlanner

PLANNERS: dict[str, type[Planner]] = {
    "trpo-q": QTrpoPlanner,
    "trpo": TrpoPlanner,
    "mppi": MppiPlanner,
    "cem": CemPlanner,
}
