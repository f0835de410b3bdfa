"""Planners, by the name that ``planner=`` takes."""

from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.planners.cem import CemPlanner
from sb3_pcmlp.planners.mppi import MppiPlanner
from sb3_pcmlp.planners.trpo import TrpoPlanner

PLANNERS: dict[str, type[Planner]] = {"trpo": TrpoPlanner, "mppi": MppiPlanner, "cem": CemPlanner}
