"""Trains a small transformer on any backend, and resumes when it is started again.

torchrun --standalone --nproc-per-node 2 examples/train.py --backend fsdp2 --out runs/first
"""

import argparse
from pathlib import Path

import torch
from tiny_lm import TinyLM, load_text
from torch.utils.data import DataLoader

import anyshard

BATCH, MICRO_BATCHES = 24, 2  # A step has 24 sequences, however many ranks share them.


def build(steps):
    torch.manual_seed(0)
    model = TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-6)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def batches_of(text, per_rank):
    generator = torch.Generator().manual_seed(0)
    data = load_text(text, at_least=BATCH)
    loader = DataLoader(data, per_rank, shuffle=True, drop_last=True, generator=generator)
    return anyshard.prepare_dataloader(loader)


def endless(loader):
    while True:
        yield from loader


def main(args):
    world = anyshard.init()
    if BATCH % (world.data.size * MICRO_BATCHES):
        raise SystemExit(f"The number of ranks must divide {BATCH // MICRO_BATCHES}.")
    model, optimizer, scheduler = build(args.steps)
    model = anyshard.wrap(model, args.backend, precision=args.precision)
    optimizer = anyshard.prepare_optimizer(optimizer, model)
    facade = anyshard.get_facade(model)
    loader = batches_of(args.text, BATCH // (world.data.size * MICRO_BATCHES))
    checkpointer = anyshard.Checkpointer(
        args.out / "checkpoints",
        models={"model": model},
        optimizers={"adamw": optimizer},
        states={"scheduler": scheduler, "loader": loader},
        every=5,
        keep=2,
    )
    start, last = checkpointer.load() or 0, args.stop_at or args.steps
    batches = endless(loader)

    with anyshard.Tracker(name="log", config=vars(args), directory=args.out) as tracker:
        for step in range(start + 1, last + 1):
            total = 0.0
            for index in range(1, MICRO_BATCHES + 1):
                with facade.no_sync(enabled=index < MICRO_BATCHES):
                    loss = model(*next(batches)) / MICRO_BATCHES
                    facade.backward(loss)
                total += loss.detach()
            norm = facade.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            loss = world.mean(total)
            tracker.log({"loss": loss, "norm": norm}, step)
            if world.is_main and step % 5 == 0:
                print(f"{args.backend}: step {step}/{args.steps}, loss {loss:.4f}", flush=True)
            checkpointer.save(step, force=step == last, blocking=False)
    checkpointer.wait()
    anyshard.export(model, args.out / "model")
    return model, optimizer


def parse_args(about=__doc__, out="runs/train"):
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("--backend", default="fsdp2")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--text", help="a file to learn from (default: Python's own reference)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop-at", type=int, help="stop early, to go on later")
    parser.add_argument("--out", type=Path, default=Path(out))
    return parser.parse_args()


if __name__ == "__main__":
    main(parse_args())
