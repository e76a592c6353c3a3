"""Fine-tuning in little memory: a quantized base, recomputed activations, the estimate, and the adapter alone."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import NormalDist

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanochat.checkpoint import ModelFolder
from nanochat.cli.verbs import parse_flags
from nanochat.kernels import accelerate as accelerating
from nanochat.kernels import assembly
from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.kernels.choose import CHUNK_LOGITS, make_compiler
from nanochat.kernels.gpu_attention import torch_flash_attention
from nanochat.kernels.small_weights import NF4, CodedMatrix, freeze_matrices, frozen_linear
from nanochat.model.config import build_model
from nanochat.model.lora import add_adapters
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.published_model import model_config
from nanochat.run import footprint
from nanochat.run.footprint import Method, fitting_memory
from nanochat.runtime import hardware
from nanochat.runtime.console import UserError
from nanochat.runtime.world import World
from nanochat.train.hyperparams import LearningRates, parameter_groups
from tests import helpers
from tests.fake_hub import FakeHub
from tests.helpers import in_process, metrics
from tests.kernels.fp8_models import delayed, gradients
from tests.models import CPU, FAST, TUNED_SHAPE, alone, random_model, relative_error
from tests.published_models import BASE, CHATML, real, tiny_model, tiny_tokenizer

slow = pytest.mark.slow
slow_case = partial(pytest.param, marks=slow)
QUICK = "--no-compile", "--max-seq-len", 64, "--total-batch-size", 128, "--num-iterations", 4, "--val", 0
QWEN_7B = {  # the shape of Qwen2.5-7B
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "chats.jsonl", ({"question": f"Say {n}", "answer": f"It is {n}"} for n in range(20)))


def words_of(stage, folder, chats):
    if stage == "sft":
        return "--data", chats, *QUICK
    if stage == "dpo":
        pairs = ({"prompt": f"Say {n}", "chosen": "It is", "rejected": "No"} for n in range(4))
        return "--data", write_lines(folder / "pairs.jsonl", pairs), "--num-iterations", 2, "--val", 0
    (folder / "reward.py").write_text("def reward(reply, record):\n    return len(reply) / 100\n")
    sizes = "--questions-per-step", 2, "--num-samples", 4, "--max-tokens", 6, "--num-iterations", 2
    return "--task", chats, "--reward", f"{folder}/reward.py:reward", "--val", 0, *sizes


# A quantized base.


def test_the_levels_of_nf4_are_the_papers_quantiles():
    def quantiles(count):
        return [NormalDist().inv_cdf(0.5 + 0.4677083 * step / count) for step in range(1, count + 1)]

    levels = sorted([*(-each for each in quantiles(7)), 0, *quantiles(8)])
    assert list(NF4) == pytest.approx([level / levels[-1] for level in levels], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "error", "size"), [("int8", 0.01, 1.07), ("nf4", 0.1, 0.57)])
def test_a_coded_matrix_is_small_and_near_and_passes_gradients(kind, error, size, dtype):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(301, 333, generator=random) * torch.logspace(-1, 1, 301)[:, None]
    weight[7] = 0
    matrix, x = CodedMatrix(weight, kind, dtype), torch.randn(5, 333, generator=random).to(dtype).requires_grad_()
    assert matrix.codes.nbytes + matrix.scales.nbytes < size * weight.numel()
    decoded = frozen_linear(torch.eye(333, dtype=dtype), matrix).T
    assert relative_error(decoded, weight) < error and not decoded[7].any()
    ours, plain = (
        torch.autograd.grad(y.square().sum(), x)[0] for y in (frozen_linear(x, matrix), F.linear(x, decoded))
    )
    assert relative_error(ours, plain) < 1e-6 + 0.01 * (dtype == torch.bfloat16)


@pytest.mark.parametrize("compiled", [False, slow_case(True)])
def test_no_decoded_matrix_is_kept_for_the_backward_pass(trained_workspace, compiled):
    start = ModelFolder.open(trained_workspace / "base/model")
    model, file = start.unloaded()
    freeze_matrices(model, file, CPU, torch.float32, "nf4")
    add_adapters(start.fill(model, file, CPU, torch.float32), 2, 0)
    kernels, kept, breaks = FAST, [], assembly.graph_breaks()
    if compiled:  # by the partitioner that a GPU has, which decides anew what to keep
        kernels = replace(FAST, compile=make_compiler("aot_eager_decomp_partition"))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        hidden = accelerate(model, kernels).hidden(torch.arange(5)[None])
    assert kept and max(x.numel() for x in kept if x.is_floating_point()) < 32 * 32
    assert assembly.graph_breaks() == breaks
    trained = model.blocks[0].up.adapter.b
    ours, plain = (
        torch.autograd.grad(x[..., 0].sum(), trained)[0] for x in (hidden, model.hidden(torch.arange(5)[None]))
    )
    assert relative_error(ours, plain) < 1e-4


@pytest.mark.parametrize(("stage", "kind"), [("sft", "nf4"), slow_case("dpo", "int8"), slow_case("rl", "nf4")])
def test_each_stage_trains_over_a_quantized_base_and_corrects_the_original(workspace, chats, stage, kind):
    words = stage, "--dir", workspace, "--model", workspace / "base/model", *words_of(stage, workspace, chats)
    in_process(*words, "--lora-rank", 2, "--quantize", kind)
    in_process(*words, "--lora-rank", 2, "--name", "plain")
    before, after, plain = (load_file(workspace / run / "model/model.safetensors") for run in ("base", stage, "plain"))
    name = "blocks.0.up.weight"
    assert torch.linalg.matrix_rank(after[name] - before[name], atol=2e-6) == 2
    assert not torch.equal(after[name], plain[name])
    assert (workspace / stage / "model/model.safetensors").read_bytes() == save(after)  # as the library writes it
    with pytest.raises(UserError, match=f"--quantize was {kind}, now None"):
        in_process(*words, "--lora-rank", 2)


@slow
def test_a_quantized_run_resumes_exactly(workspace, chats):
    run = workspace / "sft"
    words = "sft", "--dir", workspace, "--model", workspace / "base/model", "--data", chats, *QUICK
    words += "--lora-rank", 2, "--quantize", "nf4", "--dtype", "bfloat16"
    in_process(*words)
    whole = ModelFolder.open(run / "model").fingerprint
    (run / "done.json").unlink()
    shutil.rmtree(run / "state/step_000004")  # which leaves the save from halfway
    shutil.rmtree(run / "model")
    in_process(*words)
    assert ModelFolder.open(run / "model").fingerprint == whole


@slow
def test_two_ranks_train_over_a_quantized_base_as_one_does(workspace, chats):
    words = "sft", "--dir", workspace, "--model", workspace / "base/model", "--data", chats, *QUICK
    words += "--lora-rank", 2, "--quantize", "nf4"
    in_process(*words, "--name", "one")
    helpers.nanochat(*words, "--name", "two", ranks=2)
    one, two = ([loss for _, loss in metrics(workspace / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, abs=1e-4)
    one, two = (load_file(workspace / name / "model/adapter.safetensors") for name in ("one", "two"))
    assert max(relative_error(two[name], one[name]) for name in one) < 0.02


def test_quantizing_needs_lora():
    for verb in ("sft", "plan"):
        with pytest.raises(UserError, match="Add --lora-rank"):
            parse_flags(verb, ["--model", "x", "--quantize", "nf4"]).check()


# Recomputing.


@pytest.mark.parametrize("options", [TUNED_SHAPE, {"architecture": "qwen3"}], ids=["gpt", "qwen3"])
@pytest.mark.parametrize("kind", ["plain", "fp8", slow_case("compiled")])
def test_recomputing_gives_the_same_gradients(options, kind):
    model = random_model(aspect_ratio=64, head_dim=32, vocab_size=120, **options)
    kernels = delayed(model, FAST) if kind == "fp8" else FAST
    if kind == "compiled":
        kernels = replace(kernels, compile=make_compiler("aot_eager"))
    kept, again = (gradients(model, replace(kernels, recompute_above=most)) for most in (None, 0))
    for name in kept:
        assert relative_error(again[name], kept[name]) <= (1e-5 if kind == "compiled" else 0), name


@pytest.mark.parametrize("stage", [slow_case("sft"), "dpo", slow_case("rl")])
def test_a_run_recomputes_only_if_memory_is_short_and_gives_the_same_model(workspace, chats, monkeypatch, stage):
    words = stage, "--dir", workspace, "--model", workspace / "base/model", *words_of(stage, workspace, chats)
    calls, checkpoint = [], accelerating.checkpoint
    monkeypatch.setattr(accelerating, "checkpoint", lambda *a, **k: calls.append(1) or checkpoint(*a, **k))
    in_process(*words, "--device-batch-size", 1, "--name", "ample")
    assert not calls
    monkeypatch.setattr(footprint, "usable_memory", lambda device: 0)
    in_process(*words, "--device-batch-size", 1, "--name", "short")
    assert calls and len({ModelFolder.open(workspace / name / "model").fingerprint for name in ("ample", "short")}) == 1


@slow
def test_a_gpu_recomputes_if_the_rehearsal_of_one_row_fails(tmp_path, monkeypatch, capsys):
    def start(rehearse):
        monkeypatch.setattr(assembly, "rehearse", lambda model, optimizer, kernels, *_: rehearse(kernels))
        model, wishes = random_model(), assembly.Wishes(compile=False)
        groups, sizing = parameter_groups(model, LearningRates()), assembly.Sizing(4, 16)
        return assembly.assemble(
            model, groups, alone(), torch.float32, wishes, sizing, lambda _: 4, tmp_path / "k.json"
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(World, "on_gpu", True)
    monkeypatch.setattr(ShardedOptimizer, "open_connections", lambda self: None)
    assert start(lambda kernels: "").kernels.recompute_above is None
    made = start(lambda kernels: assembly.OUT_OF_MEMORY if kernels.recompute_above is None else "")
    assert (made.kernels.recompute_above, made.device_batch_size) == (0, 1) and "runs again" in capsys.readouterr().err
    with pytest.raises(assembly.RowTooLarge, match="plan --model"):
        start(lambda kernels: assembly.OUT_OF_MEMORY)


# The estimate.


class LiveBytes(TorchDispatchMode):
    """The most that tensors on a device have held at once."""

    def __init__(self, device):
        super().__init__()
        self.device, self.alive, self.at_most, self.peak = device, {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device == self.device:
                storage = tensor.untyped_storage()
                if (key := StorageWeakRef(storage)) not in self.alive:
                    self.alive[key] = storage.nbytes()
                    self.at_most += storage.nbytes()
        if self.at_most > self.peak:
            self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
            self.at_most = sum(self.alive.values())
            self.peak = max(self.peak, self.at_most)
        return result


class FileOfShapes:
    """Stands for the weights of a model that is too large to make."""

    def __init__(self, model):
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}

    def map(self, name):
        return torch.empty(self.shapes[name], dtype=torch.bfloat16, device="meta")

    def require_unchanged(self):
        pass


def traced_peak(config, method, length):
    """Of loading and of one row, with a GPU's uncompiled kernels, on tensors without data."""
    meta = torch.device("meta")
    with meta:
        model = build_model(config)
    file = FileOfShapes(model)
    kernels = Kernels(torch_flash_attention, chunk_logits=CHUNK_LOGITS["cuda"])
    with LiveBytes(meta) as live:
        if method.lora_rank:
            freeze_matrices(model, file, meta, torch.bfloat16, method.quantize)
        ModelFolder(Path(), config, None, "", {}).fill(model, file, meta, torch.float32)
        if method.lora_rank:
            add_adapters(model, method.lora_rank, 0, [1, 2])
        optimizer = ShardedOptimizer(parameter_groups(model, LearningRates()), World(meta), torch.bfloat16)
        optimizer._frozen.clear()  # which a GPU keeps on the host
        tokens = torch.zeros(1, length, dtype=torch.long, device=meta)
        fast = accelerate(model, replace(kernels, recompute_above=0 if method.recompute else None))
        optimizer.backward(fast.loss(tokens, tokens), is_last=False)
    return live.peak


@slow
@pytest.mark.parametrize("method", [Method(), Method(16), Method(16, "int8"), Method(16, "nf4", recompute=True)])
def test_the_estimate_is_a_little_above_the_traced_peak_of_a_large_model(method):
    config, method = model_config(QWEN_7B | {"num_hidden_layers": 8}, "qwen"), replace(method, compiled=False)
    estimate = fitting_memory(config, assembly.Sizing(1, 2048), 1, 0, None, method=method).total
    assert 1 <= estimate / traced_peak(config, method, 2048) < 1.45


@pytest.fixture
def plan(tmp_path):
    """For a model of which there is only the config."""

    def run(*flags, **shape):
        (tmp_path / "config.json").write_text(json.dumps(QWEN_7B | shape))
        in_process("plan", "--model", f"hf:{tmp_path}", *flags, "--json", tmp_path / "plan.json")
        return json.loads((tmp_path / "plan.json").read_text())

    return run


@pytest.mark.parametrize(
    ("layers", "flags", "remedy"),
    [
        (28, "", "--lora-rank 16( --quantize int8)?"),
        (80, "--lora-rank 8", "--lora-rank 8 --quantize nf4.*"),
        (400, "--lora-rank 8", None),
    ],
)
def test_plan_names_flags_that_fit(plan, capsys, layers, flags, remedy):
    figures = plan("--gpu", "RTX-4090", *flags.split(), num_hidden_layers=layers)
    assert not figures["fits"] and figures["memory"] > figures["capacity"] == 24 * 2**30
    assert (figures["remedy"] or "No flags make it fit") in capsys.readouterr().out
    if remedy:
        assert re.fullmatch(remedy, figures["remedy"])
        assert plan("--gpu", "RTX-4090", *figures["remedy"].split(), num_hidden_layers=layers)["fits"]


def test_plan_judges_this_machine_and_a_model_folder(trained_workspace, plan, capsys):
    assert plan("--gpu", "H100", "--lora-rank", 16)["parameters"] == 7_615_616_512  # as published
    assert not plan(num_hidden_layers=400)["fits"]
    in_process("plan", "--model", trained_workspace / "base/model")
    assert capsys.readouterr().out.endswith("By estimate it fits.\n")
    with pytest.raises(UserError, match="--model and --depth do not go together"):
        plan("--depth", 4)


def test_plan_counts_the_process_and_a_containers_limit(plan, tmp_path, monkeypatch):
    """Two steps of this shape peak at 5.4 GB, or at 1.6 GB with LoRA in nf4 and recomputed activations."""
    smol = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    smol |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    flags = "--max-seq-len", 1024, "--dtype", "bfloat16", "--device-type", "cpu"
    assert 5.4e9 < plan(*flags, **smol)["memory"] < 6e9
    monkeypatch.setattr(hardware, "MEMORY_LIMITS", [limit := tmp_path / "memory.max"])
    for memory, fits in (1.55e9, False), (2.2e9, True):
        limit.write_text(str(int(memory)))
        figures = plan(*flags, "--lora-rank", 16, "--quantize", "nf4", **smol)
        assert figures["fits"] == fits and figures["recompute"] and 1.6e9 < figures["memory"] < 2e9


@slow
def test_plan_downloads_no_weights(tmp_path):
    tiny_model(tmp_path / "tiny")
    with FakeHub(tmp_path / "hf") as hub:
        hub.add_folder("me/tiny", tmp_path / "tiny")
        assert "it fits" in helpers.nanochat("plan", "--model", "hf:me/tiny", "--gpu", "H100", env=hub.env).stdout
        assert not hub.downloads["model.safetensors"]


# The adapter alone.


def as_its_card_loads_it(folder, monkeypatch):
    pytest.importorskip("peft")
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {}
    monkeypatch.chdir(folder.parent)
    exec(code.replace('path = "."', f"path = {str(folder)!r}"), names)
    return names["model"].float(), names["tokenizer"]


@torch.no_grad()
def logit_gaps(theirs, model):
    """From our model's logits, with the adapter and without. The last tokens are those whose rows were learned."""
    ours = ModelFolder.open(model).load(CPU, torch.float32)
    tokens = torch.arange(ours.config.vocab_size)[None, -30:]
    with theirs.disable_adapter():
        without = theirs(tokens).logits
    return [float((each - ours(tokens)).abs().max()) for each in (theirs(tokens).logits, without)]


@slow
@pytest.mark.parametrize(("kind", "template", "tied"), [("llama", None, True), ("qwen3", CHATML, False)])
def test_peft_puts_the_adapter_on_the_original_and_gets_our_logits(tmp_path, chats, monkeypatch, kind, template, tied):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens([f"spare{number}" for number in range(17)])  # so that ours make the tables grow
    tiny_model(tmp_path / "theirs", kind, tokenizer, tie_word_embeddings=tied)
    flags = "--dir", tmp_path, "--data", chats, *QUICK, "--lora-rank", 4, "--quantize", "nf4", "--matrix-lr", 0.1
    in_process("sft", "--model", f"hf:{tmp_path}/theirs", *flags)
    export = "export", "--model", tmp_path / "sft/model", "--to", tmp_path / "adapter"
    in_process(*export, "--adapter")
    theirs, tokenizer = as_its_card_loads_it(tmp_path / "adapter", monkeypatch)
    gap, without = logit_gaps(theirs, tmp_path / "sft/model")
    assert gap < 1e-4 and without > 0.1 and tokenizer.eos_token_id in theirs.generation_config.eos_token_id

    with pytest.raises(UserError, match="holds another export"):
        in_process(*export)
    in_process(*export, "--overwrite")
    assert not list((tmp_path / "adapter").glob("adapter*"))


@slow
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_an_adapter_of_our_own_model_goes_on_its_export(workspace, chats, monkeypatch, stage):
    base, words = workspace / "base/model", words_of(stage, workspace, chats)
    in_process(stage, "--dir", workspace, "--model", base, *words, "--lora-rank", 2, "--matrix-lr", 1)
    (workspace / "exports").mkdir()
    in_process("export", "--model", base, "--to", workspace / "exports/base")
    in_process("export", "--model", workspace / stage / "model", "--to", workspace / "exports/adapter", "--adapter")
    theirs, _ = as_its_card_loads_it(workspace / "exports/adapter", monkeypatch)
    gap, without = logit_gaps(theirs, workspace / stage / "model")
    assert gap < 1e-4 and without > 0.01


def test_a_missing_or_damaged_adapter_is_refused(workspace, chats):
    export = "export", "--adapter", "--to", workspace / "adapter", "--model"
    with pytest.raises(UserError, match="holds no adapter"):
        in_process(*export, workspace / "base/model")
    in_process(
        "sft", "--dir", workspace, "--model", workspace / "base/model", "--data", chats, *QUICK, "--lora-rank", 2
    )
    whole = (file := workspace / "sft/model/adapter.safetensors").read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b'"checksum"', b'"checksun"')):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            in_process(*export, workspace / "sft/model")
    assert not (workspace / "adapter").exists()


@slow
def test_the_real_model_in_four_bits_gives_peft_an_adapter(tmp_path, chats, monkeypatch):
    real(BASE)
    flags = "--dir", tmp_path, "--data", chats, *QUICK, "--lora-rank", 16, "--quantize", "nf4"
    monkeypatch.setattr("nanochat.train.sft.sample_replies", lambda *_: {"samples": []})  # most of the time
    in_process("sft", "--model", f"hf:{BASE}", *flags)
    in_process("export", "--model", tmp_path / "sft/model", "--to", tmp_path / "adapter", "--adapter")
    gap, without = logit_gaps(as_its_card_loads_it(tmp_path / "adapter", monkeypatch)[0], tmp_path / "sft/model")
    assert gap < 5e-3 and without > 1
