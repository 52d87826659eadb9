"""Finding cards, in a stand-in for the driver's files."""

import os

from nodes.agent import facts, gpus
from nodes.agent.confinement import devices
from nodes.agent.gpus import Gpu


def add_card(root, address, minor, uuid="GPU-0", model="NVIDIA A100", excluded="No"):
    (directory := root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
    (directory / "information").write_text(
        f"Model: \t\t {model}\nIRQ:   \t\t 99\nGPU UUID: \t {uuid}\nBus Type: \t PCIe\n"
        f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t {excluded}\n"
    )
    return directory


def test_cards_come_in_bus_order_whatever_their_devices(tmp_path):
    add_card(tmp_path, "10000:01:00.0", 1, "GPU-d")
    add_card(tmp_path, "c001:00:00.0", 3, "GPU-c")
    add_card(tmp_path, "0000:af:00.0", 0, "GPU-b", "Tesla T4")
    add_card(tmp_path, "0000:3b:00.0", 2, "GPU-a")
    assert gpus.discover(str(tmp_path)) == [
        Gpu(f"{tmp_path}/dev/nvidia2", "GPU-a", "NVIDIA A100"),
        Gpu(f"{tmp_path}/dev/nvidia0", "GPU-b", "Tesla T4"),
        Gpu(f"{tmp_path}/dev/nvidia3", "GPU-c", "NVIDIA A100"),
        Gpu(f"{tmp_path}/dev/nvidia1", "GPU-d", "NVIDIA A100"),
    ]


def test_cards_that_cannot_be_used_are_left_out(tmp_path):
    assert gpus.discover(str(tmp_path)) == []
    add_card(tmp_path, "0000:01:00.0", 0, excluded="Yes")
    add_card(tmp_path, "0000:02:00.0", "")
    (add_card(tmp_path, "0000:03:00.0", 2) / "information").unlink()
    add_card(tmp_path, "0000:04:00.0", 3, uuid="GPU-????????-????-????-????-????????????")
    assert gpus.discover(str(tmp_path)) == [Gpu(f"{tmp_path}/dev/nvidia3", "", "NVIDIA A100")]


def test_a_card_has_numbers_before_it_has_a_file(tmp_path):
    assert devices.numbers(f"{tmp_path}/dev/nvidia12") == (195, 12)
    assert devices.numbers(os.devnull) == (1, 3)
    assert gpus.device_numbers("/dev/nvidiactl") is None


def test_the_nodes_facts_list_its_cards(tmp_path, monkeypatch):
    add_card(tmp_path, "0000:01:00.0", 0, model="Tesla T4")
    monkeypatch.setattr(gpus.discover, "__defaults__", (str(tmp_path),))
    hardware = facts.hardware()
    assert (hardware["gpus"], hardware["gpu_models"]) == (1, ["Tesla T4"])
