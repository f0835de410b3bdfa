"""Planners, by the name that ``planner=`` takes."""

from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.planners.shooting.cem import CemPlanner
from sb3_pcmlp.planners.shooting.mppi import MppiPlanner
from sb3_pcmlp.planners.table import TablePlanner
from sb3_pcmlp.planners.trpo.planner import TrpoPlanner
from sb3_pcmlp.planners.trpo.slope_planner import SlopePlanner

PLANNERS: dict[str, type[Planner]] = {
    "trpo-slope": SlopePlanner,
    "trpo": TrpoPlanner,
    "mppi": MppiPlanner,
    "cem": CemPlanner,
    "table": TablePlanner,
}
