import platform
import subprocess
import sys

import pytest
import torch

from nanochat.model.config import ModelConfig
from nanochat.run import opening
from nanochat.run.settings import PretrainSettings
from nanochat.runtime import hardware
from nanochat.runtime.console import RunError, UserError
from nanochat.runtime.hardware import DeviceSettings, usable_memory
from nanochat.runtime.world import open_machine
from tests.models import alone

CUDA = torch.device("cuda")


def test_a_gpu_that_torch_cannot_use_is_never_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "nvidia_gpu_is_present", lambda: True)
    with pytest.raises(UserError, match="too new for the driver"):
        hardware.choose_device(None)
    assert hardware.choose_device("cpu").type == "cpu"


def test_apples_gpu_serves_one_process_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "nvidia_gpu_is_present", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = hardware.choose_device(None)
    assert (device.type, hardware.choose_dtype(device, None)) == ("mps", torch.float32)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert hardware.choose_device(None).type == "cpu"


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_gpu_gets_bf16_if_it_has_it(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert hardware.choose_dtype(CUDA, None) == dtype


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("Tesla T4", None)]
)
def test_peaks(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert hardware.peak_flops(CUDA) == peak


def test_running_out_of_memory_gets_a_remedy():
    with pytest.raises(RunError, match=r"Out of memory.*Set this"), open_machine(DeviceSettings(), 1, "Set this."):
        torch.empty(2**60, dtype=torch.uint8)


def test_a_cpu_trains_in_bf16_by_its_features_and_the_models_width(monkeypatch):
    def precision(depth, has_bf16, given=None):
        monkeypatch.setattr(opening, "cpu_is_fast_at_bf16", lambda: has_bf16)
        config = ModelConfig.from_depth(depth, vocab_size=300)
        return opening.training_dtype(PretrainSettings(dtype=given), alone(), config)

    assert precision(4, True) == torch.bfloat16
    assert precision(4, False) == precision(2, True) == precision(4, True, "float32") == torch.float32


def test_a_run_plans_by_its_containers_memory(tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text(f"{2**28}\n")
    monkeypatch.setattr("nanochat.runtime.hardware.MEMORY_LIMITS", [limit])
    assert usable_memory(torch.device("cpu")) == 2**27


STEPS = """
import resource
from nanochat.runtime.hardware import keep_freed_memory

def new_pages():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 2**22 for _ in range(10)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
print(*(new_pages() for _ in range(3)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such setting")
def test_a_step_reuses_the_memory_of_the_step_before():
    first, _, third = map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split())
    assert third < first / 10
