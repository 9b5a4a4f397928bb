"""Changes to Triton's interpreter, for the checks that use it."""

import operator
from dataclasses import replace
from types import SimpleNamespace

from triton import language
from triton.runtime import interpreter


def mend_interpreter():
    """Let Triton 3.6's run beside NumPy 2.5, which refuses how it reads a loop's bounds."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def quicken_interpreter():
    """Spare it work that changes no result, in a process that compiles no kernel.

    It patches the whole language anew at each call of a kernel or of a helper, though once for
    each module is enough. It also tests each integer for overflow, and then ignores the answer.
    """
    patch, patched_modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _work_out_each_type_once()


def _work_out_each_type_once():
    """Every operation describes its result's type anew. A type's name says all that it is."""
    to_numpy, numpy_types = interpreter._get_np_dtype, {}
    build_block, blocks = language.block_type.__init__, {}
    build_tensor, tensors = language.tensor.__init__, {}

    def numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = to_numpy(kind)
        return numpy_types[kind.name]

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *map(operator.index, shape))) not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, kind):
        if kind.name not in tensors:
            build_tensor(self, None, kind)
            tensors[kind.name] = dict(vars(self))
        vars(self).update(tensors[kind.name], handle=handle)

    interpreter._get_np_dtype = numpy_type
    language.block_type.__init__, language.tensor.__init__ = block, tensor


def multiply_in_order(set_attribute):
    """Its own product uses BLAS, which rounds a row by its place in the tile."""

    def dot(_, a, b, start, *options):
        sums = start.data.copy()
        for k in range(a.data.shape[1]):
            sums += a.data[:, k, None] * b.data[k]
        return interpreter.TensorHandle(sums, start.dtype.scalar)

    set_attribute(interpreter.InterpreterBuilder, "create_dot", dot)
