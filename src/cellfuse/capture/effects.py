"""Where Dynamo's rule against side effects in a step is too lax or too strict. `comptime` calls these."""

from operator import length_hint
from typing import Any

from torch import fx
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.variables import ConstDictVariable, ListVariable, VariableTracker
from torch._dynamo.variables.base import current_scope_id, is_side_effect_safe
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.iter import IteratorVariable

from .functions import is_hook
from .marks import refuse


def lend_state(context: ComptimeContext) -> None:
    """Let the steps write to the lists and dicts of `state`, if their caller may."""
    for owner in _owners(context):
        if is_side_effect_safe(owner):
            owner.scope = current_scope_id() + 1


def return_state(context: ComptimeContext) -> None:
    for owner in _owners(context):
        owner.scope = min(owner.scope, current_scope_id())


def _owners(context: ComptimeContext) -> list[Any]:
    parts = _found(_frame(context).symbolic_locals["state"], (ListVariable, ConstDictVariable))
    return [part.mutation_type for part in parts if part.mutation_type]


def note(context: ComptimeContext) -> None:
    """Before the first step."""
    frame = _frame(context)
    effects = frame.output.side_effects
    roots = [
        frame.symbolic_locals,
        frame.symbolic_globals,
        effects.id_to_variable,
        effects.store_attr_mutations,
    ]
    frame.before_steps = _positions(roots), len(frame.output.random_calls), None


def compare(context: ComptimeContext) -> None:
    """After each step. Only the first may put a hook on a tensor from outside, such as its state."""
    frame = _frame(context)
    positions, draws, hooks = frame.before_steps
    if len(frame.output.random_calls) != draws:
        refuse("the step draws from Python's random module. Use torch.rand and its kin.")
    if any(_position(iterator) != position for iterator, position in positions):
        refuse("the step advances an iterator. Pass its items as an input.")
    found = _outer_hooks(frame.output)
    count = len(found) + len(frame.output.side_effects.tensor_hooks)
    if hooks not in (None, count):
        refuse("each step puts a hook on a tensor that it did not make. Register it before the loop.")
    frame.before_steps = positions, draws, count
    # Dynamo moves such a hook to the tensor's graph, but leaves what the hook reads in the step's.
    for node in found:
        for tracer in reversed(frame.output.tracers):
            if tracer.graph is node.graph:
                break
            for outer, inner in tracer.lifted_freevars.items():
                node.replace_input_with(inner.node, outer.node)


def _positions(roots: Any) -> list[tuple[Any, list]]:
    """Of all iterators within reach, among them those that a generator holds."""
    iterators, seen = _found(roots, (IteratorVariable, LocalGeneratorObjectVariable)), {}
    for iterator in iterators:
        if id(iterator) not in seen:
            seen[id(iterator)] = iterator, _position(iterator)
            if frame := getattr(iterator, "inline_tracer", None):
                held = [frame.stack, frame.symbolic_locals]
                iterators += _found(held, (IteratorVariable, LocalGeneratorObjectVariable))
    return list(seen.values())


def _position(iterator: Any) -> list:
    """Dynamo's variables equal only themselves."""
    if frame := getattr(iterator, "inline_tracer", None):
        return [frame.instruction_pointer, *frame.stack, *frame.symbolic_locals.values()]
    return [length_hint(field) if hasattr(field, "__next__") else field for field in vars(iterator).values()]


def _outer_hooks(output: Any) -> list[fx.Node]:
    outer = (node for tracer in output.tracers[:-1] for node in tracer.graph.nodes)
    return [node for node in outer if is_hook(node)]


def _found(roots: Any, kinds: tuple[type, ...]) -> list[Any]:
    """`isinstance` would make Dynamo build, and guard, variables that nothing has used."""
    found: list[Any] = []
    VariableTracker.visit(found.append, roots)
    return [variable for variable in found if issubclass(type(variable), kinds)]


def _frame(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
