"""Stands in for TensorRT-LLM 1.2.1: transformers does the sums, and the library's quirks are kept.

It follows a reading of the library's source, and has never been held against the library itself.
"""

from tensorrt_llm.executor import LLM
from tensorrt_llm.llmapi import SamplingParams

__version__ = "1.2.1"
__all__ = ["LLM", "SamplingParams"]
