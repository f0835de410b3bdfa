"""Special cases, one folder each, behind :class:`~sb3_pcmlp.agent.extension.Extension`."""

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.goals import Goals
from sb3_pcmlp.extensions.images import Images
from sb3_pcmlp.extensions.inputs import Inputs
from sb3_pcmlp.extensions.limits import Limiter
from sb3_pcmlp.extensions.logs import Logs
from sb3_pcmlp.extensions.lookahead import LookingAhead
from sb3_pcmlp.extensions.masks import Masks
from sb3_pcmlp.extensions.plants import PlantChanges
from sb3_pcmlp.extensions.routes import Routes

#: From the outermost in. Saved agents hold these names.
EXTENSIONS: dict[str, type[Extension]] = {
    # First, so that no other extension can put an illegal action in the place of a legal one.
    "masks": Masks,
    "limits": Limiter,
    "plants": PlantChanges,
    "images": Images,
    "inputs": Inputs,
    "lookahead": LookingAhead,
    "goals": Goals,
    "logs": Logs,
    "routes": Routes,
}
