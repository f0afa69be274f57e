"""Teaches a Wan video model a LoRA, with each clip split over the ranks, and exports the adapter.

torchrun --standalone --nproc-per-node 2 examples/finetune_video.py --backend fsdp2 --stop 10
torchrun --standalone --nproc-per-node 2 examples/finetune_video.py --backend zero3

The second command resumes the first on another engine. It needs diffusers, transformers, peft and
Pillow. With no --model it makes a shrunk Wan with random weights, so its samples are only noise.
"""

import argparse
import itertools
from pathlib import Path

import diffusers
import torch
import transformers
from peft import LoraConfig
from torch.utils.data import DataLoader

import anyshard

FRAMES, SIZE, TEXT_LENGTH = 9, 48, 40
COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1)}
DIRECTIONS = {"right": (0, 1), "left": (0, -1), "down": (1, 0), "up": (-1, 0)}
PROMPT = "a red square moves right"


def shrunk_pipeline():
    text = transformers.UMT5Config(
        vocab_size=384, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4
    )
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "ffn_dim": 96, "num_layers": 3}
    return diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=diffusers.WanTransformer3DModel(**sizes, text_dim=32, freq_dim=32),
    )


def clips():
    """Captions, and videos of (channels, frames, height, width) between -1 and 1."""
    for colour, direction in itertools.product(COLOURS, DIRECTIONS):
        video = -torch.ones(3, FRAMES, SIZE, SIZE)
        for frame in range(FRAMES):
            top, left = (18 + 4 * (frame - FRAMES // 2) * step for step in DIRECTIONS[direction])
            square = video[:, frame, top : top + 12, left : left + 12]
            square.copy_(torch.tensor(COLOURS[colour]).view(3, 1, 1))
        yield f"a {colour} square moves {direction}", video


def flow_matching_loss(model, pipeline, captions, videos):
    """The context ranks have the same batch and the same seed, and so draw the same noise."""
    vae = pipeline.vae
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(
            list(captions), do_classifier_free_guidance=False, max_sequence_length=TEXT_LENGTH
        )
        latents = vae.encode(videos).latent_dist.mode()
    mean, spread = (
        latents.new_tensor(vae.config[key]).view(-1, 1, 1, 1)
        for key in ("latents_mean", "latents_std")
    )
    latents, noise = (latents - mean) / spread, torch.randn_like(latents)
    times = torch.randn(len(latents), device=latents.device).sigmoid()
    noisy = torch.lerp(latents, noise, times.view(-1, 1, 1, 1, 1))
    velocity = model(noisy, timestep=1000 * times, encoder_hidden_states=text).sample
    return (velocity.float() - (noise - latents)).square().mean()


def sample(pipeline):
    frames = pipeline(
        PROMPT,
        height=SIZE,
        width=SIZE,
        num_frames=FRAMES,
        num_inference_steps=4,
        max_sequence_length=TEXT_LENGTH,
        generator=torch.Generator().manual_seed(0),
        output_type="pil",
    ).frames[0]
    return anyshard.Video(frames, fps=8, caption=PROMPT)


def load_pipeline(name, device):
    pipeline = diffusers.WanPipeline.from_pretrained(name)
    pipeline.set_progress_bar_config(disable=True)
    for frozen in (pipeline.text_encoder, pipeline.vae):
        frozen.requires_grad_(False).to(device)
    return pipeline


def main(args):
    world = anyshard.init(context=args.context, seed=0)
    base = args.model or args.out / "base"
    with world.main_first():
        if args.model is None and not (base / "model_index.json").exists():
            shrunk_pipeline().save_pretrained(base)
        pipeline = load_pipeline(base, world.device)
    world.seed(0)

    transformer = pipeline.transformer.requires_grad_(False).train()
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    transformer.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=targets))
    optimizer = torch.optim.AdamW([p for p in transformer.parameters() if p.requires_grad], args.lr)
    # Wan declares where its sequence is split, so it needs no context_plan.
    model = anyshard.wrap(
        transformer, args.backend, precision=args.precision, checkpoint_activations=True
    )
    optimizer = anyshard.prepare_optimizer(optimizer, model)
    facade, ema = anyshard.get_facade(model), anyshard.EMA(model, decay=0.8)
    loader = anyshard.prepare_dataloader(
        DataLoader(list(clips()), batch_size=2, shuffle=True, drop_last=True)
    )
    checkpointer = anyshard.Checkpointer(
        args.out / "checkpoints",
        models={"transformer": model},
        optimizers={"adamw": optimizer},
        states={"loader": loader, "ema": ema},
        every=5,
        keep=2,
        trainable_only=True,
    )
    step, last = checkpointer.load() or 0, min(args.stop or args.steps, args.steps)

    with anyshard.Tracker(args.tracker, name="log", directory=args.out) as tracker:
        while step < last:
            for captions, videos in loader:
                loss = flow_matching_loss(model, pipeline, captions, videos)
                facade.backward(loss)
                norm = facade.clip_grad_norm(1.0)
                optimizer.step()
                optimizer.zero_grad()
                ema.update()
                step, loss = step + 1, world.mean(loss)
                tracker.log({"loss": loss, "norm": norm}, step=step)
                if world.is_main:
                    print(f"step {step}/{args.steps}, loss {loss:.4f}", flush=True)
                checkpointer.save(step, force=step == last)
                if step % 10 == 0 or step == args.steps:
                    summon = facade.summon_full_parameters(writeback=False, rank0_only=True)
                    with ema.swapped(), summon:
                        if world.is_main:  # The pipeline's transformer is whole here.
                            tracker.log({"sample": sample(pipeline)}, step=step)
                if step == last:
                    break
        if step < args.steps:
            return

        with ema.swapped():
            anyshard.export_adapter(model, args.out / "adapter")
        if world.is_main:  # All that a user of the adapter does.
            stock = load_pipeline(base, world.device)
            stock.load_lora_weights(args.out / "adapter")
            tracker.log({"stock_sample": sample(stock.to(world.device))}, step=step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a Wan 2.1 text-to-video pipeline, by name or folder")
    parser.add_argument("--backend", default="fsdp2")
    parser.add_argument("--context", type=int, default=2, help="ranks that share a clip")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--tracker", default="jsonl", help="or tensorboard, or wandb")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop", type=int, help="save and end after this step")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--out", type=Path, default=Path("runs/video"))
    main(parser.parse_args())
