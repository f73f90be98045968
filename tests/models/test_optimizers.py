import pytest
import torch
from torch import nn

from vistaray.models.config import Config
from vistaray.models.optimizers import clip_gradients, make_optimizer


@pytest.mark.parametrize("sparse", [True, False])
def test_rmsprop_is_tensorflows_and_leaves_unused_rows_alone(sparse):
    table = nn.Embedding(3, 1, sparse=sparse, _weight=torch.zeros(3, 1))
    optimizer = make_optimizer(table, Config(optimizer="rmsprop", lr=0.1))
    for rows in ([0, 0, 0], [1], [0]):
        optimizer.zero_grad()
        table(torch.tensor(rows)).sum().backward()
        clip_gradients(table.parameters(), 2.0)
        optimizer.step()
    first = 0.9 + 0.1 * 2**2  # the gradient of 3 is clipped to 2; no decay while row 1 is used
    expected = [-0.1 * 2 / first**0.5 - 0.1 / (0.9 * first + 0.1) ** 0.5, -0.1, 0]
    assert table.weight.ravel().tolist() == pytest.approx(expected, abs=1e-6)
