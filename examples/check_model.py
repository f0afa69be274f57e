"""A model to rehearse: anyshard check examples/check_model.py:tiny_lm"""

from tiny_lm import TinyLM, load_text
from torch.utils.data import DataLoader


def tiny_lm():
    return TinyLM(), DataLoader(load_text(), batch_size=4), lambda model, batch: model(*batch)
