"""Fine-tunes a Hugging Face language model with LoRA on any backend, and exports the adapter.

torchrun --standalone --nproc-per-node 2 examples/finetune_lora.py --backend zero3

It needs transformers and peft, and resumes when it is started again.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard


def read_text(path):
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def main(args):
    world = anyshard.init(seed=0)
    with world.main_first(local=True):  # One download per host.
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = get_peft_model(
        base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    model = anyshard.wrap(model.train(), args.backend, precision=args.precision)
    optimizer = anyshard.prepare_optimizer(optimizer, model)
    facade = anyshard.get_facade(model)

    tokens = torch.tensor(tokenizer(read_text(args.text), verbose=False).input_ids)
    if len(tokens) < (needed := args.length * args.batch * world.data.size):
        raise SystemExit(f"The text has {len(tokens)} tokens; one step needs {needed}.")
    windows = tokens.unfold(0, args.length, args.length)
    loader = anyshard.prepare_dataloader(
        DataLoader(windows, args.batch, shuffle=True, drop_last=True)
    )
    checkpointer = anyshard.Checkpointer(
        args.out / "checkpoints",
        models={"model": model},
        optimizers={"adamw": optimizer},
        states={"loader": loader},
        every=5,
        keep=2,
        trainable_only=True,
    )
    step = checkpointer.load() or 0
    while step < args.steps:
        for batch in loader:
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            facade.backward(loss)
            facade.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            step, loss = step + 1, world.mean(loss)
            if world.is_main:
                print(f"step {step}/{args.steps}, loss {loss:.4f}", flush=True)
            checkpointer.save(step, force=step == args.steps)
            if step == args.steps:
                break

    with facade.summon_full_parameters(writeback=False) as plain:
        if world.is_main:  # With everything gathered, one rank may generate alone.
            prompt = tokenizer(args.prompt, return_tensors="pt").to(world.device)
            output = plain.eval().generate(**prompt, max_new_tokens=30, do_sample=False)
            print(tokenizer.decode(output[0]))
    anyshard.export_adapter(model, args.out / "adapter")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="fsdp2")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"])
    parser.add_argument(
        "--text", type=Path, help="a file to learn from (default: Python's reference)"
    )
    parser.add_argument("--prompt", default='The "assert" statement')
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences per rank")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    main(parser.parse_args())
