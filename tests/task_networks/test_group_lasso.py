import torch

from arcring.task_networks.networks import GroupLassoAdam


def test_unused_groups_become_exactly_zero_and_networks_are_independent():
    generator = torch.Generator().manual_seed(0)
    inputs, truth = torch.randn(200, 6, generator=generator), torch.tensor([0, 0, 2.0, -1.0, 0, 0])
    weights = torch.zeros(2, 1, 6, requires_grad=True)
    penalties = torch.tensor([[0.2, 0.2, 0.2], [0.2, torch.inf, 0.2]])
    optimizer = GroupLassoAdam(weights, torch.tensor([0, 0, 1, 1, 2, 2]), penalties, torch.full((2, 6), 0.01))
    for step in range(400):
        (weights @ inputs.T - inputs @ truth).square().mean(2).sum().backward()
        optimizer.step(0.05 * (1 - step / 400))
    assert torch.allclose(weights[0, 0], truth, atol=0.03)
    assert (weights[0, 0] != 0).tolist() == (truth != 0).tolist()
    assert not weights[1, 0, 2:4].any() and weights.isfinite().all()
