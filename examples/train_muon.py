"""Trains a small transformer with Muon for its blocks' matrices and AdamW for the rest.

torchrun --standalone --nproc-per-node 2 examples/train_muon.py --backend zero3 --out runs/muon
Started again, with any backend or number of ranks, it goes on from its last checkpoint.
"""

import torch
from tiny_lm import TinyLM
from train import BATCH, batches_of, endless, parse_args

import anyshard


def main(args):
    world = anyshard.init()
    torch.manual_seed(0)
    model = anyshard.wrap(TinyLM(), args.backend, precision=args.precision)
    matrices = {p: None for p in model.blocks.parameters() if p.ndim == 2}
    others = [p for p in model.parameters() if p not in matrices]
    optimizers = {
        # Each matrix gets one owner rank, which alone keeps its momentum and orthogonalises it.
        "muon": anyshard.prepare_optimizer(
            torch.optim.Muon(matrices, lr=0.02), model, step_on="parameters"
        ),
        "adamw": anyshard.prepare_optimizer(torch.optim.AdamW(others, lr=2e-3), model),
    }
    facade = anyshard.get_facade(model)
    loader = batches_of(args.text, BATCH // world.data.size)
    checkpointer = anyshard.Checkpointer(
        args.out / "checkpoints", {"model": model}, optimizers, {"loader": loader}, every=5, keep=2
    )
    start, last = checkpointer.load() or 0, args.stop_at or args.steps
    batches = endless(loader)

    for step in range(start + 1, last + 1):
        loss = model(*next(batches))
        facade.backward(loss)
        norms = facade.grad_norms(include="qkv")
        facade.clip_grad_norm(1.0)
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()

        loss, steepest = world.mean(loss.detach()), max(norms, key=norms.get)
        if world.is_main and step % 5 == 0:
            print(f"step {step}, loss {loss:.4f}, steepest attention {steepest}", flush=True)
        checkpointer.save(step, force=step == last)


if __name__ == "__main__":
    main(parse_args(__doc__, out="runs/muon"))
