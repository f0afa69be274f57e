"""Each kind of attention under context parallelism, in a model of a few lines."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import anyshard
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close
from tiny_transformers import prompt, tiny

IMAGE, BOTH = {"image": 1}, {"image": 1, "text": 1}


class Unseen(torch.autograd.Function):
    """Like a fused kernel, it makes its result without a call that a torch function mode sees."""

    @staticmethod
    def forward(ctx, x):
        with torch._C.DisableTorchFunction():
            return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Attention(nn.Module):
    """`form` is the queries' sequences and the keys', as in "ti>ti" for text and image."""

    def __init__(self, form, mask, causal, before):
        super().__init__()
        self.form, self.mask, self.causal, self.before = form, mask, causal, before
        self.query, self.key_value = nn.Linear(8, 16), nn.Linear(8, 16)
        self.out = nn.Linear(16, 8)

    def forward(self, image, text, sizes):
        names = self.form.split(">")
        rows, columns = (
            self.before(torch.cat([{"i": image, "t": text}[name] for name in each], dim=1))
            for each in names
        )
        query = self.query(rows).unflatten(2, (4, 4)).transpose(1, 2)
        key, value = self.key_value(columns).unflatten(2, (4, 4)).transpose(1, 2).chunk(2, dim=1)
        mask = self.mask(*(sum(sizes[name] for name in each) for each in names))
        mixed = scaled_dot_product_attention(
            query, key, value, mask, is_causal=self.causal, enable_gqa=True
        )
        mixed = self.out(mixed.transpose(1, 2).flatten(2))
        tokens = {"i": image, "t": text}
        pieces = mixed.split([tokens[name].shape[1] for name in names[0]], dim=1)
        tokens |= {name: tokens[name] + piece for name, piece in zip(names[0], pieces, strict=True)}
        return tokens["i"], tokens["t"]


class Model(nn.Module):
    def __init__(self, forms, mask=lambda *_: None, causal=False, before=lambda x: x):
        super().__init__()
        self.blocks = nn.ModuleList(Attention(form, mask, causal, before) for form in forms)

    def forward(self, image, text, sizes):
        for block in self.blocks:
            image, text = block(image, text, sizes)
        return image, text


def loss_for(image, text):
    def loss(model, x, rank):
        generator = torch.Generator().manual_seed(int(x.abs().sum() * 1000))
        given = [2 * torch.randn(2, length, 8, generator=generator) for length in (image, text)]
        output = torch.cat(model(*given, {"i": image, "t": text}), dim=1)
        return (output - torch.arange(output.numel()).view(output.shape).sin()).square().mean()

    return loss


def twin_of(split, lengths, *forms, **model):
    gather = {"output.0": 1} | ({"output.1": 1} if "text" in split else {})
    build = functools.partial(Model, forms, **model)
    plan = anyshard.ContextPlan(split, gather)
    return Twin("ddp", build, loss=loss_for(*lengths), context_plan=plan)


def assert_same_gradients(twin):
    assert twin.backward() < 1e-5
    twin.share_gradients()


def waves(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).cos()


MASKS = {
    "none": {},
    "causal": {"causal": True},
    "keys": {"mask": lambda rows, columns: waves(2, 1, 1, columns) > -0.5},
    "expanded": {"mask": lambda rows, columns: (waves(columns) > -0.5).expand(rows, columns)},
    "additive": {"mask": lambda rows, columns: waves(2, 4, rows, columns)},
}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("mask", list(MASKS))
@on_ranks()
def test_every_form_equals_one_process_whatever_the_lengths(mask, ranks):
    anyshard.init(context=ranks)
    forms = ("t>t", "i>t", "t>i", "ti>ti", "it>ti", "i>ti", "i>i")
    # The text is as long as each part of the image, as one part, and as all of it.
    for lengths in ((6 * ranks, 6), (6 * ranks + 1, 6), (7, 7)):
        for split in (IMAGE, BOTH):
            assert_same_gradients(twin_of(split, lengths, *forms, **MASKS[mask]))


def flattened(x):
    return x.transpose(0, 1).reshape(-1, 8).tanh().view(-1, 2, 8).transpose(0, 1)


def stacked(x):
    return torch.stack([x, x.sin()]).transpose(0, 1).flatten(0, 1).cos()[::2]


def added_in_place(x):
    return torch.ones(x.shape).add_(x)


@on_ranks()
def test_positions_are_followed_through_reshapes_and_writes():
    anyshard.init(context=2)
    for before in (flattened, stacked, added_in_place):
        assert_same_gradients(twin_of(IMAGE, (9, 4), "ti>ti", "i>t", before=before))


@on_ranks()
def test_one_sequence_is_found_after_unseen_code_and_joint_attention_is_refused():
    anyshard.init(context=2)
    for lengths in ((8, 4), (9, 4), (9, 5)):
        forms = ("t>t", "i>i", "i>t", "t>i")
        assert_same_gradients(twin_of(IMAGE, lengths, *forms, before=Unseen.apply, causal=True))
        for split in (IMAGE, BOTH):
            with pytest.raises(anyshard.UnsupportedError, match=r"cannot be told.*gather point"):
                twin_of(split, lengths, "ti>ti", before=Unseen.apply).backward()


@pytest.mark.parametrize("recompute", [False, True])
@on_ranks()
def test_a_compiled_model_and_compiled_blocks(recompute):
    anyshard.init(context=2)
    build = functools.partial(Model, ("i>i", "ti>ti", "i>t"))
    plan = anyshard.ContextPlan(IMAGE, {"output.0": 1})
    settings = {"loss": loss_for(8, 4), "context_plan": plan, "checkpoint_activations": recompute}
    twin = Twin("ddp", build, **settings)
    twin.model = torch.compile(twin.model, backend="eager")
    assert_same_gradients(twin)
    twin = Twin("fsdp2", build, **settings)
    for block in twin.inner.blocks:
        block.compile(backend="eager")
    assert_same_gradients(twin)


def centred(x):
    return x - x.mean(1, keepdim=True).tanh()


def attended_by_hand(x):
    return (x @ x.mT).softmax(-1) @ x


@on_ranks()
def test_sums_over_split_positions_are_refused_and_those_over_whole_ones_are_not():
    anyshard.init(context=2)
    for before in (centred, attended_by_hand):
        with pytest.raises(anyshard.UnsupportedError, match="sums over a split sequence"):
            twin_of(IMAGE, (8, 4), "i>i", before=before).backward()
        twin = twin_of(IMAGE, (8, 4), "t>t", "i>ti")
        for model in (twin.inner, twin.plain):
            model.blocks[0].before = before
        assert_same_gradients(twin)


@on_ranks()
def test_a_mask_of_this_rank_s_length_is_refused():
    anyshard.init(context=2)
    twin = twin_of(IMAGE, (8, 5), "i>i")
    twin.inner.blocks[0].mask = lambda rows, columns: waves(1, columns // 2)
    with pytest.raises(anyshard.UnsupportedError, match="must cover the whole sequence of 8"):
        twin.backward()


@on_ranks()
def test_a_key_value_cache_of_an_earlier_call_is_refused():
    anyshard.init(context=2)
    plan = {"split": {"model.layers.0:hidden_states": 1}, "gather": {"lm_head:output": 1}}
    torch.manual_seed(0)
    plain, tokens = tiny(), prompt().repeat(1, 4)[:, :6]
    torch.manual_seed(0)
    model = anyshard.wrap(tiny(), "ddp", context_plan=plan)
    with torch.no_grad():
        output = model(tokens, use_cache=True)
        assert_close(output.logits, plain(tokens).logits, "The logits")
        with pytest.raises(anyshard.UnsupportedError, match="no key-value cache"):
            model(tokens, past_key_values=output.past_key_values)
