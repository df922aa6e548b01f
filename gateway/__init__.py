"""An OpenAI-compatible LLM server whose decoding features are plugins that run on every engine.

These names are the public API. Every module beneath is private.
"""

from gateway.affinity import Affinity
from gateway.api.body import Hint, RequestObject, read_object, read_tool
from gateway.api.tensors import read_embeddings
from gateway.backend import (
    Ability,
    Backend,
    Capabilities,
    Capacity,
    Feed,
    Fit,
    Generator,
    ModelInfo,
    Runner,
)
from gateway.batching import BatchClient, BatchRequest
from gateway.context import Caller, current_caller, omit
from gateway.decoding.branch import Branch
from gateway.decoding.choice import Choice
from gateway.decoding.companions import AuxiliaryModel, Companion
from gateway.decoding.drafts import BatchDrafter, Draft
from gateway.decoding.draws import Draw, Sample
from gateway.decoding.logits import Logits
from gateway.decoding.penalties import Penalties
from gateway.decoding.processors import LogitsProcessor, MaskProcessor
from gateway.decoding.search import Decoding, Drafter, Search
from gateway.decoding.top_logits import TopLogits
from gateway.engine.companion_model import CompanionModel
from gateway.engine.stepping.inline import InlineChoice
from gateway.engine.stepping.model_thread import ModelThread
from gateway.engine.stepping.stepper import Stepper
from gateway.errors import (
    ContextError,
    GatewayError,
    RequestError,
    SettingError,
    StartupError,
    UnsupportedError,
    spell_size,
)
from gateway.events import Delta, Event, Prompt, Token, Transform, Usage, Vectors
from gateway.exchange import Endpoint, Exchange, Upload
from gateway.features import KnownField, ReplyFormat, Thinking, Tool, Toolset
from gateway.generation import CacheScope, Chat, Embeddings, Generation, Markup, Sampling, Texts
from gateway.history import pack_reasoning, plain_part, unpack_reasoning, unread_note
from gateway.hookspecs import hookimpl
from gateway.local_models import LocalModel
from gateway.media import Attachment, Document, Hearing, Image, Speech, SplitImage, Tile, Vision
from gateway.messages import Message, ToolCall
from gateway.model import AuxiliaryName, Model
from gateway.models.budget import MemoryBudget, memory_budget, require_memory
from gateway.outline import Alternative, Aside, Constraint, Outline
from gateway.pipeline.config import GenerationConfig
from gateway.pipeline.output import Output
from gateway.pipeline.pipeline import Pipeline
from gateway.plugins.manager import PLUGIN_API_VERSION
from gateway.schemas import follow_reference
from gateway.server import Gateway, Outcome, Reply
from gateway.settings.schema import ModelSettings, cache_directory, state_directory
from gateway.text.tokenizer import Tokenizer
from gateway.text.turns import PART_FIELDS
from gateway.utils.concurrency import interleave
from gateway.utils.database import open_database, transaction

__all__ = [
    "PART_FIELDS",
    "PLUGIN_API_VERSION",
    "Ability",
    "Affinity",
    "Alternative",
    "Aside",
    "Attachment",
    "AuxiliaryModel",
    "AuxiliaryName",
    "Backend",
    "BatchClient",
    "BatchDrafter",
    "BatchRequest",
    "Branch",
    "CacheScope",
    "Caller",
    "Capabilities",
    "Capacity",
    "Chat",
    "Choice",
    "Companion",
    "CompanionModel",
    "Constraint",
    "ContextError",
    "Decoding",
    "Delta",
    "Document",
    "Draft",
    "Drafter",
    "Draw",
    "Embeddings",
    "Endpoint",
    "Event",
    "Exchange",
    "Feed",
    "Fit",
    "Gateway",
    "GatewayError",
    "Generation",
    "GenerationConfig",
    "Generator",
    "Hearing",
    "Hint",
    "Image",
    "InlineChoice",
    "KnownField",
    "LocalModel",
    "Logits",
    "LogitsProcessor",
    "Markup",
    "MaskProcessor",
    "MemoryBudget",
    "Message",
    "Model",
    "ModelInfo",
    "ModelSettings",
    "ModelThread",
    "Outcome",
    "Outline",
    "Output",
    "Penalties",
    "Pipeline",
    "Prompt",
    "Reply",
    "ReplyFormat",
    "RequestError",
    "RequestObject",
    "Runner",
    "Sample",
    "Sampling",
    "Search",
    "SettingError",
    "Speech",
    "SplitImage",
    "StartupError",
    "Stepper",
    "Texts",
    "Thinking",
    "Tile",
    "Token",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "Toolset",
    "TopLogits",
    "Transform",
    "UnsupportedError",
    "Upload",
    "Usage",
    "Vectors",
    "Vision",
    "cache_directory",
    "current_caller",
    "follow_reference",
    "hookimpl",
    "interleave",
    "memory_budget",
    "omit",
    "open_database",
    "pack_reasoning",
    "plain_part",
    "read_embeddings",
    "read_object",
    "read_tool",
    "require_memory",
    "spell_size",
    "state_directory",
    "transaction",
    "unpack_reasoning",
    "unread_note",
]
