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
    return error_of(model(**inputs(family, seed_of(x), device=x.device, **shape))[0])


def error_of(output):
    """A target that differs by position notices parts that were joined in the wrong order."""
    target = torch.arange(output.numel(), device=output.device).view(output.shape).sin()
    return (output.float() - target).square().mean()


def twin_arguments(family, **changes):
    """For the conformance suite's `Twin`."""
    build = functools.partial(tiny, family, **changes)
    return {"build": build, "loss": functools.partial(denoising_loss, family), **settings(family)}


# The other families that declare a plan. Each has 15 tokens in its longest sequence, and 5 of text.


def _other(name, **config):
    config = _SMALL | {"in_channels": CHANNELS} | config
    return lambda **changes: getattr(diffusers, name)(**config | changes)


def _tokens(noise, **more):
    given = {"hidden_states": noise(2, 15, CHANNELS), "timestep": noise(2).abs() / 1000}
    return given | {"encoder_hidden_states": noise(2, 5, TEXT_WIDTH)} | more


def _video(noise, **more):
    return _tokens(noise, hidden_states=noise(2, CHANNELS, 3, 2, 10), **more)


def _packed(noise, **indices):
    return {
        "hidden_states": noise(2, 6 if "audio_indices" in indices else 10, 4 * CHANNELS),
        "encoder_hidden_states": noise(2, 5, TEXT_WIDTH),
        "timestep": noise(2).abs(),
        "timestep_indices": torch.arange(15) // 9,
        "token_tags": torch.arange(15) // 5,
        "position_ids": noise(15, 3),
        "text_indices": torch.arange(5),
    } | indices


def _ltx2(noise):
    return _tokens(
        noise,
        audio_hidden_states=noise(2, 9, CHANNELS),
        audio_encoder_hidden_states=noise(2, 5, TEXT_WIDTH),
        encoder_attention_mask=padding_mask(2, 5),
        audio_encoder_attention_mask=padding_mask(2, 5),
        num_frames=3,
        height=1,
        width=5,
        audio_num_frames=9,
    )


_ROPE = {"axes_dims_rope": (4, 4, 4), "joint_attention_dim": TEXT_WIDTH}
_LIKE_WAN = {"out_channels": CHANNELS, "text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 20}
_MINIMAX = {"hidden_size": 16, "ffn_dim": 20, "text_dim": TEXT_WIDTH, "freq_dim": 8}
_MINIMAX |= {"time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 2}
_LTX2 = {"out_channels": CHANNELS, "cross_attention_dim": 24, "caption_channels": TEXT_WIDTH}
_LTX2 |= {"audio_in_channels": CHANNELS, "audio_out_channels": CHANNELS}
_LTX2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 4}
OTHERS = {
    "chronoedit": (_other("ChronoEditTransformer3DModel", **_LIKE_WAN), _video),
    "flux2": (
        _other("Flux2Transformer2DModel", num_single_layers=1, guidance_embeds=False, **_ROPE),
        lambda noise: _tokens(noise, img_ids=noise(2, 15, 3), txt_ids=noise(2, 5, 3)),
    ),
    "helios": (
        _other(
            "HeliosTransformer3DModel",
            rope_dim=(4, 4, 4),
            has_multi_term_memory_patch=False,
            **_LIKE_WAN,
        ),
        _video,
    ),
    "ltx2": (_other("LTX2VideoTransformer3DModel", audio_cross_attention_dim=8, **_LTX2), _ltx2),
    "minimax": (
        _other("MiniMaxH3Transformer3DModel", audio_in_channels=3, **_MINIMAX),
        lambda noise: _packed(
            noise,
            audio_hidden_states=noise(2, 4, 3),
            video_indices=torch.arange(5, 11),
            audio_indices=torch.arange(11, 15),
        ),
    ),
    "minimax_image": (
        _other("MiniMaxH3ImageTransformer2DModel", num_pdd_heads=1, **_MINIMAX),
        lambda noise: _packed(noise, image_indices=torch.arange(5, 15), pdd_step_index=0),
    ),
    "pan2": (
        _other(
            "PAN2Transformer3DModel",
            out_channels=CHANNELS,
            num_refiner_layers=1,
            text_embed_dim=TEXT_WIDTH,
            rope_axes_dim=(4, 4, 4),
        ),
        _video,
    ),
    "qwenimage": (
        _other("QwenImageTransformer2DModel", out_channels=1, zero_cond_t=True, **_ROPE),
        lambda noise: _tokens(
            noise,
            encoder_hidden_states_mask=padding_mask(2, 5),
            img_shapes=[[(1, 3, 3), (1, 2, 3)]] * 2,
        ),
    ),
}
