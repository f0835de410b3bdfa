"""PopArt (van Hasselt et al., 2016): a network predicts standardised values, whose scale follows its targets."""

import torch as th


@th.no_grad()
def follow(scale: th.Tensor, targets: th.Tensor, rate: float, head: tuple[th.Tensor, th.Tensor] | None) -> None:
    """
    Move the scale towards that of ``targets``, and change the last layer so that its predictions stay the same.

    :param scale: The mean and the standard deviation, which is 0 at first. The first call zeroes the layer, whose
        random slopes would mislead a policy. Targets that are not finite change nothing.
    :param head: The weight and the bias of the last layer, if it is linear
    """
    old_mean, old_std = scale.tolist()
    rate = rate if old_std > 0 else 1.0
    mean = old_mean + rate * (targets.mean().item() - old_mean)
    std = old_std + rate * ((targets - mean).double().square().mean().sqrt().item() - old_std)
    std = max(std, 1e-4 * abs(mean), 1e-30)
    if not (new := th.tensor([mean, std])).isfinite().all():
        return
    scale.copy_(new)
    if head is not None:
        weight, bias = head
        weight.mul_(old_std / std)
        bias.mul_(old_std / std).add_((old_mean - mean) / std if old_std > 0 else 0.0)
