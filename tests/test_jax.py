import pytest

from .helpers import python

PROGRAM = """
def step(batch):
    doubled = batch.reward.with_values(2 * batch.reward.values)
    return tj.Batch(batch, reward=doubled, lengths=doubled.lengths)

batch = tj.Batch(state={"x": np.ones(2)}, reward=tj.Ragged([1.0, 2.0, 3.0], [0, 1, 3]))
result = jax.jit(step)(batch)
assert (type(result), list(result)) == (tj.Batch, ["state", "reward", "lengths"])
assert isinstance(result.state["x"], jax.Array)
assert (result.reward.tolist(), result.lengths.tolist()) == ([[2], [4, 6]], [1, 2])
assert result.padded()[0].reward.tolist() == [[2, 0], [4, 6]]
paths = [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(batch)]
assert paths == ["['state']['x']", "['reward'].values", "['reward'].offsets"]
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import jax, trajectories as tj",
        "import trajectories as tj; assert 'jax' not in sys.modules; import jax",
    ],
    ids=["before", "after"],
)
def test_batches_pass_through_jit_whenever_jax_is_imported(imports):
    python("-c", f"import sys, numpy as np\n{imports}{PROGRAM}")
