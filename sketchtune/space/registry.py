"""Rules by name, and the rule sets."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TypeAlias, overload

from sketchtune.errors import Error
from sketchtune.space import cpu, cuda, winograd
from sketchtune.space.sketch import Finish, Postproc, Rewrite, Rule
from sketchtune.target import Target

Rules: TypeAlias = str | Sequence[Rule | str]

_RULE_SETS: dict[str, Mapping[str, Sequence[Sequence[Rule]]]] = {"cpu": cpu.RULE_SETS, "cuda": cuda.RULE_SETS}
_FINISHES = {"cpu": Finish(cpu.POSTPROCS, cpu.PLANNERS), "cuda": Finish(cuda.POSTPROCS, cuda.PLANNERS, cuda.SCREEN)}
_REWRITES = {"cpu": cpu.REWRITES, "cuda": cuda.REWRITES}
_SET_NAMES = ("default", "classic")
_OF_TVM = ("conv2d_NCHWc_int8", "dense_int8", "batch_matmul_int8")  # TOPI's others start with "meta_schedule."

_named: dict[str, Rule] = {
    **{f"conv2d_{layout}_winograd_data_pack": winograd.data_pack for layout in ("nhwc", "nchw")},
    "conv2d_nhwc_winograd_inverse": winograd.inverse,
    "conv2d_nchw_winograd_inverse": winograd.inverse_in_registers,
}


@overload
def register_rule(name: str) -> Callable[[Rule], Rule]: ...
@overload
def register_rule(name: str, rule: Rule) -> Rule: ...
def register_rule(name: str, rule: Rule | None = None) -> Rule | Callable[[Rule], Rule]:
    """Name a rule, so that a block's `schedule_rule` attribute or `rules=[...]` can choose it. Also a decorator.

    A later rule of the same name replaces the earlier, so that a notebook cell can be run again.
    """
    if not isinstance(name, str) or name in (*_SET_NAMES, "None"):
        raise Error(f'{name!r} cannot name a rule; write @register_rule("my_rule")')
    if rule is None:
        return lambda rule: register_rule(name, rule)
    if not callable(rule):
        raise Error(f"a rule is a function (schedule, block, target) -> list of schedules, not {rule!r}")
    _named[name] = rule
    return rule


def is_left_to_default_rules(name: object) -> bool:
    """Whether a block's `schedule_rule` is one that TVM's own operators name, and that nobody has registered here."""
    return isinstance(name, str) and name not in _named and (name.startswith("meta_schedule.") or name in _OF_TVM)


def named(name: object, asker: str) -> Rule:
    if not isinstance(name, str) or name not in _named:
        known = ", ".join(sorted(_named))
        raise Error(
            f"{asker} asks for the unknown rule {name!r}; add it with register_rule, or use one of {known}, None"
        )
    return _named[name]


def pipelines(rules: Rules, target: Target) -> list[list[Rule]]:
    """The sequences of rules whose sketches make up a design space. A rule set may be several."""
    if isinstance(rules, str) and rules not in (*_SET_NAMES, *_named):
        raise Error(f'unknown rules {rules!r}; use "default", "classic", or a list of rules')
    alternatives: list[Sequence[Sequence[Rule]]] = []
    for entry in [rules] if isinstance(rules, str) or callable(rules) else rules:
        if isinstance(entry, str) and entry in _SET_NAMES:
            alternatives.append(_RULE_SETS[target.kind][entry])
        else:
            alternatives.append([[entry if callable(entry) else named(entry, "`rules`")]])
    return [[rule for part in parts for rule in part] for parts in product(*alternatives)]


def finish(target: Target, own_postprocs: Sequence[Postproc] = ()) -> Finish:
    return _FINISHES[target.kind]._replace(own_postprocs=own_postprocs)


def rewrites(rules: Rules, target: Target) -> Sequence[Rewrite]:
    """What is done to the whole program before the rules visit it. Only the default set has any."""
    return _REWRITES[target.kind] if rules == "default" else ()
