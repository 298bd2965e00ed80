"""Builds an ONNX graph, with 8-bit weights, from a checkpoint of the Llama architecture.

That takes a few seconds at each start, and so the publisher's own files serve, without torch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_BLOCK = 64
_CONTRIB = "com.microsoft"


def cache_names(config: dict[str, Any]) -> list[str]:
    return [f"{kind}{n}" for n in range(config["num_hidden_layers"]) for kind in ("key", "value")]


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def build(config: dict[str, Any], tensor: Callable[[str], NDArray[Any]], positions: int) -> bytes:
    """It takes `embeddings`, the `last` index, the `total` length and each `past_` cache. It gives
    the `logits` after the last token, and each `present_` cache."""
    model = helper.make_model(
        helper.make_graph([], "llama", [], []),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB, 1)],
        ir_version=9,
    )
    graph = model.graph

    def constant(value: NDArray[Any]) -> str:
        name = f"constant{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def node(kind: str, *inputs: str, more: tuple[str, ...] = (), **attributes: Any) -> str:
        name = f"node{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name, *more], **attributes))
        return name

    def linear(x: str, *names: str) -> str:
        weight = np.concatenate([tensor(f"{name}.weight") for name in names]).astype(np.float32)
        rows, columns = weight.shape
        blocks = weight.reshape(rows, -1, _BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=2), 1e-12) / 127
        blocks /= scales[..., None]
        blocks += 128.5
        inputs = x, constant(blocks.astype(np.uint8)), constant(scales.ravel())
        sizes = {"K": columns, "N": rows, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        return node("MatMulNBits", *inputs, domain=_CONTRIB, **sizes)

    def norm(x: str, name: str) -> str:
        weight = constant(tensor(f"{name}.weight").astype(np.float32))
        return node("SimplifiedLayerNormalization", x, weight, epsilon=config["rms_norm_eps"])

    size = head_size(config)
    angles = np.outer(range(positions), config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    rotation = [constant(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]
    x = "embeddings"
    for n in range(config["num_hidden_layers"]):
        layer = f"model.layers.{n}"
        projections = (f"{layer}.self_attn.{part}_proj" for part in "qkv")
        attended = node(
            "GroupQueryAttention",
            linear(norm(x, f"{layer}.input_layernorm"), *projections),
            *("", "", f"past_key{n}", f"past_value{n}", "last", "total", *rotation),
            more=(f"present_key{n}", f"present_value{n}"),
            domain=_CONTRIB,
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            do_rotary=1,
        )
        x = node("Add", x, linear(attended, f"{layer}.self_attn.o_proj"))
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x = node("Add", x, linear(gated, f"{layer}.mlp.down_proj"))
    x = norm(node("Gather", x, constant(np.array([-1], np.int64)), axis=1), "model.norm")
    head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    graph.node.append(helper.make_node("Identity", [linear(x, head)], ["logits"]))

    value, cache = helper.make_tensor_value_info, [1, config["num_key_value_heads"], None, size]
    graph.input.append(value("embeddings", TensorProto.FLOAT, [1, None, config["hidden_size"]]))
    graph.input.extend(
        [value("last", TensorProto.INT32, [1]), value("total", TensorProto.INT32, [])]
    )
    graph.output.append(value("logits", TensorProto.FLOAT, None))
    for name in cache_names(config):
        graph.input.append(value(f"past_{name}", TensorProto.FLOAT, cache))
        graph.output.append(value(f"present_{name}", TensorProto.FLOAT, cache))
    return bytes(model.SerializeToString())
