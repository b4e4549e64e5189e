"""Values and tensors of every kind come back from a checkpoint as they were."""

import argparse
import dataclasses
import datetime
import enum
import io
import itertools
import json
import random
import types
import warnings
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from exact import describe
from hypothesis import HealthCheck, given, settings
from hypothesis import Phase as Phases
from hypothesis import strategies as st
from launching import repeats
from ranks import error_of, join, on_ranks
from safetensors.torch import load_file
from test_checkpointer import command, load_all, store
from torch import nn

import convoy
from convoy._tensor_kinds import is_dense


class Phase(enum.Enum):
    WARM = "warm"
    DECAY = len


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Record:
    first: object
    second: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


Pair = namedtuple("Pair", "left right")


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Labelled(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    """Bytes and a scale, in the way of libraries for low-bit optimizer state."""

    def __new__(cls, codes, scale, dtype):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype)

    def __init__(self, codes, scale, dtype):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Scaled()"

    def __tensor_flatten__(self):
        return ["codes", "scale"], [self.dtype]

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Scaled(inner["codes"], inner["scale"], *context)

    @classmethod
    def __torch_dispatch__(cls, function, classes, arguments=(), options=None):
        assert function is torch.ops.aten.detach.default
        return Scaled(arguments[0].codes, arguments[0].scale, arguments[0].dtype)


def torch_saves(dtype):
    return error_of(lambda: torch.save(torch.empty(1, dtype=dtype), io.BytesIO())) is None


DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
VIEWS = {
    "packed": lambda t: t,
    "reversed dimensions": lambda t: t.permute(*reversed(range(t.dim()))) if t.dim() else t,
    "every second": lambda t: t[..., ::2] if t.dim() else t,
    "from the second": lambda t: t[1:] if t.dim() else t,
    "expanded": lambda t: t.expand(2, *t.shape),
    "conjugate": lambda t: t.conj() if t.dtype in (torch.complex64, torch.complex128) else t,
}


def random_tensor(seed, shape, dtype, view):
    generator = torch.Generator().manual_seed(seed)
    count = int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (count + 16,), generator=generator)
    return VIEWS[view](data.byte()[:count].view(dtype).view(shape))


def odd_tensors(shift=0):
    dense = torch.arange(-12.0, 12).add(shift).relu().view(4, 6)
    twice = torch.sparse_coo_tensor([[2, shift, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]) + shift, torch.arange(4)
    quantized_types = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    return [
        twice,
        dense.to_sparse(1),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 3)),
        dense.to_sparse_bsc((2, 3)),
        *(torch.quantize_per_tensor(dense, 0.5, 1, dtype) for dtype in quantized_types),
        torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        torch.nested.nested_tensor([dense[:1], dense]),
        torch.nested.nested_tensor([dense[:1], dense], layout=torch.jagged),
        dense.unfold(1, 3, 1),
        dense.view(1, 4, 2, 3).contiguous(memory_format=torch.channels_last),
        dense.view(4, 6, 1, 1).to(memory_format=torch.channels_last),
        torch.complex(dense, dense).conj().imag,
        dense.clone().requires_grad_(),
        nn.Parameter(dense.clone()),
        nn.Parameter(dense.long(), False),
        dense.as_subclass(Labelled),
        Scaled(dense.byte(), torch.tensor(0.5), torch.bfloat16),
    ]


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Torch calls several of these experimental.
    DTYPES = list(filter(torch_saves, DTYPES))
    ODD_TENSORS = odd_tensors()

KEYS = st.one_of(
    st.none(),
    st.integers(),
    st.text(max_size=3),
    st.binary(max_size=2),
    st.sampled_from(
        ["a.b", "a", "@0", "tensor", "kind", Phase.DECAY, Rights(3), Path("/a"), Frozen(1)]
    ),
    st.sampled_from([np.int64(3), (1, Phase.WARM), frozenset("ab"), torch.float16]),
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.datetimes() | st.dates() | st.times() | st.timedeltas(),
    st.decimals() | st.fractions() | st.uuids(),
    st.sets(KEYS, max_size=4),
    st.builds(bytearray, st.binary(max_size=3)),
    st.builds(random.Random, st.integers(0, 9)),
    st.builds(np.random.default_rng, st.integers(0, 9)),
    st.builds(np.random.RandomState, st.integers(0, 9)),
    st.sampled_from([range(2, 9, 3), slice(1, None), PurePosixPath("a b"), torch.Size([2, 3])]),
    st.sampled_from([torch.device("cpu"), torch.channels_last, np.dtype("f2"), torch.__version__]),
    st.sampled_from([np.arange(6.0).reshape(2, 3).T, np.complex128(1j), torch.ones(2).max(0)]),
    st.sampled_from(range(len(ODD_TENSORS))).map(ODD_TENSORS.__getitem__),
    *[
        st.builds(
            random_tensor,
            st.integers(0, 9),
            st.lists(st.integers(0, 3), max_size=4),
            st.sampled_from(DTYPES),
            st.sampled_from(list(VIEWS)),
        )
    ],
)


def containers(inner):
    items, entries = st.lists(inner, max_size=3), st.dictionaries(KEYS, inner, max_size=3)
    mappings = (dict, OrderedDict, Counter, UserDict, Attributes, types.MappingProxyType)
    return st.one_of(
        *(items.map(sequence) for sequence in (list, tuple, deque, lambda i: deque(i, 5))),
        *(entries.map(mapping) for mapping in mappings),
        entries.map(lambda given: defaultdict(list, given)),
        st.builds(Record, inner, inner),
        st.builds(Frozen, inner),
        st.builds(Pair, inner, inner),
        st.builds(types.SimpleNamespace, x=inner),
    )


VALUES = st.recursive(LEAVES, containers, max_leaves=12)
SEEDED = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=repeats(150, 3000),
    phases=[Phases.generate],  # To shrink a failing value takes minutes.
    suppress_health_check=list(HealthCheck),
)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.filterwarnings("ignore")
@SEEDED
@given(value=VALUES, before=st.sampled_from([None, 0, [], {}, torch.zeros(9), [torch.ones(1)]]))
def test_any_nesting_of_values_and_tensors_comes_back(tmp_path_factory, value, before):
    """Where there was nothing, in an object that held something else, and in an optimizer."""

    def state_with(held):
        weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
        optimizer = type("Own", (torch.optim.Optimizer,), {})([weight], {})
        optimizer.state[weight]["held"] = held
        return {"object": Holder(held), "optimizer": optimizer}

    folder, saved = tmp_path_factory.mktemp("nesting"), {**state_with(value), "new": value}
    store(folder, 0, saved)
    loaded = {**state_with(before), "new": None}
    convoy.Checkpointer(folder).load(loaded)
    assert str(describe(loaded)) == str(describe(saved))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("memory_limit", [None, 0])
def test_every_type_and_layout_that_torch_saves_comes_back(tmp_path, memory_limit):
    state = {
        f"{dtype} {view}": random_tensor(1, (3, 2, 4), dtype, view)
        for dtype, view in itertools.product(DTYPES, VIEWS)
    }
    assert {torch.complex128, torch.float8_e8m0fnu, torch.bits8} <= set(DTYPES)
    store(tmp_path, 1, {"all": state, "odd": ODD_TENSORS}, memory_limit=memory_limit)
    assert describe(load_all(tmp_path)[1]) == describe({"all": state, "odd": ODD_TENSORS})
    assert "whole" in command("verify", tmp_path)
    as_bytes = load_file(next(tmp_path.glob("*/*.safetensors")))["all.torch.complex128 packed"]
    assert (
        as_bytes.flatten().tolist()
        == state["torch.complex128 packed"].view(torch.uint8).flatten().tolist()
    )


def hold_odd_tensors(folder, shift, how):
    """Returns the tensors by the script's own references, which a load cannot replace."""
    warnings.simplefilter("ignore")
    held = [t for t in odd_tensors(shift) if not is_dense(t)]
    held[-2].label = shift
    state = {f"t{index}": tensor for index, tensor in enumerate(held)}
    if how == "Checkpointer":
        convoy.Checkpointer(folder).load(state) if shift else store(folder, 0, state)
    else:
        job = join(checkpoint_dir=folder)
        job.track(**{"state": state} if how == "in a dict" else state)
        list(job.epochs(1))
    return str([describe(held), held[-2].label])


@pytest.mark.parametrize("how", ["Checkpointer", "in a dict", "tracked"])
def test_a_tensor_that_is_not_dense_is_filled_in_place(tmp_path, how):
    saved = on_ranks(1, hold_odd_tensors, tmp_path / "saved", 0, how)
    assert on_ranks(1, hold_odd_tensors, tmp_path / "saved", 1, how) == saved


def test_views_of_one_tensor_share_their_memory_again(tmp_path):
    flat = torch.arange(12.0)
    store(tmp_path, 1, {"rows": [flat[:4].view(2, 2).t(), flat[4:]], "flat": flat})
    state = load_all(tmp_path)[1]
    state["flat"] += 100
    assert state["rows"][0].tolist() == [[100, 102], [101, 103]]
    assert state["rows"][1][0] == 104


def test_a_class_that_the_program_lacks_is_named_and_no_other_is_taken(tmp_path, capfd):
    import xxhash

    def rename(folder, old, new):
        (path,) = folder.glob("*/manifest.json")
        rest = path.read_text().split(",", 1)[1].replace(old, new)
        path.write_text(f'{{"checksum":"{xxhash.xxh3_64_hexdigest(rest.encode())}",{rest}')

    store(tmp_path / "a", 1, {"settings": [Record(1)]})
    rename(tmp_path / "a", f"{__name__}:Record", "subprocess:Popen")
    with pytest.raises(ValueError, match=r"'settings.0' was a subprocess:Popen.*Import or define"):
        load_all(tmp_path / "a")
    store(tmp_path / "b", 1, {"pair": Pair(1, 2)})
    rename(tmp_path / "b", f"{__name__}:Pair", "elsewhere:Pair")
    assert describe(load_all(tmp_path / "b")[1]) == describe({"pair": (1, 2)})
    assert "so it is loaded as a tuple" in capfd.readouterr().err


def test_a_mapping_that_no_load_could_make_is_refused_at_the_save(tmp_path):
    class Registry(UserDict):
        def __init__(self, owner, name):
            super().__init__(key=1)

    with pytest.raises(ValueError, match=r"cannot save 'run\.known': a load could not make"):
        store(tmp_path, 1, {"run": {"known": Registry(1, 2)}})


def settings_of_a_run(folder, epochs):
    from ml_collections import ConfigDict
    from omegaconf import OmegaConf

    @dataclasses.dataclass
    class Local:
        seen: set
        model: nn.Module

    torch.manual_seed(0)
    job = join(checkpoint_dir=folder)
    hydra = OmegaConf.create({"lr": 1.0, "same": "${lr}", "sizes": [1], "data": {"root": "/d"}})
    OmegaConf.set_struct(hydra, True)
    fixed = OmegaConf.create({"sizes": [1, 2], "data": {"root": "/d"}})
    OmegaConf.set_readonly(fixed, True)
    flags, local = argparse.Namespace(phase=Phase.WARM, out=Path("a")), Local({0}, nn.Linear(1, 1))
    config, history, rng = ConfigDict({"inner": {"n": 0}}), UserList(), np.random.default_rng(1)
    model, later = local.model, {}
    job.track(hydra=hydra, fixed=fixed, flags=flags, local=local, config=config, history=history)
    job.track(rng=rng, later=later, frozen=(frozen := Frozen([0])))
    for epoch in job.epochs(epochs):
        hydra.lr /= 2
        hydra.sizes.append(epoch)
        flags.phase, flags.out = Phase.DECAY, flags.out / "b"
        local.seen.add(int(rng.integers(100)))
        config.inner.n += 1
        history.append(datetime.timedelta(epoch))
        frozen.value.append(epoch)
        nn.init.constant_(model.bias, model.bias.item() + 1)
        later[epoch] = [
            Local(set(), None),
            OmegaConf.create({"n": epoch}),
            ConfigDict({"n": epoch}),
        ]
    hydra.lr /= 2
    return json.dumps(
        [
            list(map(repr, [hydra, hydra.same, fixed, flags, config, history, frozen, later])),
            [type(value).__name__ for value in later[0]],
            sorted(local.seen),
            describe(model),
        ]
    )


def test_a_runs_settings_are_filled_in_place(tmp_path):
    on_ranks(1, settings_of_a_run, tmp_path, 2)
    assert on_ranks(1, settings_of_a_run, tmp_path, 3) == on_ranks(1, settings_of_a_run, None, 3)
