"""A weight that is held in 8 bits, and is a float tensor to every reader."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from lttune.core.layer import Epilogue, KeptWeight, Weight
from lttune.cuda.arrays import dense_strides
from lttune.errors import ArgumentError
from lttune.torch import plain, terms
from lttune.torch.linear import linear
from lttune.torch.operators import needs_gradient

aten, _is_compiling = torch.ops.aten, torch.compiler.is_compiling
_X_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The names under which it shows the tensors of a Weight.
_TENSORS = ("qdata", "scale", "sums", "input_scale", "input_zero_point")


class _Shadow:
    pass


# By their weights' ids: a weight's own attributes may be swapped, unless it has a weak reference.
_shadows: WeakValueDictionary[int, _Shadow] = WeakValueDictionary()


class Int8Weight(Tensor):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    """Floats [N, K], or [experts, N, K], held as `qdata`, a `scale` for each row, and a `rotation`.

    It also says how its input is quantised. `linear` runs on the kernels, any other read
    dequantises, and a write quantises the rows that it changed again. A view is an Int8Weight too,
    with its own sizes and strides over the same values, so that a write through it is not lost.
    """

    held: Weight
    fields: dict[str, Any]  # The same. A compiled model need not check a dict that is unchanged.
    qdata = property(lambda self: self.held.w, doc="int8, or e4m3 from a checkpoint that has that.")
    scale = property(lambda self: self.held.w_scale)
    sums = property(lambda self: self.held.w_sums)
    input_scale = property(lambda self: self.held.x_scale)
    input_zero_point = property(lambda self: self.held.x_zero_point)
    rotation = property(lambda self: self.held.rotation)
    order: str  # "nk" if it shows all of qdata, "kn" if that transposed, and empty for other views.
    share: Any  # Its place in a matrix that holds its siblings too.
    _floats: Tensor | None = None

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter by calling the type of the one that it replaces."""
        return nn.Parameter(data, requires_grad)

    @staticmethod
    def of(given: Weight, dtype: torch.dtype | None = None, asymmetric: bool = False) -> Any:
        """From 8-bit values and their scales, or from floats, which are rotated and quantised.

        `dtype` is that of the floats that it shows.
        """
        if terms.is_wide(floats := given.w):
            w, w_scale = terms.quantized(_dense(floats), given.rotation, torch.int8)
            given, dtype = given._replace(w=w, w_scale=w_scale), dtype or floats.dtype
        return wrap(terms.checked(given, asymmetric), dtype or torch.get_default_dtype())

    def holding(self, values: Tensor) -> Any:
        """The weight that takes this one's place: `values` if it can, or else their like."""
        if isinstance(values, Int8Weight) and values.order == self.order:
            return values
        _check_floats(values)
        floats = _dense(values.T if self.order == "kn" else values)
        w, w_scale = terms.quantized(floats, self.rotation, self.qdata.dtype)
        given = self.held._replace(w=w, w_scale=w_scale)
        new = Int8Weight.of(given, values.dtype, self.sums is not None)
        return new.T if self.order == "kn" else new

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        """An empty tensor like its floats, and then the tensors that it holds."""
        held = (part for part in self.held if isinstance(part, Tensor))
        return self.qdata.new_empty(0, dtype=self.dtype), *held

    def moved(self, move: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Any:
        """With each of its tensors as `move` gives it."""
        new = Weight._make(move(part) if isinstance(part, Tensor) else part for part in self.held)
        return wrap(new._replace(w=terms.padded(new.w)), dtype or self.dtype, self)

    def _shadow(self) -> object:
        """An object that is no tensor, and has this weight's very attributes."""
        shadow = _shadows.setdefault(id(self), _Shadow())
        shadow.__dict__ = self.__dict__
        return shadow

    def __setattr__(self, name: str, value: Any) -> None:
        """`swap_tensors`, by which diffusers offloads a weight, gives it another's attributes."""
        super().__setattr__(name, value)
        if name == "__dict__":
            self._shadow()

    def dequantize(self) -> Tensor:
        """Its floats, as an ordinary tensor."""
        return self._view_of(*self._rows())

    def _rows(self) -> tuple[Tensor, slice]:
        """The floats of the rows that this view reaches, and which rows those are."""
        first, k = self.storage_offset(), self.qdata.shape[-1]
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
        rows = slice(first // k, (first + reach) // k + 1)
        scaled = self.qdata.flatten(0, -2)[rows].float() * self.scale.flatten()[rows, None]
        return plain.rotated(scaled, self.rotation, back=True).to(self.dtype).contiguous(), rows

    def _view_of(self, floats: Tensor, rows: slice) -> Tensor:
        offset = self.storage_offset() - rows.start * self.qdata.shape[-1]
        return floats.as_strided(self.shape, self.stride(), offset)

    def _write(self, op: Any, given: tuple[Any, dict[str, Any]]) -> None:
        before, rows = self._rows()
        floats = self._view_of(after := before.clone(), rows)
        args, kwargs = tree_map_only(
            Int8Weight, lambda w: floats if w is self else _dense(w), given
        )
        op(*args, **kwargs)
        w, scale = self.qdata.flatten(0, -2)[rows], self.scale.flatten()[rows]
        new_w, new_scale = terms.quantized(after, self.rotation, w.dtype)
        is_same = (after == before).all(1)
        w.copy_(w.where(is_same[:, None], new_w))
        scale.copy_(scale.where(is_same, new_scale))
        if self.sums is not None:
            self.sums.flatten()[rows] = w.sum(1)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_linear if function is functional.linear else function)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.is_pinned.default:
            return args[0].qdata.is_pinned()
        # Under inference_mode, such operators as `to` and `matmul` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0], cls) and (result := args[0]._kept(op, args[1:], kwargs)) is not None:
            return result if op._schema.returns else None
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        changed = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
        targets = [t for t in tree_leaves([*map(given.get, changed)]) if isinstance(t, cls)]
        if not targets:
            args, kwargs = tree_map_only(cls, _dense, (args, kwargs))
            return op(*args, **kwargs)
        if len(targets) > 1 or torch.Tag.inplace_view in op.tags:
            raise ArgumentError(f"{op} cannot change an int8 weight; give its layer to skip")
        targets[0]._write(op, (args, kwargs))
        return targets[0] if op._schema.returns else None

    def _kept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that needs no floats, or None."""
        if op is aten.copy_.default and isinstance(args[0], Int8Weight):
            if self.order and _form(args[0]) == _form(self):
                for own, given in zip(self.held[:3], args[0].held, strict=False):
                    if own is not None:
                        own.copy_(given)
                return self
        elif op is aten.copy_.default:
            _check_floats(args[0])
        elif op in (aten._pin_memory.default, aten.record_stream.default):
            return self.moved(lambda t: t if (new := op(t, *args, **kwargs)) is None else new)
        elif op is aten._to_copy.default and self.order and self._floats is None:
            place = {name: kwargs[name] for name in ("device", "non_blocking") if name in kwargs}
            if terms.is_wide(dtype := kwargs.get("dtype") or self.dtype):
                return self.moved(lambda tensor: op(tensor, **place), dtype)
        elif op.is_view and op is not aten.view.dtype:
            whole = torch.empty(self.qdata.numel(), dtype=self.dtype, device="meta")
            own = whole.as_strided(self.shape, self.stride(), self.storage_offset())
            with torch.inference_mode(self.is_inference()):  # A view shares its base's version.
                views = op(own, *args, **kwargs)
                return tree_map_only(Tensor, lambda view: wrap(self.held, self.dtype, view), views)
        return None

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """PyTorch alone would take the new sizes and device, and leave the old values."""
        Tensor.data.__set__(self, new := self.holding(values))
        self.__dict__.pop("parts", None)
        if new.qdata is not self.qdata:
            self.held, self.fields, self.share = new.held, new.fields, None

    # Whoever calls these wants memory that holds floats.
    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.clone().contiguous(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def storage(self) -> Any:
        """That of a copy of its floats, which safetensors then finds at `data_ptr`."""
        floats = self.contiguous()
        self._floats = floats.cpu() if self._floats is None else self._floats.copy_(floats)
        return self._floats.untyped_storage()

    def data_ptr(self) -> Any:
        return super().data_ptr() if self._floats is None else self._floats.data_ptr()

    def __repr__(self, **_: Any) -> str:
        return f"Int8Weight({list(self.shape)}, {self.dtype}, rotation={self.rotation})"

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        if not self.order:
            return self.dequantize().__reduce_ex__(_)  # type: ignore[no-any-return]
        is_parameter = isinstance(self, nn.Parameter)
        return _rebuild, (self.held._asdict(), self.dtype, self.order, is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo)).requires_grad_(self.requires_grad)

    # These two let torch.compile trace code that reads it.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _TENSORS if getattr(self, name) is not None]
        return names, (*self.held[len(_TENSORS) :], self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(tensors: Any, rest: Any, shape: Any, strides: Any) -> Any:
        *options, dtype, offset = rest
        return _wrap(Weight(*map(tensors.get, _TENSORS), *options), dtype, shape, strides, offset)


def held(weight: Any) -> Weight:
    """For the call of an Int8Weight or a join."""
    if not _is_compiling():
        return weight.held  # type: ignore[no-any-return]
    if isinstance(weight, Int8Weight):  # torch.export sees only what is read by its own name.
        return Weight(*(getattr(weight, name) for name in _TENSORS), *weight.held[len(_TENSORS) :])
    return Weight(*(weight.fields[name] for name in Weight._fields))


def wrap(weight: Weight, dtype: torch.dtype, view: Tensor | None = None) -> Any:
    """All of a weight that is in the kernels' form, or the part that has the strides of `view`."""
    view = torch.empty(weight.w.shape, device="meta") if view is None else view
    return _wrap(weight, dtype, view.shape, view.stride(), view.storage_offset())


def _wrap(weight: Weight, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Any:
    new = Tensor._make_wrapper_subclass(
        Int8Weight, shape, strides, offset, dtype=dtype, device=weight.w.device
    )
    new.held, new.fields, new.share = KeptWeight(*weight), weight._asdict(), None
    whole = [*zip(weight.w.shape, dense_strides(tuple(weight.w.shape)), strict=True)]
    own = None if offset else [*zip(shape, strides, strict=True)]
    new.order = "nk" if own == whole else "kn" if own == whole[::-1] else ""
    return new


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_whole = isinstance(weight, Int8Weight) and weight.order == "nk" and weight.dim() == 2
    if is_whole and input.dtype in _X_DTYPES and not needs_gradient(weight):
        return linear(_dense(input), held(weight), epilogue=Epilogue(bias))
    return functional.linear(input, weight, bias)


def _check_floats(values: Tensor) -> None:
    if not terms.is_wide(values):
        raise ArgumentError(f"a weight takes floats, not {values.dtype}; its own are in qdata")


def _form(weight: Int8Weight) -> tuple[Any, ...]:
    return weight.order, weight.shape, weight.held.scheme


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, Int8Weight) else tensor


def _rebuild(fields: dict[str, Any], dtype: torch.dtype, order: str, is_parameter: bool) -> Any:
    """Stored files name this function, and the fields of Weight."""
    new = wrap(Weight(**fields), dtype).moved(lambda tensor: tensor)
    new = new.T if order == "kn" else new
    return nn.Parameter(new, requires_grad=False) if is_parameter else new


torch.serialization.add_safe_globals([_rebuild])
