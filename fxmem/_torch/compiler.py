"""Private torch APIs for code that torch.compile traces. None imports the compiler before it runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

TRACED_TENSORS = (FakeTensor, FunctionalTensor)


class Compilation:
    """The graph that the compiler is building."""

    def __init__(self, translator: Any) -> None:
        self._output = translator.output
        self.graph: fx.Graph = self._output.graph  # inside a checkpoint, that checkpoint's
        self.is_nested: bool = self._output.current_tracer.parent is not None
        self.may_break: bool = not (self._output.root_tx.one_graph or translator.error_on_graph_break)
        self.fake_mode = translator.fake_mode
        self.notes: dict[str, Any] = vars(self._output).setdefault("_fxmem_notes", {})

    def when_finished(self, function: Callable[[], Any]) -> None:
        """Call a function that may edit the graph, unless the compiler gives this attempt up."""

        def finish(module: fx.GraphModule) -> None:
            function()
            module.recompile()

        self._output.add_graph_finalizer(finish)

    def set_memory_budget(self, share: float) -> None:
        """Compile this graph under an `activation_memory_budget` of its own."""
        self.recompute_safely(activation_memory_budget=share)

    def recompute_safely(self, **budget: float) -> None:
        """Keep backward from repeating what would give another result."""
        from fxmem._torch.compiled.partition import recomputing_safely

        if (note := f"recomputes {[*budget]}") not in self.notes:
            self.notes[note] = None
            self._output.compiler_fn = recomputing_safely(self._output.compiler_fn, **budget)

    def require(self, condition: Callable[[], bool], text: str) -> None:
        """Compile again when a condition no longer holds."""
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import GlobalStateSource

        def build(builder: Any, guard: Any) -> None:
            builder.guard_manager.root.add_lambda_guard(lambda _: condition(), [text], guard.user_stack)

        install_guard(GlobalStateSource().make_guard(build))


def ask(question: Callable[..., Any], *args: Any) -> Any:
    """In traced code, have the compiler run `question(compilation, *args)`, which gets a tensor as its
    node. The answer is a constant. Where nothing is traced it is None."""
    from torch._dynamo.comptime import comptime

    answer = None
    comptime(_answer)
    return answer


def _answer(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables = translator.symbolic_locals
    given = [variable.realize() for variable in variables["args"].items]
    args = [item.as_proxy().node if isinstance(item, TensorVariable) else item.value for item in given]
    question = variables["question"].realize().get_function()
    variables["answer"] = ConstantVariable.create(question(Compilation(translator), *args))


def settings_of(compiled: Any) -> dict[str, Any]:
    """Return the keywords that `torch.compile` made a module or a function with."""
    context = getattr(compiled, "dynamo_ctx", None) or inspect.getclosurevars(compiled).nonlocals["self"]
    return {**backend_of(context.callback), "dynamic": context._dynamic, "fullgraph": context.fullgraph}


def backend_of(callback: Any) -> dict[str, Any]:
    """Return the keywords `backend` and, for Inductor, `options`, behind one of Dynamo's callbacks."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    name = getattr(callback, "compiler_name", None)
    if name == "inductor":
        return {"backend": name, "options": dict(callback.config)}
    return {
        "backend": name
        if name in torch.compiler.list_backends(())
        else getattr(callback, "compiler_fn", callback)
    }


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def inside(model: Any) -> torch.nn.Module | None:
    """Return the module that `torch.compile` made `model` of, if it did."""
    is_wrapper = isinstance(model, torch.nn.Module) and getattr(
        vars(model).get("dynamo_ctx"), "callback", None
    )
    return model._orig_mod if is_wrapper else None


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def copy_before(node: fx.Node, source: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node):
        copy = node.graph.call_function(torch.clone, (source,))
    copy.meta["example_value"] = value_of(source)
    return copy


def never_a_frame(function: Callable[..., Any], with_callees: bool = False) -> None:
    """Run a function as Python when compiled code calls it. By default, what it calls is still compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
