"""Runs train.py, then notes the bytes that each rank holds. The demo launches this."""

import gc
import json

# The demo's runs are so short that collecting garbage among torch's imports would show.
gc.set_threshold(1_000_000)

import torch  # noqa: E402
import train  # noqa: E402

import anyshard  # noqa: E402


def nbytes(value):
    if isinstance(value, dict):
        return sum(map(nbytes, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


if __name__ == "__main__":
    args = train.parse_args()
    model, optimizer = train.main(args)
    facade = anyshard.get_facade(model)
    held = facade.state_dict("sharded") if facade.sharded else dict(model.named_parameters())
    report = {"parameters": nbytes(held), "optimizer": nbytes(dict(optimizer.state))}
    (args.out / f"held-{anyshard.init().rank}.json").write_text(json.dumps(report))
    gc.freeze()
