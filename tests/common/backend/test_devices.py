import os

import pytest

from common.backend import devices
from common.backend.devices import resolve_device
from common.errors import InputError


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(devices, "_DRIVER_NODES", [tmp_path / "nvidiactl"])
    for name in list(os.environ):
        if name.endswith("_VISIBLE_DEVICES") or name.startswith("JAX_PLATFORM"):
            monkeypatch.delenv(name)
    return tmp_path / "nvidiactl"


@pytest.mark.parametrize(("name", "value"), [("CUDA_VISIBLE_DEVICES", "7"), ("JAX_PLATFORMS", "cpu")])
def test_a_driver_with_no_usable_gpu_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=r"--run\.device=cpu"):
        resolve_device("auto", 0, "torch", print)
    assert (resolve_device("cpu", 0, "torch", print), resolve_device("auto", 1, "torch", print)) == ("cpu", "cuda")


@pytest.mark.parametrize(
    ("name", "value"), [("CUDA_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "-1"), ("JAX_PLATFORMS", "cpu")]
)
def test_hiding_the_gpus_chooses_the_cpu(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert resolve_device("auto", 0, "jax", print) == "cpu"


def test_a_machine_without_a_driver_uses_its_cpu_without_a_word(driver):
    driver.unlink()
    assert resolve_device("auto", 0, "torch", pytest.fail) == "cpu"
