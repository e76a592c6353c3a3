"""A model on a CPU, run by ONNX Runtime. The twin is the model itself.

A decoding step is over a thousand small operations, and Python takes longer to start them than a CPU takes to read the
weights. ONNX Runtime starts them from C++, multiplies int8 weights as integers, and compiles nothing. `in_onnx` gives
a copy of the model whose `hidden` and `logits` are two graphs, so the engine runs it as it runs any other.

Only `Attend` is not traced. The runtime has one operator for it, which works on our KV cache in place.

Shapes: B rows, T time, C width, H query heads, K key and value heads, S capacity, D head size, V vocabulary.
"""

import copy
import ctypes
import os
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or loading it would store an identifier, and report to its makers

import onnxruntime
import torch
from torch import Tensor

from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.kernels.choose import TOLERANCE, require_agreement
from nanochat.kernels.onnx_graph import EXTRAS, TYPES, Tracer
from nanochat.model.attention import Attend
from nanochat.model.cache import KVCache
from nanochat.model.layers import Transformer

PIECE = 512  # tokens in one run, during which Ctrl-C goes unheard
SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()


def keep_sessions_forever() -> None:
    """A forked child lacks a session's threads. If it freed the session, it would wait for them without end."""
    for session in SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=keep_sessions_forever)


def floats(*shape: int) -> Tensor:
    """The runtime writes to its address, so PyTorch's defaults must have no say."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class Program:
    """A traced graph, ready to run. It reads and writes tensors where they lie."""

    def __init__(self, tracer: Tracer, folder: Path) -> None:
        options, graph, self.tables = onnxruntime.SessionOptions(), tracer.finish(), tracer.tables
        self.looked_up = tracer.looked_up
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # an error is raised anyway
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, others need the cores
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy()) for tensor in graph.large.values()]
        options.add_external_initializers(list(graph.large), values)
        self.session = onnxruntime.InferenceSession(graph.serialized(), options, ["CPUExecutionProvider"])
        SESSIONS.add(self.session)

    def run(self, binding: Any, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        held = {name: tensor.contiguous() for name, tensor in inputs.items()}  # a binding keeps only addresses
        held |= {name: table.stored() for name, table in self.tables.items()}
        held |= {name: table.rows(inputs["tokens"]) for name, table in self.looked_up.items()}
        bind(binding, held, outputs)
        self.session.run_with_iobinding(binding)


def bind(binding: Any, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    for bind_one, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            bind_one(name, "cpu", 0, TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())


class Hidden:
    """(B, T) tokens -> (B, T, C). Rows that have a past take one token each, unless there is only one row."""

    def __init__(self, model: Transformer, int8: bool, folder: Path) -> None:
        self.config, self.tracer = model.config, Tracer(int8)
        self.offset_layers: list[int] = []
        tokens, positions, before = (
            self.tracer.input(name, torch.zeros(2, length, dtype=torch.long))
            for name, length in (("tokens", 3), ("positions", 3), ("before", 1))
        )
        self.tracer.graph.input("last", torch.int32, [None])  # each row's last position
        self.tracer.graph.input("longest", torch.int32, [])
        traced = accelerate(model, Kernels())
        for module in traced.modules():
            if type(module) is Attend:
                vars(module)["forward"] = partial(self.trace_attend, copy.copy(module), positions)  # so, no cycle
        with self.tracer:
            hidden = traced.hidden(tokens, SimpleNamespace(append=lambda tokens: (positions, before)))  # type: ignore[arg-type]
        self.tracer.output("hidden", hidden)
        self.program = Program(self.tracer, folder)
        del self.tracer  # with its copies of the weights

    def trace_attend(self, attend: Attend, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: Any) -> Tensor:
        tracer, graph, layer = self.tracer, self.tracer.graph, attend.layer
        (B, T, H, D), K = q.shape, k.size(2)
        if attend.offset_keys:
            self.offset_layers.append(layer)
            tracer.output(f"newest_key{layer}", k[:, -1:])
            waiting = tracer.input(f"waiting_key{layer}", torch.zeros(B, 1, K, D))
            k = attend.offset_keys(k, torch.where(positions[:, :1, None, None] > 0, waiting, k[:, :1]))
        new = [tracer.names[x.flatten(2)] for x in (q, k, v)]
        past = [graph.input(f"{kind}{layer}", q.dtype, [None, K, None, D]) for kind in ("keys", "values")]
        outputs = [f"attended{layer}", *(graph.output(f"new_{name}") for name in past)]
        sizes = {"num_heads": H, "kv_num_heads": K, "local_window_size": attend.window + 1}  # it counts the token too
        graph.add_many(outputs, "GroupQueryAttention", *new, *past, "last", "longest", domain=EXTRAS, **sizes)
        attended = torch.zeros(B, T, H * D)
        tracer.names[attended] = outputs[0]
        return attended

    def __call__(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        (B, T), config = tokens.shape, self.config
        cache = cache or KVCache.empty(config, B, T, tokens.device, torch.float32)
        if B == 1 and T > PIECE:
            return torch.cat([self(piece, cache) for piece in tokens.split(PIECE, dim=1)], dim=1)
        positions, before = cache.append(tokens)
        inputs = {"tokens": tokens, "positions": positions, "before": before, "last": positions[:, -1].int()}
        inputs["longest"] = inputs["last"].new_tensor(cache.span[1])
        outputs = {"hidden": floats(B, T, config.width)}
        for layer in self.offset_layers:
            outputs[f"newest_key{layer}"] = floats(B, 1, config.kv_heads, config.head_dim)
            inputs[f"waiting_key{layer}"] = cache.exchange_key(layer, outputs[f"newest_key{layer}"])
        self.program.run(self.binding_of(cache), inputs, outputs)
        for layer in self.offset_layers:  # only now is the key known that has to wait
            cache.exchange_key(layer, outputs[f"newest_key{layer}"])
        return outputs["hidden"]

    def binding_of(self, cache: KVCache) -> Any:
        """Binding every layer would take a tenth of a step. So the cache keeps the binding, which ends with it."""
        if "binding" not in vars(cache):
            layers = {f"keys{layer}": keys for layer, keys in enumerate(cache.keys)}
            layers |= {f"values{layer}": values for layer, values in enumerate(cache.values)}
            binding = vars(cache)["binding"] = self.program.session.io_binding()
            bind(binding, layers, {f"new_{name}": tensor for name, tensor in layers.items()})
        return vars(cache)["binding"]


class Logits:
    """(..., C) -> (..., V)."""

    def __init__(self, model: Transformer, int8: bool, folder: Path) -> None:
        self.vocab_size, tracer = model.config.vocab_size, Tracer(int8)
        hidden = tracer.input("hidden", torch.zeros(2, 3, model.config.width))
        with tracer:
            logits = model.logits(hidden)
        tracer.output("logits", logits)
        self.program = Program(tracer, folder)

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(1, -1, hidden.size(-1))
        logits = floats(1, rows.size(1), self.vocab_size)
        if logits.numel():  # an empty tensor has no address
            self.program.run(self.program.session.io_binding(), {"hidden": rows}, {"logits": logits})
        return logits.view(*hidden.shape[:-1], self.vocab_size)


@torch.no_grad()
def in_onnx(model: Transformer, int8: bool = False, folder: Path = Path()) -> Transformer:
    """`folder` holds the file of the model's `DiskWeight`s. Those are the matrices that `int8` rounds."""
    fast = accelerate(model, Kernels())
    vars(fast).update(logits=Logits(model, int8, folder), hidden=Hidden(model, int8, folder))
    return fast


@torch.no_grad()
def require_faithful(miniature: Transformer) -> None:
    """Raises if the graph misses an edit of the model, such as one inside `Attend`."""
    fast, tokens = in_onnx(miniature), torch.arange(136)[None] % miniature.config.vocab_size  # past a short window
    cache = KVCache.empty(miniature.config, 1, tokens.size(1), tokens.device, torch.float32)
    logits = torch.cat([fast(piece, cache) for piece in tokens.split([130, 5, 1], dim=1)], dim=1)
    require_agreement(logits, miniature(tokens), TOLERANCE[torch.float32])
