"""TD3 as in FastTD3, all on one device: `python -m trajectories.examples.fasttd3`."""

import copy
import math
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser

import torch
from torch import Tensor, nn
from tqdm import tqdm

import trajectories as tj

STATES, ACTIONS, LENGTH = 5, 1, 200  # LENGTH is the most steps in an episode
GAMMA, N = 0.97, 3
LEARNING_RATE = 2e-3
WIDTH = 64  # of the hidden layers
ROWS = 1024  # that the traces keep of each environment
WARM_UP = 10  # steps of all environments before the first update
UPDATES_PER_STEP = 2
TAU = 0.1  # how far the target moves towards the critic in an update
SATURATION = 0.01  # the cost of actions far out on the tanh, where no gradient brings them back
ATOMS, MOST_VALUE = 41, 1 / (1 - GAMMA)  # a step earns at most 1


class SwingUp:
    """Carts that must swing their poles up, and hold them there, without leaving the track.

    A step earns from 0, with the pole hanging, to 1. A cart resets within the step that ends its
    episode, and nothing here waits for the device.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.hanging = torch.zeros(count, 4, device=device)  # place, speed, angle and spin
        self.hanging[:, 2] = math.pi
        self.carts, self.times = self.fresh(), torch.zeros(count, device=device)

    def fresh(self) -> Tensor:
        return self.hanging + 0.2 * torch.randn_like(self.hanging)

    def observe(self) -> Tensor:
        place, speed, angle, spin = self.carts.unbind(1)
        return torch.stack([place, speed, angle.cos(), angle.sin(), spin], 1)

    def step(self, action: Tensor) -> dict[str, Tensor]:
        """What came of it, with the true `next_state` of the carts that were then reset."""
        place, speed, angle, spin = self.carts.unbind(1)
        push = 10 * action[:, 0]
        speed, spin = speed + 0.05 * push, spin + 0.05 * (9.8 * angle.sin() - push * angle.cos())
        place, angle = place + 0.05 * speed, angle + 0.05 * spin
        self.carts, self.times = torch.stack([place, speed, angle, spin], 1), self.times + 1
        outcome = {"next_state": self.observe(), "reward": (1 + angle.cos()) / 2}
        outcome |= {"terminated": place.abs() > 3, "truncated": self.times == LENGTH}
        ended = outcome["terminated"] | outcome["truncated"]
        self.carts = torch.where(ended[:, None], self.fresh(), self.carts)
        self.times = self.times * ~ended
        return outcome


def network(inputs: int, outputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Critic(nn.Module):
    """Two networks, each with a distribution of the return over the same atoms."""

    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(network(STATES + ACTIONS, ATOMS) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Log-probabilities: [2, B, ATOMS]."""
        inputs = torch.cat([state, action], -1)
        return torch.stack([net(inputs) for net in self.nets]).log_softmax(-1)


class Agent:
    """An actor, a critic with its target copy, and their updates."""

    def __init__(self, device: torch.device) -> None:
        self.actor = network(STATES, ACTIONS).to(device)
        self.critic = Critic().to(device)
        self.target, self.updates = copy.deepcopy(self.critic), 0
        self.atoms = torch.linspace(0, MOST_VALUE, ATOMS, device=device)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)
            for net in (self.actor, self.critic)
        )

    @torch.no_grad()
    def act(self, state: Tensor, noise: Tensor | float) -> Tensor:
        action = self.actor(state).tanh()
        return (action + noise * torch.randn_like(action)).clamp(-1, 1)

    @torch.no_grad()
    def targets(self, batch: tj.Batch) -> Tensor:
        """The more cautious distribution, moved by the reward, and shared among the atoms again."""
        both = self.target(batch.next_state, self.act(batch.next_state, 0.05)).exp()
        values = both @ self.atoms
        chances = torch.where((values[0] < values[1])[:, None], both[0], both[1])
        # `discount` is 0 after a termination, and bootstraps wherever else the window ended.
        returns = batch.reward[:, None] + batch.discount[:, None] * self.atoms
        places = returns * (ATOMS - 1) / MOST_VALUE
        below = places.long().clamp(max=ATOMS - 2)
        above = chances * (places - below)
        shared = torch.zeros_like(chances).scatter_add_(1, below, chances - above)
        return shared.scatter_add_(1, below + 1, above)

    def learn(self, batch: tj.Batch) -> None:
        self.critic_optimizer.zero_grad()
        (-self.targets(batch) * self.critic(batch.state, batch.action)).sum(-1).mean().backward()
        self.critic_optimizer.step()
        self.updates += 1
        if self.updates % 2 == 0:
            raw = self.actor(batch.state)
            values = self.critic(batch.state, raw.tanh()).exp() @ self.atoms
            loss = SATURATION * raw.square().mean() - values.amin(0).mean()
            self.actor_optimizer.zero_grad()
            loss.backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
        with torch.no_grad():
            for old, new in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                old.lerp_(new, TAU)


def train(agent: Agent, trajectory: tj.Trajectory, envs: SwingUp, steps: int) -> None:
    noise = 0.05 + 0.75 * torch.rand_like(envs.times)[:, None]  # each explores in its own measure
    for _ in tqdm(range(steps), unit="step", mininterval=0.5):
        state = envs.observe()
        action = agent.act(trajectory.transform.observation(state), noise)
        trajectory.push(state=state, action=action, **envs.step(action))  # the step's one wait
        for batch in trajectory:
            agent.learn(batch)


def evaluate(agent: Agent, normalize: tj.Normalize, envs: SwingUp) -> float:
    """The mean return without noise over each cart's first episode."""
    returns, playing = torch.zeros_like(envs.times), torch.ones_like(envs.times)
    for _ in range(LENGTH):
        outcome = envs.step(agent.act(normalize.observation(envs.observe()), 0))
        returns += outcome["reward"] * playing
        playing *= ~outcome["terminated"]
    return float(returns.mean())


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=2_000, help="steps of every environment")
    parser.add_argument("--envs", type=int, default=128, help="environments side by side")
    parser.add_argument("--batch-size", type=int, default=512, help="steps in a batch")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()
    if min(args.steps, args.envs, args.batch_size) < 1:
        parser.error("--steps, --envs and --batch-size must be positive.")

    try:
        traces = tj.CircularTraces(ROWS * args.envs, num_envs=args.envs, device=args.device)
        trajectory = tj.Trajectory(
            traces,
            tj.NStepBatchSampler(n=N, gamma=GAMMA, batch_size=args.batch_size, seed=args.seed),
            tj.InsertSampleRatioController(UPDATES_PER_STEP / args.envs, WARM_UP * args.envs),
            normalize := tj.Normalize("state"),
        )
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are too small for more to help
    agent = Agent(traces.device)
    train(agent, trajectory, SwingUp(args.envs, traces.device), args.steps)
    print(f"mean return: {evaluate(agent, normalize, SwingUp(100, traces.device)):.1f}")


if __name__ == "__main__":
    main()
