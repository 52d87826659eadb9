"""Finding cards, in a stand-in for the driver's files."""

import os

import pytest

from nodes.agent.confinement import devices
from nodes.agent.daemon import resource_allocator
from nodes.agent.host import facts, gpus
from nodes.agent.host.gpus import Gpu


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


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """The device files of four cards, in bus order. None of them exists yet."""
    for bus, minor in enumerate((1, 0, 3, 2)):
        add_card(tmp_path, f"0000:0{bus}:00.0", minor, f"GPU-{bus}")
    (tmp_path / "dev").mkdir()
    monkeypatch.setattr(gpus.discover, "__defaults__", (str(tmp_path),))
    return [card.device for card in gpus.discover()]


def claims(denies, sizes, devices=()):
    node, request = (
        resource_allocator.CpuGpuAllocator(denies),
        {"ncpus": 1, "gpu_devices": list(devices)},
    )
    for attempt, size in enumerate(sizes):
        claim = node.choose({**request, "ngpus": size, "node_gpus": len(devices) or 4})
        node.reserve(attempt, claim)
        yield claim


def test_cuda_counts_from_0_where_the_other_cards_are_denied(cards):
    first, second, third = claims(True, (1, 2, 2))
    assert (first["cuda_devices"], second["cuda_devices"]) == ("0", "0,1")
    assert (second["gpus"], second["denied"]) == ("GPU-1,GPU-2", [cards[0], cards[3]])
    assert "fault" in third


def test_cuda_counts_in_bus_order_where_they_are_not(cards):
    assert [claim["cuda_devices"] for claim in claims(False, (1, 2, 0))] == ["0", "1,2", ""]


def test_a_site_may_list_only_some_of_the_cards(cards):
    listed = [cards[3], cards[1]]
    assert [claim["cuda_devices"] for claim in claims(False, (1, 1), listed)] == ["3", "1"]
    [claim] = claims(True, (1,), listed)
    assert (claim["cuda_devices"], {*claim["denied"]}) == ("0", {*cards[:3]})
    for device in listed:  # As in a container that has only these two.
        open(device, "w").close()
    assert [claim["cuda_devices"] for claim in claims(False, (1, 1), listed)] == ["1", "0"]
