"""What DataParallel keeps equal beside plain gradients: buffers, copies, frozen parameters, and
gradients of another type."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, join, on_ranks, printed_by
from strategic import assert_same, is_equal_on_all_ranks, loss_of, new_net, sgd, train, wrapped
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel

import convoy

CASES = []


def on_two_ranks(case):
    CASES.append(case)
    return case


def statistics_of(net):
    return net.body[1].running_mean, net.body[1].running_var


@on_two_ranks
def an_evaluation_gives_the_results_of_stock_ddp(rank, _):
    outputs = []
    for wrapper in nn.parallel.DistributedDataParallel, convoy.DataParallel:
        model = wrapper(new_net())
        optimizer = sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        outputs.append(model.eval()(torch.ones(1, 12)))
    assert outputs[0].equal(outputs[1])
    assert is_equal_on_all_ranks(outputs[1])

    own = convoy.DataParallel(new_net(), broadcast_buffers=False)
    loss_of(own, 0).backward()
    assert not is_equal_on_all_ranks(statistics_of(own)[0])


@on_two_ranks
def one_rank_can_evaluate_and_copy_alone(rank, _):
    net = new_net()
    net.head.requires_grad_(False)
    model = convoy.DataParallel(net)
    loss_of(model, 0).backward()
    net.head.requires_grad_(True)
    if rank == 0:
        for evaluated in model.eval(), model.module, copy.deepcopy(model):
            evaluated(torch.ones(1, 12))
    loss_of(model.train(), 1).backward()
    assert is_equal_on_all_ranks(net.head.weight.grad, *statistics_of(net))


@on_two_ranks
def two_graphs_that_saved_the_same_buffers_can_both_run_backward(rank, _):
    model = convoy.DataParallel(new_net())
    for loss in [loss_of(model, 0), loss_of(model, 1)]:
        loss.backward()
    assert is_equal_on_all_ranks(*statistics_of(model))


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("last", None)
        self.register_buffer("positions", torch.zeros(0), persistent=False)
        with torch.inference_mode():
            self.register_buffer("constant", torch.ones(2))

    def forward(self, x):
        self.last = x.sum()
        self.positions = torch.arange(len(x))
        return super().forward(x).sum()


@on_two_ranks
def replaced_buffers_are_followed_unless_their_shapes_differ(rank, _):
    net = Remembering()
    constant, net.constant = net.constant, None
    model = convoy.DataParallel(net)
    net.constant = constant
    model(torch.full((2 + rank, 1), 5.0 + rank)).backward()
    assert (net.last.item(), len(net.positions)) == (10, 2 + rank)


@on_two_ranks
def strategies_send_buffers_when_they_communicate(rank, _):
    for switch, expected in [
        ("gradient_merge", [False, True] * 2),
        ("dgc", [True] * 4),
        ("localsgd", [True, False, False, True]),
    ]:
        model, optimizer = wrapped(switch)
        seen = []
        for step in range(4):
            train(model, optimizer, [step])
            seen.append(is_equal_on_all_ranks(statistics_of(model)[0]))
        assert seen == expected, switch
        train(model, optimizer, [4])
        optimizer.flush()
        assert is_equal_on_all_ranks(*statistics_of(model))
        assert printed_by(model.eval) == ""
    train(model.train(), optimizer, [5])
    assert "statistics may differ between ranks" in printed_by(model.eval)
    optimizer.flush()


@on_two_ranks
def a_copy_is_a_replica_of_its_own(rank, _):
    model = convoy.DataParallel(nn.Linear(1, 1, bias=False))
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(model), loaded, AveragedModel(model).module:
        assert list(twin.state_dict()) == ["weight"]
        assert twin.weight is twin.module.weight
        assert twin.weight.equal(model.weight)
        twin(torch.tensor([4.0 * rank])).backward()
        assert (twin.weight.grad.item(), model.weight.grad) == (2, None)
    copy.copy(model)(torch.tensor([6.0 * rank])).backward()
    assert model.weight.grad.item() == 3

    alone = [dist.new_group([member]) for member in range(2)][rank]
    dist.barrier()  # Rank 0 hosts the store, and must not exit before rank 1 has its group.
    twin = copy.deepcopy(convoy.DataParallel(nn.Linear(1, 1), process_group=alone))
    twin(torch.tensor([float(rank)])).backward()
    assert twin.weight.grad.item() == rank
    assert "Use .module" in str(error_of(lambda: torch.save(twin, file)))


@on_two_ranks
def wrappers_inside_wrappers_reduce_once_or_are_refused(rank, _):
    inner = convoy.DataParallel(nn.Linear(1, 1))
    outer = convoy.DataParallel(nn.Sequential(inner))
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    before = backend._get_sequence_number_for_group()
    outer(torch.tensor([2.0 * rank])).backward()
    assert inner.weight.grad.item() == 1
    assert backend._get_sequence_number_for_group() - before == 2  # A bucket, and the usage.
    whole = convoy.DataParallel(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
    part = convoy.DataParallel(whole.module[0])
    assert "Wrap it only once" in str(error_of(whole.module[1](part(torch.ones(1))).backward))

    stock = nn.parallel.DistributedDataParallel
    errors = [
        error_of(lambda: convoy.DataParallel(nn.Sequential(stock(nn.Linear(1, 1))))),
        error_of(lambda: stock(convoy.DataParallel(nn.Linear(1, 1)))(torch.ones(1))),
    ]
    assert all("Use only one of the wrappers" in str(error) for error in errors)
    sharded = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    assert "'weight' is sharded" in str(error_of(lambda: convoy.DataParallel(sharded)))


class Pair(nn.Module):
    def __init__(self, dtype=torch.float32, size=1):
        super().__init__()
        self.first = nn.Parameter(torch.ones(size, dtype=dtype))
        self.second = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, factor):
        return (self.first * factor).sum() + (self.second * factor).sum()

    def gradients(self):
        return [None if p.grad is None else p.grad[0].item() for p in self.parameters()]


def half_frozen(**options):
    net = Pair()
    net.second.requires_grad_(False)
    return net, convoy.DataParallel(net, **options)


@on_two_ranks
def freezing_is_followed_at_any_time(rank, _):
    net, model = half_frozen()
    loss = model(2.0 * rank)
    net.second.requires_grad_(True)  # After the forward pass, so it gets no gradient.
    loss.backward()
    assert net.gradients() == [1, None]

    loss = model(2.0 * rank)
    net.first.requires_grad_(False)
    loss.backward()
    assert net.gradients() == [1, 1]

    net, model = half_frozen()
    net.first.requires_grad_(False)
    net.second.requires_grad_(True)
    net(2.0 * rank).backward()  # Not through the wrapper.
    assert net.gradients() == [None, 1]

    net, model = half_frozen()
    with model.no_sync():
        model(2.0 * rank).backward()
    net.first.requires_grad_(False)
    net.second.requires_grad_(True)
    model(4.0 * rank).backward()
    assert net.gradients() == [1, 2]


@on_two_ranks
def gradients_are_averaged_in_their_own_type(rank, _):
    net = Pair(torch.bfloat16)
    net.first.grad_dtype = None
    model = convoy.DataParallel(net)
    net.first.grad = torch.zeros(1)
    assert "Set its grad_dtype" in str(error_of(model(1.0).backward))

    exact = (1 + 2**-10) / 2  # bfloat16 would round it to 0.5.
    for size in 1, 2**18:  # The larger gradient is born in its bucket.
        net = Pair(torch.bfloat16, size)
        net.first.grad_dtype = torch.float32
        net.second.requires_grad_(False)
        model = convoy.DataParallel(net)
        for _ in range(2):
            net.zero_grad()
            model(2.0 ** (-10 * rank)).backward()
            assert net.first.grad[-1].item() == exact
            net.second.grad_dtype = torch.float64
            net.second.requires_grad_(True)
        assert (net.second.grad.dtype, net.second.grad[0].item()) == (torch.float64, exact)

    table = nn.Embedding(2, 1, sparse=True).bfloat16()
    table.weight.grad_dtype = torch.float32
    model = convoy.DataParallel(table)
    (model(torch.tensor(0)) * 2.0 ** (-10 * rank)).backward()
    assert table.weight.grad.to_dense().tolist() == [[exact], [0]]

    net = Pair()
    net.first.grad_dtype = [torch.float32, torch.float64][rank]
    assert "grad_dtype Double" in str(error_of(lambda: convoy.DataParallel(net)))


@on_two_ranks
def strategies_keep_sums_in_the_type_of_the_gradient(rank, _):
    def make(**switches):
        net = Pair(torch.bfloat16)
        net.first.grad_dtype = net.second.grad_dtype = torch.float32
        return net, convoy.DistributedOptimizer(sgd(net), convoy.Strategy(**switches))

    merging = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 3, "avg": False}}
    (net, optimizer), (other, resumed) = make(**merging), make(**merging)
    for factor in 1.0, 2.0**-10:
        optimizer.minimize(net(factor))
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.flush()
    resumed.backward(other(0.0))
    assert resumed.reduce_gradients()
    assert other.gradients() == [1 + 2**-10] * 2

    net, optimizer = make(dgc=True, dgc_configs={"rampup_begin_step": 9})
    optimizer.minimize(net(1.0))
    optimizer.load_state_dict(optimizer.state_dict())
    memories = optimizer.state_dict()["convoy.own"]["dgc"].values()
    assert [memory.dtype for memory in memories] == [torch.float32] * 2

    net = Pair()
    net.first.grad_dtype = torch.float16
    error = error_of(lambda: convoy.DistributedOptimizer(sgd(net), convoy.Strategy(amp=True), net))
    assert "gradient of 'first': its grad_dtype is float16" in str(error)


@on_two_ranks
def local_sgd_resumes_after_freezing_between_two_averages(rank, folder):
    runs = []
    with convoy.Checkpointer(folder / "localsgd") as checkpointer:
        for is_resumed in False, True:
            model, optimizer = wrapped("localsgd", net=new_net(dropout=0))
            state = {"model": model, "optimizer": optimizer}
            if not is_resumed:
                model.gain.requires_grad_(False)
                train(model, optimizer, range(2))
            model.gain.requires_grad_(True)
            model.head.requires_grad_(False)
            if is_resumed:
                checkpointer.load(state)
            else:
                train(model, optimizer, [2])
                checkpointer.save(3, state)
            train(model, optimizer, [3])
            assert is_equal_on_all_ranks(*model.parameters())
            runs.append(model)
    assert_same(*runs)


def run_case(case, folder):
    case(join().rank, folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test(case, tmp_path):
    on_ranks(2, run_case, case, tmp_path)


def keep_a_graph_and_grow_a_frozen_table():
    rank, net = join().rank, nn.Sequential(nn.Embedding(2, 1), nn.BatchNorm1d(1))
    net[0].requires_grad_(False)
    net.register_buffer("factor", torch.zeros(1))
    model = convoy.DataParallel(net)
    net.factor.fill_(1 + 2 * rank)
    loss = (model(torch.arange(2)) * net.factor).sum()
    for _ in range(2):
        model.zero_grad()
        loss.backward(retain_graph=True)
        assert net[1].bias.grad.item() == 4

    net[0].weight.data = torch.arange(3.0)[:, None]
    net[0].requires_grad_(True)
    model(torch.arange(3))[rank].backward()
    assert net[0].weight.grad.shape == (3, 1)
    assert printed_by(model.eval) == ""
    with torch.no_grad():
        model.train()(torch.arange(2) + rank)
    assert "statistics may differ" in printed_by(model.eval)


def test_a_kept_graph_a_grown_table_and_a_last_forward_without_backward():
    on_ranks(2, keep_a_graph_and_grow_a_frozen_table)
