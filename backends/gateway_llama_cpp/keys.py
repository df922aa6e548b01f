"""GGUF keys that the converter writes so that a model tokenises and ends as in transformers."""

TOKENIZER_JSON = "tokenizer.huggingface.json"
END_TOKENS = "gateway.end_tokens"
TEMPLATE_VARIABLES = "gateway.template_variables"
