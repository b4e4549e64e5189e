"""Filling an optimizer from a checkpoint."""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._attributes import restore_attributes
from ._errors import MismatchError
from ._exact_load import is_from_torch
from ._nodes import Action, fact_of, items_of, pairs_of, refuse_other_kind, tag_of
from ._optimizer_parts import has_own_layout, inner_optimizers, saved_form_of
from ._restore_tensors import ParameterGuide, Place, Role
from ._state_kinds import SHARD_KEY, join, pipeline_of

if TYPE_CHECKING:
    from ._restore import Restorer

_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")

_Groups = list[list[torch.Tensor]]


def fill_optimizer(
    restorer: "Restorer", target: Optimizer, node: Any, path: str, place: Place
) -> Action:
    place = place.with_role(Role.TRAINED)._replace(resumes=True)
    pipeline, pairs = pipeline_of(target), pairs_of(node) or {}
    is_custom = has_own_layout(target) and pipeline is None
    # A checkpoint of format 1 has the consolidated state of a ZeroRedundancyOptimizer.
    form = target if "param_groups" in pairs else saved_form_of(target)
    is_consolidated = form is target and saved_form_of(target) is not target
    guide = restorer.present_state(form) if is_custom and not is_consolidated else {}
    numbers = _parameter_numbers(pairs)
    if numbers is None and not is_custom:
        refuse_other_kind(path, "an optimizer")
    groups = None if numbers is None else _find_groups(restorer, target, node, numbers)
    if groups is None and numbers is not None and not is_custom:
        own = [len(group["params"]) for group in target.param_groups]
        raise MismatchError(
            f"the optimizer '{path}' has groups of {own} parameters, but in the checkpoint "
            f"{list(map(len, numbers))}. Build it as the script that saved did before its loop"
        )
    if groups is not None and numbers is not None:
        _check_kind(target, pairs, path)
        by_number = dict(zip(itertools.chain(*numbers), itertools.chain(*groups), strict=True))
        guide = {**guide, "state": _guides(restorer, target, node, by_number, path)}
        _fill_weights(restorer, node, [p for group in groups for p in group], path, place)
    created = restorer.create(node, guide, path, place)
    if pipeline is not None:
        pipeline.check_loadable(restorer.create(pairs.get("strategy"), None, path, place)() or {})

    def load() -> None:
        state = created()
        if pipeline is not None:
            state.pop(SHARD_KEY, None)  # This rank's rows have been read, whoever saved them.
        if groups is not None:
            _regroup(target, groups, state["param_groups"], path)
        form.load_state_dict(state)
        if restorer.is_tracked:
            restore_attributes({"": target}, node)

    restorer.last.append(load)  # A strategy may put this rank's own weights over the model's.
    inner = inner_optimizers(target)
    for name, inner_node in (pairs_of(fact_of(node, "inner")) or {}).items():
        if name in inner:
            fill_optimizer(restorer, inner[name], inner_node, join(path, name), place)
    return lambda: target


def _parameter_numbers(pairs: dict[Any, Any]) -> list[list[int]] | None:
    """Returns each group's parameter numbers, or None unless the layout is torch's own."""
    groups = items_of(pairs.get("param_groups"))
    if groups is None or pairs_of(pairs.get("state")) is None:
        return None
    numbers: list[Any] = [(pairs_of(group) or {}).get("params") for group in groups]
    is_plain = all(type(own) is list and all(type(n) is int for n in own) for own in numbers)
    return numbers if is_plain else None


def _find_groups(
    restorer: "Restorer", target: Optimizer, node: Any, numbers: list[list[int]]
) -> _Groups | None:
    """The parameters that the saved groups stand for. None if they do not fit the optimizer.

    Names show the parameters that it gained or lost in training, and their order at the save.
    """
    own: _Groups = [list(group["params"]) for group in getattr(target, "param_groups", ())]
    names, sizes = node.get("parameters", ()), list(map(len, numbers))
    known = {id(parameter) for parameter in restorer.parameters.values()}
    unnamed = (p for group in own for p in group if id(p) not in known)
    flat: Any = [next(unnamed, None) if n is None else restorer.parameters.get(n) for n in names]
    if len(flat) == sum(sizes) and not any(p is None for p in flat):
        remaining = iter(flat)
        found = [list(itertools.islice(remaining, size)) for size in sizes]
        # Otherwise the script was edited to train more, which the load must not undo.
        if (restorer.is_tracked and "regrouped" in node) or _has_all(found, own):
            return found
    return own if list(map(len, own)) == sizes else None


def _has_all(groups: _Groups, of: _Groups) -> bool:
    pairs = zip(of, groups, strict=False)
    return len(of) <= len(groups) and all({*map(id, a)} <= {*map(id, b)} for a, b in pairs)


def _regroup(target: Optimizer, groups: _Groups, saved: list[dict[str, Any]], path: str) -> None:
    """Gives the optimizer the parameters of ``groups``, and ``saved`` the optimizer's order."""
    del target.param_groups[len(groups) :]
    for group, wanted in zip(target.param_groups, groups, strict=False):
        if {*map(id, group["params"])} != {*map(id, wanted)}:
            group["params"][:] = wanted
    for index, (wanted, settings) in enumerate(zip(groups, saved, strict=True)):
        if index == len(target.param_groups):
            names = settings.get("param_names")
            members = wanted if names is None else list(zip(names, wanted, strict=True))
            target.add_param_group({**settings, "params": members})
            _expect_group_again(target, wanted)
        own = target.param_groups[index]["params"]
        if len(own) != len(wanted):
            own[:] = wanted
        elif any(a is not b for a, b in zip(own, wanted, strict=True)):
            if (pipeline := pipeline_of(target)) is not None and pipeline.has_stages:
                raise MismatchError(
                    f"the optimizer '{path}' has its parameters in another order than at the "
                    "save. Build it from a list, not from a set"
                )
            places = {id(parameter): place for place, parameter in enumerate(wanted)}
            for key in settings.keys() & {"params", "param_names"}:
                settings[key] = [settings[key][places[id(parameter)]] for parameter in own]


def _expect_group_again(target: Optimizer, parameters: list[torch.Tensor]) -> None:
    """A resume inside an epoch runs the epoch's first lines again, which may add the group.

    Torch would refuse that as a duplicate, so the optimizer passes over it once.
    """
    add, expected = target.add_param_group, [{*map(id, parameters)}]

    def add_unless_restored(group: dict[str, Any]) -> None:
        given = group["params"]
        members = [given] if isinstance(given, torch.Tensor) else list(given)
        ids = {id(member[1] if isinstance(member, tuple) else member) for member in members}
        if ids in expected:
            expected.clear()
        else:
            group["params"] = members
            add(group)

    vars(target)["add_param_group"] = add_unless_restored


def _check_kind(target: Optimizer, pairs: dict[Any, Any], path: str) -> None:
    groups = [pairs_of(group) or {} for group in items_of(pairs["param_groups"]) or ()]
    for setting in ("betas", "momentum", "alpha", "lr_decay", "rho"):
        if groups and setting in getattr(target, "defaults", ()) and setting not in groups[0]:
            raise MismatchError(
                f"the optimizer '{path}' is of another kind than in the checkpoint, "
                f"which has no '{setting}'"
            )


def _guides(
    restorer: "Restorer", target: Optimizer, node: Any, by_number: dict[int, Any], path: str
) -> dict[int, ParameterGuide]:
    pipeline, stored = pipeline_of(target), restorer.tensors.stored
    is_torch = is_from_torch(getattr(target, "optimizer", target))
    layouts = dict(enumerate(node.get("layouts", ())))
    guides = {}
    for number, state in (pairs_of((pairs_of(node) or {})["state"]) or {}).items():
        parameter = by_number.get(number)
        if parameter is None or nn.parameter.is_lazy(parameter):
            continue
        rows = pipeline.own_rows(number) if pipeline is not None else None
        present = target.state.get(parameter)
        guides[number] = ParameterGuide(parameter, layouts.get(number) or None, rows, present)
        if not is_torch or id(parameter) in restorer.reshaped_parameters:
            continue
        for key, value in (pairs_of(state) or {}).items():
            if key in _SHAPED_LIKE_THE_PARAMETER and tag_of(value) == "tensor":
                at = join(path, f"state.{number}.{key}")
                stored.check_fits(value["tensor"], at, parameter.shape, None)
    return guides


def _fill_weights(
    restorer: "Restorer", node: Any, parameters: list[torch.Tensor], path: str, place: Place
) -> None:
    """Fills the parameters that no tracked module holds."""
    known = {id(parameter) for parameter in restorer.parameters.values()}
    for index, weights in node.get("weights", ()) if restorer.is_tracked else ():
        if index < len(parameters) and id(parameters[index]) not in known:
            at = join(path, f"weights.{index}")
            restorer.last.append(restorer.fill(parameters[index], weights, at, place))
