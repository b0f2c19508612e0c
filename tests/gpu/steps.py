"""Steps of a simulator on a GPU, in which each row says which environment and step it is."""

import torch

import raybuffer as rb

PLAIN = {
    "obs": rb.Field((48,), "float32"),
    "next_obs": rb.Field((48,), "float32"),
    "action": rb.Field((12,), "float32"),
    "reward": rb.Field((), "float32"),
    "terminated": rb.Field((), "bool"),
    "truncated": rb.Field((), "bool"),
}
SHARING = PLAIN | {
    "obs": rb.Field((48,), "float32", frames=4),
    "next_obs": rb.Field((48,), "float32", next_of="obs"),
}
VIEWS = [rb.Rows(), rb.NStep(3, 0.99), rb.Window(3), rb.Window(3, pad=True)]


def step(envs, t, episode=5):
    """Frame i of `obs` holds `t + i`, and 1,000 for each environment before its own."""
    env = torch.arange(envs, device="cuda")
    frames = (torch.arange(60, device="cuda") // 12 + t + 1000 * env[:, None]).float()
    return {
        "obs": frames[:, :48],
        "next_obs": frames[:, 12:],
        "action": frames[:, :12] * 2,
        "reward": frames[:, 0] / 2,
        "terminated": (env + t) % episode == 0,
        "truncated": torch.zeros(envs, dtype=torch.bool, device="cuda"),
    }


def filled(buffer, envs, steps=12, episode=5):
    """Gives the writer, still open."""
    writer = buffer.writer(streams=envs)
    for t in range(steps):
        writer.add(step(envs, t, episode))
    writer.flush()
    return writer


def assert_whole(batch):
    """For a batch of single rows."""
    obs = batch["obs"].cpu()
    assert torch.equal(obs - obs[:, :1], (torch.arange(48) // 12).float().expand_as(obs))
    assert torch.equal(batch["next_obs"].cpu(), obs + 1)
    assert torch.equal(batch["reward"].cpu(), obs[:, 0] / 2)
