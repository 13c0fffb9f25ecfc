"""Where a kernel's run-time check fails, Python takes a few steps, and may find a new path to compile."""

import optree

from ..runtime.program import has_saved_tensor_hooks
from .binding import Binding
from .carried import Carry
from .compiled import CompiledStep
from .containers import are_unshared
from .errors import NotCompilable
from .given_draws import GivenDraws
from .learning import MOST_FAILURES, Learner
from .running import Noise, run_kernel
from .verification import verify


def run_in_kernels(learner: Learner, first: Binding) -> None:
    """Take as many of the loop's steps as is worth while. The rest are left to the plain loop."""
    loop, detours = learner.loop, 0
    binding: Binding | None = first
    if first.step.carrying.spoilt and not loop.taken:  # the caller's own tensor changes in the first step
        loop.advance()
        binding = learner.find()
    while binding and detours < MOST_FAILURES:
        step, inputs = binding.step, optree.tree_leaves(loop.inputs)
        if step.carrying and not step.carrying.allows(
            binding.all_states(loop.state), inputs, binding.captures
        ):
            return
        if step.carrying.spoils_containers and not are_unshared(loop.state, (loop.start, loop.outputs[-1:])):
            loop.advance()
            binding = learner.find()
            continue
        if not (noises := run_kernel(loop, binding)):
            step.dead_ends = 0
            return
        for noise in noises:
            binding = binding and _detour(learner, binding, noise, failed=noise is noises[-1])
        detours += bool(binding and binding.step is step)
        if not loop.done and (not binding or detours == MOST_FAILURES):
            step.dead_ends += 1


def _detour(learner: Learner, binding: Binding, noise: Noise, failed: bool) -> Binding | None:
    """Take one step on the kernel's noise. What is to run the steps after it?"""
    old, loop = binding.step, learner.loop
    learns = failed and old.fruitless < MOST_FAILURES and not has_saved_tensor_hooks()
    if learns or noise:
        learner.draws = GivenDraws(old, noise)
        learner.carry = Carry(
            tuple(binding.carried), old.carrying.kept | old.carrying.spoilt, old.may_overwrite
        )
        try:
            step = learner.advance()
        finally:
            learner.draws.commit()
    else:
        loop.advance()
    if not learns:
        return learner.find() if failed or old.carrying or loop.done else binding
    seen = step.seen
    old.fruitless += seen.carry.inputs <= old.may_overwrite
    old.may_overwrite |= seen.carry.inputs
    if seen.problem or seen.ambiguous:
        return learner.find()
    try:
        new = CompiledStep(seen, learner.operands, binding)
        captures = {id(t): t for t in (*binding.captures, *seen.recorder.captures)}
        verify(new, seen, seen, list(captures.values()), loop.masks)
    except NotCompilable:
        return None
    new.borrowed = frozenset(x for x in new.lowered.step.nodes() if not x.args)
    learner.add(new, [step] if new.reads_flags else [step, learner.key(loop.state), *old.keys])
    return learner.find()
