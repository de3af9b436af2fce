"""`keras.applications` at full size, and keras-hub's backbones at toy sizes. No weight is made."""

import functools
import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import jax

import jinit
from benchmarks.survey.subject import (
    ATTENTION,
    BRANCH,
    TWO_BRANCHES,
    Expected,
    Parts,
    PartsByClass,
    Subject,
    count_parts,
)

os.environ["KERAS_BACKEND"] = "jax"

# ConvNeXt and Inception-ResNet add with an operator, but scale each branch with a layer.
_APPLICATIONS: dict[str, PartsByClass] = {
    "VGG16": {},
    "ResNet50": {"Add": BRANCH},
    "ResNet50V2": {"Add": BRANCH},
    "DenseNet121": {},
    "InceptionV3": {},
    "InceptionResNetV2": {"CustomScaleLayer": BRANCH},
    "Xception": {"Add": BRANCH},
    "MobileNetV2": {"Add": BRANCH},
    "MobileNetV3Small": {"Add": BRANCH},
    "EfficientNetB0": {"Add": BRANCH},
    "EfficientNetV2B0": {"Add": BRANCH},
    "ConvNeXtTiny": {"LayerScale": BRANCH},
}


def _decoder(layer: Any) -> Parts:
    return Parts(branches=3 if layer._cross_attention_layer else 2)


_TRANSFORMER: PartsByClass = {
    "TransformerEncoder": TWO_BRANCHES,
    "TransformerDecoder": _decoder,
    "MultiHeadAttention": ATTENTION,
    "CachedMultiHeadAttention": ATTENTION,
}


def _blocks(block: str, attention: str) -> PartsByClass:
    return {block: TWO_BRANCHES, attention: ATTENTION}


_BACKBONES: dict[str, PartsByClass] = {
    "Bert": _TRANSFORMER,
    "GPT2": _TRANSFORMER,
    "OPT": _TRANSFORMER,
    "Bart": _TRANSFORMER,
    "T5": {
        "T5TransformerLayer": lambda layer: Parts(branches=3 if layer.is_decoder else 2),
        "T5MultiHeadAttention": ATTENTION,
    },
    "Llama": _blocks("LlamaTransformerDecoder", "LlamaAttention"),
    "Gemma": _blocks("GemmaDecoderBlock", "CachedGemmaAttention"),
    "Mistral": _blocks("MistralTransformerDecoder", "CachedMistralAttention"),
    "Mixtral": _blocks("MixtralTransformerDecoder", "CachedMixtralAttention"),
    "Qwen3": _blocks("Qwen3TransformerDecoder", "Qwen3Attention"),
    "QwenMoe": _blocks("QwenMoeTransformerDecoder", "QwenMoeAttention"),
    "Phi3": _blocks("Phi3Decoder", "Phi3Attention"),
    "Bloom": _blocks("BloomDecoder", "BloomAttention"),
    "Falcon": _blocks("FalconTransformerDecoder", "FalconAttention"),
    "GPTNeoX": _blocks("GPTNeoXDecoder", "GPTNeoXAttention"),
    "GptOss": _blocks("GptOssTransformerDecoder", "GptOssAttention"),
    "DebertaV3": _blocks("DisentangledAttentionEncoder", "DisentangledSelfAttention"),
    "ViT": _blocks("ViTEncoderBlock", "MultiHeadAttention"),
    "DINOV2": _blocks("DINOV2Layer", "MultiHeadAttention"),
}
_TOY_SIZES = {
    "vocabulary_size": 50,
    "num_layers": 2,
    "hidden_dim": 32,
    "head_dim": 8,
    "num_experts": 4,
    "num_key_value_heads": 2,
    "patch_size": 4,
    "image_shape": (16, 16, 3),
    **dict.fromkeys(["num_heads", "num_query_heads", "num_attention_heads"], 4),
    **dict.fromkeys(["intermediate_dim", "mlp_dim", "moe_intermediate_dim"], 48),
    "shared_expert_intermediate_dim": 40,
}
_LENGTH = 6


def applications() -> dict[str, Callable[[], Subject]]:
    import keras

    def load(name: str) -> Subject:
        make = functools.partial(getattr(keras.applications, name), weights=None)
        return _subject(make, _APPLICATIONS[name], length=224)

    return {name: functools.partial(load, name) for name in _APPLICATIONS}


def backbones() -> dict[str, Callable[[], Subject]]:
    import keras_hub

    def load(name: str) -> Subject:
        backbone = getattr(keras_hub.models, f"{name}Backbone")
        accepted = inspect.signature(backbone.__init__).parameters
        sizes = {option: size for option, size in _TOY_SIZES.items() if option in accepted}
        return _subject(functools.partial(backbone, **sizes), _BACKBONES[name], length=_LENGTH)

    return {name: functools.partial(load, name) for name in _BACKBONES}


def _subject(make: Callable[[], Any], by_class: PartsByClass, length: int) -> Subject:
    import keras

    with keras.StatelessScope(initialize_variables=False):
        model = make()
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    names = {id(each): f"{number}:{each.path}" for number, each in enumerate(variables)}
    params = {names[id(each)]: jax.ShapeDtypeStruct(each.shape, each.dtype) for each in variables}

    def apply(params: dict[str, jax.Array], inputs: Any) -> Any:
        values = [(each, params[names[id(each)]]) for each in variables]
        with keras.StatelessScope(values, initialize_variables=False):
            return model(inputs)

    def example(tensor: Any) -> jax.ShapeDtypeStruct:
        shape = (2, *(size or length for size in tensor.shape[1:]))
        return jax.ShapeDtypeStruct(shape, tensor.dtype)

    layers = model._flatten_layers()
    leaves = {}
    for layer in layers:
        for variable in layer._trainable_variables + layer._non_trainable_variables:
            expected = _expected(layer, variable)
            if expected:
                leaves[names[id(variable)]] = expected
    inputs = jax.tree.map(example, model.input)
    return Subject(
        trace=lambda: jinit.trace(apply, inputs, params=params),
        leaves=leaves,
        parts=count_parts(layers, by_class),
    )


def _expected(layer: Any, variable: Any) -> Expected | None:
    owner, name, shape = type(layer).__name__, variable.name, variable.shape
    if name in ("moving_mean", "moving_variance"):
        return Expected("state")
    if "Norm" in owner and variable.trainable:
        return Expected("bias" if name in ("beta", "bias") else "norm")
    if name == "bias":
        return Expected("bias")
    if owner == "Dense":
        return Expected("dense", fan_in=shape[0])
    if owner == "EinsumDense":
        _, kernel, result = layer.equation.replace("->", ",").split(",")
        summed = [size for axis, size in zip(kernel, shape, strict=True) if axis not in result]
        return Expected("dense", fan_in=math.prod(summed))
    if owner == "DepthwiseConv2D" or name == "depthwise_kernel":
        return Expected("conv", fan_in=math.prod(shape[:-2]))
    if owner in ("Conv2D", "SeparableConv2D"):
        return Expected("conv", fan_in=math.prod(shape[:-1]))
    if owner in ("Embedding", "ReversibleEmbedding") and name == "embeddings":
        return Expected("embedding")
    return None
