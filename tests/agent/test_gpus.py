"""Finding cards, in a stand-in for the driver's files."""

import os

import pytest

from nodes.agent.confinement import devices
from nodes.agent.daemon import resource_allocator
from nodes.agent.host import facts, gpus, mig
from nodes.agent.host.gpus import Gpu
from nodes.agent.job.steps import _cuda_names
from tests.support.hardware import add_card, add_cpus, divide_card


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


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("Tesla V100-PCIE-32GB", "v100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX A6000", "a6000"),
        ("Quadro RTX 6000", "rtx6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("GeForce GTX 1080 Ti", "gtx1080ti"),
        ("TITAN V", "titanv"),
        ("", "unknown"),
    ],
)
def test_a_model_has_a_short_type(model, name):
    assert gpus.short_type(model) == name


@pytest.fixture
def divided(tmp_path, monkeypatch):
    """A node whose first card has three MIG instances, and whose second is whole."""
    add_card(tmp_path, "0000:01:00.0", 1, "GPU-a")
    add_card(tmp_path, "0000:02:00.0", 0, "GPU-b")
    program = divide_card(tmp_path, 1, "GPU-a", {9: "1g.10gb", 2: "3g.40gb", 7: "1g.10gb"})
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setattr(gpus.discover, "__defaults__", (str(tmp_path),))
    mig.names.cache_clear()
    return tmp_path


def typed_claims(*wanted, cores=None, **more):
    node = resource_allocator.CpuGpuAllocator(True, cores)
    types = [gpu.type for gpu in gpus.discover()]
    request = {"ncpus": 1, "gpu_devices": [], "node_gpus": len(types), "node_gpu_types": types}
    for attempt, own in enumerate(wanted):
        claim = node.choose({**request, "ngpus": len(own), "gpu_types": own, **more})
        node.reserve(attempt, claim)
        yield claim


def names(paths):
    return {os.path.basename(path).removeprefix("nvidia").lstrip("-") for path in paths}


def test_mig_instances_stand_in_place_of_their_card(divided):
    assert [(gpu.type, gpu.uuid) for gpu in gpus.discover()] == [
        ("3g.40gb", "MIG-2"),
        ("1g.10gb", "MIG-7"),
        ("1g.10gb", "MIG-9"),
        ("a100", "GPU-b"),
    ]
    (divided / "proc/devices").write_text("Character devices:\n195 nvidia\n237 nvidia-caps\n")
    assert devices.numbers(gpus.discover()[0].device) == (237, 21)
    (divided / "bin/nvidia-smi").unlink()
    assert facts.hardware()["gpu_types"] == ["mig", "mig", "mig", "a100"]
    assert gpus.discover()[0].uuid == "MIG-GPU-a/2/0"


def test_an_instance_is_confined_to_its_own_files_and_named_by_its_uuid(divided):
    whole, first, both, none = typed_claims(["a100"], ["1g.10gb"], ["1g.10gb", "3g.40gb"], [])
    every = {"0", "1", "cap20", "cap21", "cap70", "cap71", "cap90", "cap91"}
    assert (whole["cuda_devices"], every - names(whole["denied"])) == ("GPU-b", {"0"})
    assert (first["cuda_devices"], every - names(first["denied"])) == (
        "MIG-7",
        {"1", "cap70", "cap71"},
    )
    assert both["cuda_devices"] == "MIG-9,MIG-2"
    assert [*map(names, both["gpu_files"])] == [{"1", "cap90", "cap91"}, {"1", "cap20", "cap21"}]
    assert names(none["denied"]) == every
    assert "fault" in [*typed_claims(["a100"], ["a100"])][1]


def test_a_divided_card_that_the_site_lists_is_given_whole(divided):
    [claim] = claims(True, (1,), [f"{divided}/dev/nvidia1"])
    assert (names(claim["denied"]), claim["cuda_devices"]) == ({"0"}, "0")


def test_cuda_numbers_follow_the_bus_though_a_jobs_gpus_are_in_the_order_of_types(cards):
    [claim] = typed_claims(["a", "b", "c"], node_gpu_types=["c", "x", "a", "b"])
    assert (claim["gpu_numbers"], claim["cuda_devices"]) == ([2, 3, 0], "1,2,0")
    assert _cuda_names(["1", "2", "0"], [1, 2]) == ["", "1", "0"]


def test_a_jobs_gpus_are_close_to_each_other_and_its_cores_to_them(tmp_path, monkeypatch):
    cores = add_cpus(tmp_path, sockets=2, cores=4, threads=1)
    for number in range(4):
        add_card(tmp_path, f"0000:0{number}:00.0", number, numa_node=1 - number // 2)
    monkeypatch.setattr(gpus.discover, "__defaults__", (str(tmp_path),))

    def placed(*counts, **more):
        found = typed_claims(*(["a100"] * n for n in counts), cores=cores, ncpus=2, **more)
        return [(claim["gpu_numbers"], claim["cpus"]) for claim in found]

    assert placed(1, 2, 1) == [([0], [4, 5]), ([2, 3], [0, 1]), ([1], [6, 7])]
    assert placed(2, gpus_per_socket=1) == [([0, 2], [0, 4])]
    # A job with no GPUs leaves the cores beside the free ones, while it can.
    assert placed(2, 0) == [([0, 1], [4, 5]), ([], [6, 7])]
