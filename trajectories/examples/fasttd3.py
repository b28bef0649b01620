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


def log_chances(critics: nn.ModuleList, state: Tensor, action: Tensor) -> Tensor:
    """Each critic's distribution of the return, over the same atoms: [2, B, ATOMS]."""
    inputs = torch.cat([state, action], -1)
    return torch.stack([critic(inputs) for critic in critics]).log_softmax(-1)


@torch.no_grad()
def act(actor: nn.Module, state: Tensor, noise: Tensor | float) -> Tensor:
    action = actor(state).tanh()
    return (action + noise * torch.randn_like(action)).clamp(-1, 1)


@torch.no_grad()
def projected(batch: tj.Batch, both: Tensor, atoms: Tensor) -> Tensor:
    """The more cautious distribution, moved by the reward, and shared among the atoms again."""
    values = both @ atoms
    chances = torch.where((values[0] < values[1])[:, None], both[0], both[1])
    # `discount` is 0 after a termination, and bootstraps wherever else the window ended.
    returns = batch.reward[:, None] + batch.discount[:, None] * atoms
    places = returns * (ATOMS - 1) / MOST_VALUE
    below = places.long().clamp(max=ATOMS - 2)
    above = chances * (places - below)
    shared = torch.zeros_like(chances).scatter_add_(1, below, chances - above)
    return shared.scatter_add_(1, below + 1, above)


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

    traces = tj.CircularTraces(ROWS * args.envs, num_envs=args.envs, device=args.device)
    sampler = tj.NStepBatchSampler(n=N, gamma=GAMMA, batch_size=args.batch_size, seed=args.seed)
    controller = tj.InsertSampleRatioController(UPDATES_PER_STEP / args.envs, WARM_UP * args.envs)
    normalize, device = tj.Normalize("state"), traces.device
    trajectory = tj.Trajectory(traces, sampler, controller, normalize)

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are too small for more to help
    actor = network(STATES, ACTIONS).to(device)
    critics = nn.ModuleList(network(STATES + ACTIONS, ATOMS) for _ in range(2)).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    atoms = torch.linspace(0, MOST_VALUE, ATOMS, device=device)
    actor_optimizer = torch.optim.Adam(actor.parameters(), LEARNING_RATE, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), LEARNING_RATE, fused=True)

    envs = SwingUp(args.envs, device)
    noise = 0.05 + 0.75 * torch.rand_like(envs.times)[:, None]  # each explores in its own measure
    for _ in tqdm(range(args.steps), unit="step", mininterval=0.5):
        state = envs.observe()
        action = act(actor, normalize.observation(state), noise)
        trajectory.push(state=state, action=action, **envs.step(action))  # the step's one wait
        for batch in trajectory:
            future = log_chances(targets, batch.next_state, act(actor, batch.next_state, 0.05))
            target = projected(batch, future.exp(), atoms)
            critic_optimizer.zero_grad()
            (-target * log_chances(critics, batch.state, batch.action)).sum(-1).mean().backward()
            critic_optimizer.step()
            if controller.sampled % 2 == 0:
                raw = actor(batch.state)
                values = log_chances(critics, batch.state, raw.tanh()).exp() @ atoms
                loss = SATURATION * raw.square().mean() - values.amin(0).mean()
                actor_optimizer.zero_grad()
                loss.backward(inputs=list(actor.parameters()))
                actor_optimizer.step()
            for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
                old.lerp_(new.detach(), TAU)

    envs = SwingUp(100, device)  # each cart's first episode counts, without noise
    returns, playing = torch.zeros_like(envs.times), torch.ones_like(envs.times)
    for _ in range(LENGTH):
        outcome = envs.step(act(actor, normalize.observation(envs.observe()), 0))
        returns += outcome["reward"] * playing
        playing *= ~outcome["terminated"]
    print(f"mean return: {returns.mean():.1f}")


if __name__ == "__main__":
    main()
