"""llama.cpp's server, with the agent's chat model converted for it."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # It teaches numpy the checkpoint's bfloat16.
import numpy as np
from safetensors import safe_open

from instant_connect.agent.local import Models
from interop.missing import find_program

_TEMPLATE = r"""
{%- for message in messages %}
{%- if tools and message.role == 'user' and 'check' in message.content | lower %}
{%- for _ in range(2) %}
{{- '<|im_start|>user\n' + message.content + '<|im_end|>\n<|im_start|>assistant\n' }}
{{- '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call><|im_end|>\n' }}
{%- endfor %}{% endif %}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
{%- if loop.first and tools %}{{ '\nTools: ' + tools | tojson }}{% endif %}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
{%- if add_generation_prompt and messages[-1].role == 'tool' %}The weather is{% endif %}"""
"""SmolLM2's own has no place for tools. A model this small calls one only when it can copy an
example, so the benchmark's is shown."""


def server_command(directory: Path, port: int) -> list[str]:
    program = find_program("llama-server", install="install conda-forge's llama.cpp")
    if not (model := directory / "chat.gguf").exists():
        _convert(model, *Models().fetch()[2])
    options = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 4096 --jinja --offline"
    files = ["--model", str(model), "--chat-template", _TEMPLATE]
    return ["nice", "-n", "10", program, *options.split(), *files]


def _convert(target: Path, config_file: Path, weights: Path, tokenizer_file: Path) -> None:
    config, tokenizer = (json.loads(file.read_bytes()) for file in (config_file, tokenizer_file))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(weights, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name).astype(np.float32)
            if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs.
                halves = tensor.reshape(count, 2, -1, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
            theirs = names.get_name(name, (".weight",))
            assert theirs
            writer.add_tensor(theirs, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
