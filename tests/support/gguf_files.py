"""GGUF files: the converter's, and as other people's tools would have written them."""

import gguf

from gateway import ModelSettings
from gateway_llama_cpp import keys
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf

OURS = (keys.TOKENIZER_JSON, keys.END_TOKENS, keys.TEMPLATE_VARIABLES)


def convert(source, **options):
    return find_gguf(ModelSettings(source=str(source)), Options(**options))


def rewrite(source, target, **splitting):
    """Without the converter's own keys, so that llama.cpp's tokenizer is used."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "llama", **splitting)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in (*OURS, "general.architecture"):
            item_type = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
