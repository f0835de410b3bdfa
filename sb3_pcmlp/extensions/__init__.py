"""Special cases, one folder each, behind :class:`~sb3_pcmlp.agent.extension.Extension`."""

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.goals import Goals
from sb3_pcmlp.extensions.images import Images
from sb3_pcmlp.extensions.limits import Limiter
from sb3_pcmlp.extensions.logs import Logs
from sb3_pcmlp.extensions.masks import Masks
from sb3_pcmlp.extensions.routes import Routes

#: In the order in which their hooks are called. Saved agents hold these names.
EXTENSIONS: dict[str, type[Extension]] = {
    # First, since it sets the costs that the others plan with.
    "limits": Limiter,
    "images": Images,
    "logs": Logs,
    "routes": Routes,
    "goals": Goals,
    # Last, so that no other extension can put an illegal action in the place of a legal one.
    "masks": Masks,
}
