"""Converts the tensors of `transformers.Sam2Model` to the parameters of `Sam2`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

REPOSITORIES = {
    "tiny": ("facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5"),
    "small": ("facebook/sam2.1-hiera-small", "ee5bba1d82bb8749febdf90f45e84b687142ba03"),
    "base_plus": ("facebook/sam2.1-hiera-base-plus", "b7320756a13354e7530a63935656d35b2f91a290"),
    "large": ("facebook/sam2.1-hiera-large", "665f8e2ad61cf5f53d65644ff27c8ee525124610"),
}
"""Each size's Hugging Face repository and pinned revision. The weights are under Apache-2.0."""
_ENCODER, _DECODER = "vision_encoder.backbone.", "mask_decoder."


def convert_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the `params` collection. Raises `KeyError` for a tensor that is missing."""
    params: dict[str, np.ndarray] = {}

    def read_linear(name: str) -> tuple[np.ndarray, np.ndarray]:
        weight = tensors[f"{name}.weight"]
        return np.moveaxis(weight, (0, 1), (-1, -2)).reshape(-1, len(weight)), tensors[f"{name}.bias"]

    def add_linear(path: str, kernel: np.ndarray, bias: np.ndarray) -> None:
        params.update({f"{path}/kernel": kernel, f"{path}/bias": bias})

    # Blocks and MLPs keep their names.
    for name in tensors:
        pattern = r"(?:vision_encoder\.backbone\.(blocks.*)|mask_decoder\.(?:transformer\.)?(.*))\.weight"
        match = re.fullmatch(pattern, name)
        if not match or re.search(r"conv|_tokens?\.weight|pred_obj_score", name):
            continue
        path = f"encoder.{match[1].replace('attn.', 'attn_')}" if match[1] else f"decoder.{match[2]}"
        path, layer = re.sub(r"\.(\d+)", r"_\1", path).replace(".", "/"), name.removesuffix(".weight")
        if tensors[name].ndim == 1:
            params.update({f"{path}/scale": tensors[name], f"{path}/bias": tensors[f"{layer}.bias"]})
        else:
            add_linear(path, *read_linear(layer))

    add_linear("encoder/patch_embed", *read_linear(f"{_ENCODER}patch_embed.projection"))
    for name in ("pos_embed", "pos_embed_window"):
        params[f"encoder/{name}"] = tensors[_ENCODER + name][0].transpose(1, 2, 0)
    for stage in range(4):
        kernel, bias = read_linear(f"vision_encoder.neck.convs.{3 - stage}")
        if stage < 2:  # The decoder's 1x1 convolution follows with no nonlinearity, so the two are one layer.
            second_kernel, second_bias = read_linear(f"{_DECODER}conv_s{stage}")
            kernel, bias = kernel @ second_kernel, bias @ second_kernel + second_bias
        elif stage == 2:  # With no video memory and no mask prompt, their embeddings are constants.
            bias = bias + tensors["no_memory_embedding"][0, 0] + tensors["prompt_encoder.no_mask_embed.weight"][0]
        add_linear(f"encoder/neck_{stage}", kernel, bias)

    corner_types = tensors["prompt_encoder.point_embed.weight"][2:]
    params["prompt_encoder/point_types"] = np.vstack([corner_types, tensors["prompt_encoder.not_a_point_embed.weight"]])
    params["prompt_encoder/frequencies"] = tensors["shared_image_embedding.positional_embedding"]
    token_names = ("obj_score_token", "iou_token", "mask_tokens")
    params["decoder/output_tokens"] = np.vstack([tensors[f"{_DECODER}{name}.weight"] for name in token_names])
    for name in (
        "upscale_conv1",
        "upscale_conv2",
    ):  # A 2x2 transposed convolution is a linear layer and depth-to-space.
        weight, bias = (tensors[f"{_DECODER}{name}.{kind}"] for kind in ("weight", "bias"))
        add_linear(f"decoder/{name}", weight.transpose(0, 2, 3, 1).reshape(len(weight), -1), np.tile(bias, 4))
    return traverse_util.unflatten_dict({k: np.ascontiguousarray(v, np.float32) for k, v in params.items()}, sep="/")
