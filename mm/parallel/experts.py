"""A predictor's networks as one. Wan 2.2 A14B has two experts, each for a range of noise.

Every other model has a single one, which makes all of this a plain network.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.families.base import Expert, PredictorConfig
from mm.families.spec import ModelSpec
from mm.job import Job
from mm.loading.config import Config
from mm.loading.rounding import check_frozen_base
from mm.loading.training_adapters import read_training_adapters
from mm.loading.weights import fill_adapters, fill_base, open_weights
from mm.nn.model import Model
from mm.nn.predictor import Predictor
from mm.nn.tiles import Sparsity
from mm.objectives.base import Span
from mm.parallel.network import Network
from mm.transforms.order import Build, build_model
from mm.transforms.streaming import Slots
from mm.transforms.training_adapters import fill_training_adapters
from mm.weights.shards import local

log = logging.getLogger(__name__)


class Census(NamedTuple):
    """How many networks a config's predictor has."""

    trained: int
    idle: int  # frozen ones, which a run holds only for its previews
    total: int  # sampling loads them all
    first: PredictorConfig  # names the weights of the first one that trains

    @property
    def shares_slots(self) -> bool:
        """Whether streamed weights wait on the host while another network has its turn."""
        return self.trained + self.idle > 1


def census(config: Config) -> Census:
    experts = config.spec.predictor.experts()
    trained = [expert for expert in experts if expert.chosen]
    idle = len(experts) - len(trained) if config.preview else 0
    return Census(len(trained), idle, len(experts), trained[0].config)


def require_one_trained(config: Config, what: str) -> None:
    if census(config).trained > 1:
        raise UserError(f"{what} trains one expert. Set predictor.expert.")


def index_at(spec: ModelSpec, timestep: float) -> int:
    """Which of the predictor's networks denoises at this timestep, counted from high noise."""
    scale = spec.diffusion.num_train_timesteps
    experts = spec.predictor.experts()
    return next(n for n, expert in enumerate(experts) if timestep >= expert.noise[0] * scale)


def build_predictor(config: Config, expert: Expert) -> Predictor:
    """A predictor to train in one process, with its first weights. Nothing is compiled."""
    frozen = read_training_adapters(config, log.warning).get(expert.suffix)

    def fill(predictor: Model) -> None:
        fill_base(predictor, expert, config.train.seed)
        if config.lora:
            fill_adapters(predictor, expert, config)
        if frozen:
            fill_training_adapters(predictor, frozen, open_weights(expert, config.train.seed))

    build = Build(config, config.dtype, expert.config, training_adapters=frozen, eager=True)
    return build_model(expert.config.build(), build, fill)


class Experts(Network):
    """In training, the experts take turns, a whole step each, and this is the network whose turn
    it is. In sampling, `at` picks one by the timestep."""

    def __init__(
        self, job: Job, start_from: str | None = None, adapters: Sequence[str] = ()
    ) -> None:
        """The first weights are those of the checkpoint `start_from`, or else the config's.

        With a LoRA, each network has room for these further `adapters`.
        """
        self._job = job
        self._start_from = start_from
        # The job's checks have warned already.
        self._training_adapters = read_training_adapters(job.config, log.debug)
        self._experts = [
            expert
            for expert in job.config.spec.predictor.experts()
            if expert.chosen or job.config.preview
        ]
        slots = Slots() if census(job.config).shares_slots else None
        self._networks = [
            self._build(expert, expert.prefix, not expert.chosen, slots, adapters)
            for expert in self._experts
        ]
        self._turns = [index for index, expert in enumerate(self._experts) if expert.chosen]
        self._turn = self._turns[0]

    def __getattr__(self, name: str) -> Any:
        """The inherited methods work on the state of the network whose turn it is."""
        if "_turn" not in vars(self):
            raise AttributeError(name)
        return getattr(self._networks[self._turn], name)

    @property
    def trained(self) -> dict[str, Network]:
        """The networks that train, by the suffix of their names in a checkpoint."""
        return {self._experts[index].suffix: self._networks[index] for index in self._turns}

    @property
    def suffix(self) -> str:
        """The key in `trained` of the network whose turn it is."""
        return self._experts[self._turn].suffix

    @property
    def noise(self) -> Span:
        """The noise levels that this turn trains on."""
        return self._experts[self._turn].noise

    @property
    def first_weights(self) -> PredictorConfig:
        """Names the weights that this turn's network started from."""
        return self._origin(self._experts[self._turn]).config

    @property
    def sparsity(self) -> Sparsity | None:
        return self._networks[self._turn].sparsity

    @sparsity.setter
    def sparsity(self, sparsity: Sparsity | None) -> None:
        for network in self._networks:
            network.sparsity = sparsity

    def take_turn(self, step: int) -> None:
        """Steps count from 1."""
        self._turn = self._turns[(step - 1) % len(self._turns)]

    def turns(self) -> Iterator[None]:
        """Give each network that trains its turn."""
        for index in self._turns:
            self._turn = index
            yield

    def at(self, timestep: float) -> Network:
        return self._networks[index_at(self._job.config.spec, timestep)]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for network in self._networks:
                stack.enter_context(network.evaluating())
            yield

    def with_adapter(self, name: str | None) -> Network:
        return self._networks[self._turn].with_adapter(name)

    def copy(self, role: str, frozen: bool) -> Network:
        """Another network from the same first weights, whose weights are named after its role."""
        if len(self._turns) > 1:
            raise UserError(f"The {role} network needs one expert. Set predictor.expert.")
        return self._build(self._experts[self._turn], f"{role}.", frozen)

    def for_role(self, role: str, frozen: bool) -> Network:
        """Like `copy`, but with a LoRA it shares the frozen base, and takes no more memory."""
        if not self._job.config.lora:
            return self.copy(role, frozen)
        shared = self.with_adapter(None if frozen else role)
        pairs = zip(shared.parameters.values(), self.parameters.values(), strict=False)
        for weight, first in pairs:
            local(weight.detach()).copy_(local(first.detach()))
        return shared

    def _origin(self, expert: Expert) -> Expert:
        return expert.starting_from(self._start_from) if self._start_from else expert

    def _build(
        self,
        expert: Expert,
        prefix: str,
        frozen: bool,
        slots: Slots | None = None,
        adapters: Sequence[str] = (),
    ) -> Network:
        config = self._job.config
        origin = self._origin(expert)
        if (frozen or config.lora) and not self._job.done:
            check_frozen_base(origin, config.train.seed, config.dtype)
        return Network(
            self._job,
            expert.config.build,
            partial(self._fill, expert, frozen),
            prefix=prefix,
            frozen=frozen,
            weights=origin.config,
            slots=slots,
            adapters=adapters,
            training_adapters=self._training_adapters.get(expert.suffix),
        )

    def _fill(self, expert: Expert, frozen: bool, predictor: Model) -> None:
        """The weights that a checkpoint will set stay empty."""
        config = self._job.config
        resuming = self._job.done > 0
        if frozen or config.lora or not resuming:
            fill_base(predictor, self._origin(expert), config.train.seed)
        if config.lora and not frozen and not resuming:
            fill_adapters(predictor, self._origin(expert), config)
        if adapters := self._training_adapters.get(expert.suffix):
            base = open_weights(self._origin(expert), config.train.seed)
            fill_training_adapters(predictor, adapters, base)
