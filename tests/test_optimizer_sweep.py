"""Each optimizer of three libraries equals one process, also across a resume, or is refused."""

import os
import warnings

import pytest

import anyshard
import optimizer_census as census
from anyshard.testing.conformance.harness import on_ranks
from backend_names import ENGINES

CLASSES = census.classes()
REFUSED = {
    "timm.Adahessian": "no graph",
    "pytorch_optimizer.AdaHessian": "no graph",
    "pytorch_optimizer.SophiaH": "no graph",
    "pytorch_optimizer.AdaLOMO": "from hooks",
    "pytorch_optimizer.LOMO": "from hooks",
    "pytorch_optimizer.DistributedMuon": "its own choice",
    "pytorch_optimizer.SafeFP16Optimizer": "must be a torch optimizer",
}
NOT_IN_PLAIN_TORCH = {"torch.SparseAdam", "pytorch_optimizer.DeMo", "pytorch_optimizer.GSAM"}
"""They need sparse gradients, other shapes, or a closure that returns more than the loss."""
SWEEP = bool(os.environ.get("ANYSHARD_SWEEP"))


@pytest.mark.parametrize("name", list(CLASSES)[:: 1 if SWEEP else 6])
@on_ranks()
def test_it_equals_one_process(name, tmp_path):
    warnings.simplefilter("ignore")

    def make(model):
        return census.made(CLASSES[name], model)

    if name in REFUSED:
        with pytest.raises(anyshard.AnyshardError, match=REFUSED[name]):
            census.run_and_resume(make, False, ENGINES, tmp_path)
        return
    by_closure = census.needs_closure(make)
    assert (by_closure is None) == (name in NOT_IN_PLAIN_TORCH)
    if by_closure is not None:
        census.run_and_resume(make, by_closure, ENGINES, tmp_path, steps=2)
