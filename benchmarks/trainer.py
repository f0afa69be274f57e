"""A step of the adapted Trainer, beside the stock Trainer's on the same engine."""

import gc
import queue
import threading

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState

import workloads
from anyshard.integrations.transformers import adapt
from measuring import compared, interleaved

ROUNDS, WARMUP = 30, 4
SINGLETONS = (AcceleratorState, GradientState, PartialState)


class Stepwise(transformers.TrainerCallback):
    """Trainer's own loop in a thread that pauses after each step, so that two can take turns."""

    def __init__(self, kind, folder, **changes):
        self._go, self._done = queue.Queue(), queue.Queue()
        self._states = {singleton: {} for singleton in SINGLETONS}
        self._bring_states()
        args = transformers.TrainingArguments(
            output_dir=str(folder),
            use_cpu=not torch.cuda.is_available() and "deepspeed" not in changes,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=workloads.MICRO_BATCHES,
            max_steps=1000,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **changes,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(32000, (1000, 32))]
        self._trainer = kind(workloads.llama(), args, train_dataset=data, callbacks=[self])
        threading.Thread(target=self._train, daemon=True).start()
        self._wait()

    def _bring_states(self):
        """accelerate keeps one engine's settings for the whole process."""
        for singleton, state in self._states.items():
            singleton._shared_state = state

    def _train(self):
        try:
            if self._trainer.args.device.type == "cuda":
                torch.cuda.set_device(self._trainer.args.device)
            self._trainer.train()
        except Exception as error:
            self._done.put(error)

    def on_step_end(self, *args, **kwargs):
        self._done.put(None)
        self._go.get()

    def _wait(self):
        if (error := self._done.get()) is not None:
            raise error

    def __call__(self):
        self._bring_states()
        self._go.put(None)
        self._wait()


def stock_arguments(backend):
    if backend.startswith("fsdp"):
        return {"fsdp": True, "fsdp_config": {"version": int(backend[-1])}}
    if backend == "ddp":
        return {"ddp_find_unused_parameters": False}
    sized = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": int(backend[-1]), "reduce_bucket_size": "auto"}
    return {"deepspeed": dict.fromkeys(sized, "auto") | {"zero_optimization": zero}}


def step(backend, folder):
    # On the CPU, the stock Trainer either refuses FSDP or runs DDP in its place.
    if backend.startswith("fsdp") and not torch.cuda.is_available():
        return []
    loops = {
        "anyshard": Stepwise(adapt(transformers.Trainer, backend), folder),
        "stock Trainer": Stepwise(transformers.Trainer, folder, **stock_arguments(backend)),
    }
    gc.freeze()
    seconds = interleaved(loops, ROUNDS, warmup=WARMUP)
    return [compared(f"Trainer's step, {backend}", seconds, "stock Trainer", 1.02)]
