"""What a backend supplies: a `Runner`, or a `Generator` that schedules for itself."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel

from gateway.decoding.arrays import Floats
from gateway.decoding.drafts import Draft
from gateway.decoding.draws import Draw, Sample, sample_on_host
from gateway.decoding.logits import Logits
from gateway.decoding.search import Decoding
from gateway.events import Event
from gateway.generation import Generation
from gateway.media import Hearing, Tile, Vision
from gateway.settings.schema import ModelSettings
from gateway.text.tokenizer import Tokenizer

Ability: TypeAlias = Literal["chat", "embed", "rerank", "see", "hear"]


@dataclass(frozen=True)
class Capacity:
    """A runner's limits. The engine never exceeds them."""

    context_length: int
    """The longest sequence."""
    tokens: int
    """Positions held at once, at least `context_length`. A prefix that forks share counts once."""
    sequences: int
    """Sequences held at once. Their ids are `range(sequences)`."""
    batch_tokens: int
    """Tokens in one `forward`."""
    batch_logits: int
    """Rows of logits from one `forward`."""
    can_trim: bool = True
    """False where state cannot be rolled back, as in a recurrent model."""
    embedding_width: int | None = None
    """The width of the rows that it takes in place of tokens. None if it takes none."""
    _: KW_ONLY
    can_save: bool = False
    """Whether it has `save` and `restore`, and where it cannot always trim, checkpoints."""
    window: int | None = None
    """Set if some layers keep only this many positions, so that `trim` has a limited reach."""
    idle_tokens: int | None = None
    """Set if tokens slow every pass just by being held. Finished prompts beyond this are saved."""
    undo_tokens: int = 0
    """Without `can_trim`: straight after a pass of one feed, which has at most one token more than
    this, `trim` can take back all but its first token. That spares a draft its checkpoint."""
    has_draft_head: bool = False
    """Whether it has `predict`."""
    can_interrupt: bool = False
    """Whether it has `try_forward`."""
    token_bytes: float = 0
    """What the KV cache takes for a position and for a sequence. Only the metrics use these."""
    sequence_bytes: float = 0

    def bytes_for(self, tokens: int, sequences: int) -> int:
        return int(tokens * self.token_bytes + sequences * self.sequence_bytes)

    @property
    def can_roll_back(self) -> bool:
        return self.can_trim or self.can_save

    @property
    def trims_freely(self) -> bool:
        return self.can_trim and self.window is None


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens to append to one sequence."""

    sequence: int
    position: int
    """Of the first token, which is also how many the sequence holds so far."""
    tokens: Sequence[int]
    logits: int
    """Return the logits that follow this many of the last tokens. May be 0."""
    embeddings: Floats | None = None
    """A row to read in place of each token, whose ids are then 0: transformers' `inputs_embeds`."""
    _: KW_ONLY
    tile: Tile | None = None
    """Set if the embeddings are rows of this tile of an image, from `tile_offset` on."""
    tile_offset: int = 0
    adapter: str | None = None
    """One of the runner's `adapters`. A batch may have several, and a sequence keeps to one."""


class Runner(ABC):
    """A model, one step at a time. Once loaded, only the engine's thread calls it."""

    tokenizer: Tokenizer
    capacity: Capacity
    tolerance: float = 0.01
    """How far rounding may move a logprob when batches differ. Raise it below float32."""
    architecture: Mapping[str, float] = {}
    """Those sizes of the model that it knows, under transformers' names, such as `hidden_size`."""
    sampling_defaults: Mapping[str, float] = {}
    """What the model's publisher recommends, as fields of `Sampling`. For `model_defaults`."""
    vision: Vision | None = None
    """Set if it reads images."""
    hearing: Hearing | None = None
    """Set if its prompts are `Speech`."""
    adapters: Set[str] = frozenset()
    """The names of those of the model's `adapters` that it has loaded."""
    fingerprint: str | None = None
    """Must change with all that a saved state depends on. Without it, none is written to disk."""

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Run one batch, with no sequence in it twice. The caller keeps the rows, in order.

        If this raises, the engine releases every sequence of the batch.
        """

    @abstractmethod
    def fork(self, source: int, target: int) -> None:
        """Make the empty sequence `target` continue from all that `source` holds."""

    @abstractmethod
    def release(self, sequence: int) -> None:
        """Make a sequence empty. It may be so already."""

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def sample_batch(self, draws: Sequence[Draw]) -> Sequence[Sample | None]:
        """Sample for a whole pass. Override this to keep the rows on a device, and wait only once.

        Answer None for a row with no finite logit left. Its request draws again, on the host.
        """
        return sample_on_host(draws)

    def try_forward(self, feeds: Sequence[Feed], stop: bytearray) -> list[Logits] | None:
        """As `forward`, but gives None, and changes no sequence, if `stop` is set meanwhile.

        Another thread sets its first byte. Its second is 0, so that C can read it as a string.
        """
        raise NotImplementedError

    def trim(self, sequence: int, length: int) -> None:
        """Keep the first `length` tokens. Needed where `capacity.can_trim`."""
        raise NotImplementedError

    def can_trim_to(self, sequence: int, length: int) -> bool:
        """Override this where a sliding window may have dropped what that position attends to."""
        return self.capacity.can_trim

    def save(self, sequence: int) -> memoryview:
        """A copy of all that a sequence holds. Needed, with the next two, where `can_save`."""
        raise NotImplementedError

    def state_size(self, sequence: int) -> int:
        """About how many bytes `save` would give."""
        raise NotImplementedError

    def restore(self, sequence: int, state: memoryview) -> None:
        """Fill an empty sequence from a state. If this raises, the engine releases the sequence."""
        raise NotImplementedError

    def checkpoint(self, sequence: int) -> memoryview:
        """A copy of the part of a sequence that `trim` cannot take back to where it is now."""
        raise NotImplementedError

    def roll_back(self, sequence: int, length: int, checkpoint: memoryview) -> None:
        """Keep the first `length` tokens, with the checkpoint that was taken after those."""
        raise NotImplementedError

    def predict(self, feeds: Sequence[Feed]) -> Sequence[Logits | None]:
        """A cheap guess at the row after each feed, as from an MTP head. No sequence changes."""
        raise NotImplementedError

    def clock(self) -> float:
        """Seconds, by which the engine measures what a pass costs. A simulation overrides it."""
        return time.perf_counter()

    def embed(self, tokens: Sequence[int]) -> Floats:
        """The rows that mean these tokens. Needed where `capacity.embedding_width` is set."""
        raise NotImplementedError


class Generator(ABC):
    """A model that serves whole generations. The engine makes one of every `Runner`."""

    tokenizer: Tokenizer | None = None
    tolerance: float = 0.01
    """As for a runner."""
    architecture: Mapping[str, float] = {}
    """As for a runner, and the context as `max_length`."""
    sampling_defaults: Mapping[str, float] = {}
    """As for a runner."""
    adapters: Set[str] = frozenset()
    """As for a runner."""
    sees_images: bool = False
    hears: bool = False
    """Whether it takes `Speech`."""
    reranks: bool = False
    """Whether it takes `Texts` that have a `query`."""
    generates: bool = True
    embeds: bool = False
    """Whether it takes `Texts`, and answers them with `Vectors`."""
    checks_drafts: bool = False
    """Whether it runs `Decoding.drafter` in this process."""
    draft_head: Callable[[Sequence[Draft]], Mapping[int, Logits]] | None = None
    """For a drafter: the model's own guess at the next row of some drafts, by their places."""
    renders_chats: bool = False
    """Whether it applies a chat template of its own, and parses the reply, unless it `steps`."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        """Open for as long as there are requests, on their event loop."""
        return nullcontext()

    async def healthy(self) -> bool:
        return True

    def gauges(self) -> Mapping[str, int]:
        """Those that it knows of `running`, `waiting`, `cache_tokens` and `cache_capacity`.

        It may be called on any thread.
        """
        return {}

    async def claims(self, generation: Generation) -> Set[str]:
        """The plugins' fields that it will honour by itself. They move to `generation.native`."""
        return frozenset()

    def steps(self, generation: Generation, decoding: Decoding) -> bool:
        """Whether this request will go a token at a time, through a `Stepper`."""
        return False

    @abstractmethod
    def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Entering starts the work, or raises for all that cannot be honoured. Leaving cancels."""

    @abstractmethod
    def close(self) -> None:
        """Fail open generations and free the model."""


@dataclass(frozen=True)
class Capabilities:
    """What a loaded model can do, as its `Generator` declared it."""

    generates: bool
    embeds: bool
    reranks: bool
    sees_images: bool
    hears: bool
    checks_drafts: bool
    renders_chats: bool

    @classmethod
    def of(cls, generator: Generator) -> Self:
        return cls(*(getattr(generator, each.name) for each in fields(cls)))

    @property
    def abilities(self) -> tuple[Ability, ...]:
        has: dict[Ability, bool] = {
            "chat": self.generates and not self.hears,
            "embed": self.embeds,
            "rerank": self.reranks,
            "see": self.sees_images,
            "hear": self.hears,
        }
        return tuple(name for name in has if has[name])


@dataclass(frozen=True)
class ModelInfo:
    """What a model's files say of it, before it loads."""

    abilities: tuple[Ability, ...]
    """Empty for what is no language model, such as an adapter or a classifier of images."""
    context_length: int | None = None
    has_chat_template: bool = True


@dataclass(frozen=True)
class Fit:
    """How well a backend suits a model on this machine. `backend: auto` takes the highest rank."""

    rank: int
    """0 if it cannot serve it, 1 if it can, 2 if it is fast, 3 if nothing could do better."""
    reason: str
    """For the log, or for the error if no backend can."""


@dataclass(frozen=True)
class Backend:
    name: str
    """What `backend:` calls it."""
    options: type[BaseModel]
    """Validates a model's `options`."""
    load: Callable[[ModelSettings, Any], Runner | Generator]
    """Takes a model's settings and its validated options. Import the engine here, not before."""
    fit: Callable[[ModelSettings], Fit] = lambda settings: Fit(0, "it is used only when named")
    """Asked by `backend: auto`, whether or not the engine is installed."""
    missing: Callable[[], str | None] = lambda: None
    """What to install, if the engine is not here."""
    devices: Callable[[], str] = lambda: ""
    """For `gateway doctor`: imports the engine, and says what it can run on."""
    inspect: Callable[[ModelSettings], ModelInfo | None] | None = None
    """For a backend that reads a model's files. It must be quick, and must not use the network."""
    fetch: Callable[[ModelSettings, Any], object] | None = None
    """Downloads all that `load` will need. It takes the same arguments."""
