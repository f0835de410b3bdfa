"""First-layer weights with which a small policy can tell the places on a route map apart."""

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_pcmlp.extensions.routes.map import RouteMap

# A unit's input changes by 1 over this many steps.
_EDGE_WIDTH = 12.0


@th.no_grad()
def sharpen(policy: ActorCriticPolicy, routes: RouteMap) -> None:
    """Make each first-layer unit of a new MLP policy a steep edge through a random landmark. Others are left alone."""
    if any(True for _ in policy.features_extractor.parameters()):
        return
    for name in ("policy_net", "value_net"):
        net = getattr(policy.mlp_extractor, name, None)
        layer = net[0] if isinstance(net, nn.Sequential) and len(net) else None
        if not (isinstance(layer, nn.Linear) and layer.bias is not None and layer.in_features == len(routes.is_place)):
            continue
        directions = th.randn(layer.out_features, routes.projection.shape[1], device=policy.device)
        slopes = nn.functional.normalize(directions, dim=1) @ routes.projection.T / _EDGE_WIDTH
        anchors = routes.states[th.randint(len(routes.states), (layer.out_features,))]
        layer.weight.copy_(th.where(routes.is_place, slopes, layer.weight))
        layer.bias.copy_(-(slopes * anchors).sum(dim=1))
