"""diffusers' transformers, shrunk, and inputs for them.

By default there are 15 image tokens and 7 of text, so that two ranks get uneven parts of both,
and the text is as long as one rank's part of the image and not the other's.
"""

import functools

import diffusers
import torch

import anyshard

TEXT_WIDTH, CHANNELS = 6, 4
COGVIDEOX_PLAN = anyshard.ContextPlan(
    split={"transformer_blocks.0:hidden_states": 1}, gather={"proj_out:output": 1}
)

_SMALL = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2}
_CHANNELS = {"in_channels": CHANNELS, "out_channels": CHANNELS}
_WAN = {"text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 20, "rope_max_seq_len": 64}
_COGVIDEOX = {"time_embed_dim": 8, "text_embed_dim": TEXT_WIDTH, "attention_head_dim": 16}
_FLUX = {"num_single_layers": 2, "joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": (4, 4, 4)}
MODELS = {
    "wan": ("WanTransformer3DModel", _WAN),
    "ltx": (
        "LTXVideoTransformer3DModel",
        {"cross_attention_dim": 24, "caption_channels": TEXT_WIDTH},
    ),
    "flux": ("FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": 5}),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        _COGVIDEOX | {"sample_width": 4, "sample_height": 4, "sample_frames": 5},
    ),
    "cogvideox_rotary": (
        "CogVideoXTransformer3DModel",
        _COGVIDEOX | {"use_rotary_positional_embeddings": True},
    ),
}


def tiny(family, **changes):
    name, config = MODELS[family]
    if family == "cogvideox":
        config = config | {"max_text_seq_length": 7}
    return randomized(getattr(diffusers, name)(**(_SMALL | _CHANNELS | config | changes)))


def randomized(model):
    """With weights large enough that the output depends on where each token attends."""
    with torch.no_grad():
        for parameter in model.parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=spread / 2)
    return model


def settings(family):
    """What `wrap` needs for context parallelism. The other families declare their own plans."""
    return {"context_plan": COGVIDEOX_PLAN} if family.startswith("cogvideox") else {}


def inputs(family, seed=0, *, size=2, grid=(3, 1, 5), text=7, device="cpu"):
    """The arguments of a call. `grid` is the image tokens' frames, rows and columns."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    frames, rows, columns = grid
    tokens = frames * rows * columns
    given = {"encoder_hidden_states": noise(size, text, TEXT_WIDTH), "timestep": noise(size).abs()}
    if family == "wan":
        return given | {"hidden_states": noise(size, CHANNELS, frames, 2 * rows, 2 * columns)}
    if family.startswith("cogvideox"):
        given["hidden_states"] = noise(size, frames, CHANNELS, 2 * rows, 2 * columns)
        if family == "cogvideox_rotary":
            angles = noise(tokens, 8).repeat_interleave(2, dim=1)
            given["image_rotary_emb"] = (angles.cos(), angles.sin())
        return given
    given["hidden_states"] = noise(size, tokens, CHANNELS)
    if family == "ltx":
        mask = padding_mask(size, text, device)
        shape = {"num_frames": frames, "height": rows, "width": columns}
        return given | shape | {"encoder_attention_mask": mask}
    ids = torch.cartesian_prod(*(torch.arange(length, device=device) for length in grid))
    return given | {
        "pooled_projections": noise(size, 5),
        "img_ids": ids.float(),
        "txt_ids": noise(text, 3),
        "timestep": given["timestep"] / 1000,
    }


def padding_mask(size, length, device="cpu"):
    """The first sample keeps two tokens, so that a rank may have nothing but padding."""
    kept = torch.linspace(2, length - 1, size, device=device)
    return torch.arange(length, device=device) < kept[:, None]


def seed_of(x):
    """For a batch of the conformance suite."""
    return int(x.abs().sum() * 1000)


def denoising_loss(family, model, x, rank=0, **shape):
    output = model(**inputs(family, seed_of(x), device=x.device, **shape))[0].float()
    # A target that differs by position notices parts that were joined in the wrong order.
    target = torch.arange(output.numel(), device=x.device).view(output.shape).sin()
    return (output - target).square().mean()


def twin_arguments(family, **changes):
    """For the conformance suite's `Twin`."""
    build = functools.partial(tiny, family, **changes)
    return {"build": build, "loss": functools.partial(denoising_loss, family), **settings(family)}
