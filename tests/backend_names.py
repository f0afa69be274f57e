import pytest

ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
BACKENDS = ["single", *ENGINES]
SHARDED = ["fsdp1", "fsdp2", "zero3"]

every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_engine = pytest.mark.parametrize("backend", ENGINES)
