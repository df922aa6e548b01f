"""Libraries that are imported at their first use, so that `--quick` can collect every test."""

from importlib import import_module


class Lazy:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest probes each global of a test module.
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


torch, transformers = Lazy("torch"), Lazy("transformers")
chat_templates = Lazy("transformers.utils.chat_template_utils")
