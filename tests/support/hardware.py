"""Stand-ins for the files in which the kernel and NVIDIA's driver describe a machine."""

from itertools import product

from nodes.agent.host import topology


def add_cpus(root, sockets=2, cores=4, threads=2, numa_per_socket=1, *, adjacent=False):
    """Describe a machine's CPUs, and return its cores as the agent finds them.

    A core's threads have `adjacent` numbers, as under QEMU, or else all first threads come first.
    """
    system, total = root / "sys/devices/system", sockets * cores
    for core, thread in product(range(total), range(threads)):
        siblings = [core * threads + n if adjacent else core + n * total for n in range(threads)]
        cpu, socket = siblings[thread], core // cores
        node = socket * numa_per_socket + core % cores * numa_per_socket // cores
        (directory := system / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (directory / "physical_package_id").write_text(f"{socket}\n")
        (directory / "thread_siblings_list").write_text(",".join(map(str, siblings)) + "\n")
        (directory.parent / f"node{node}").mkdir()
        (system / f"node/node{node}/cpu{cpu}").mkdir(parents=True)
        (system / f"node/node{node}/cpulist").touch()
    return topology.discover(range(total * threads), str(root))


def add_card(root, address, minor, uuid="GPU-0", model="NVIDIA A100", excluded="No", numa_node=-1):
    (directory := root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
    (directory / "information").write_text(
        f"Model: \t\t {model}\nIRQ:   \t\t 99\nGPU UUID: \t {uuid}\nBus Type: \t PCIe\n"
        f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t {excluded}\n"
    )
    (on_bus := root / "sys/bus/pci/devices" / address).mkdir(parents=True)
    (on_bus / "numa_node").write_text(f"{numa_node}\n")
    return directory


def divide_card(root, minor, uuid, profiles):
    """Give a card MIG instances, and write the bin/nvidia-smi that names them.

    `profiles` are by the id of the GPU instance N, whose files are nvidia-cap(10 N) and the next.
    nvidia-smi counts the instances in the order of `profiles`, which need not be that of the ids.
    """
    listing, devices = f"GPU 0: NVIDIA A100 (UUID: {uuid})\n", ""
    for index, (number, profile) in enumerate(profiles.items()):
        outer = root / f"proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{number}"
        (outer / "ci0").mkdir(parents=True)
        for file_minor, directory in enumerate((outer, outer / "ci0"), 10 * number):
            (directory / "access").write_text(
                f"DeviceFileMinor: {file_minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
            )
        listing += f"  MIG {profile:<11} Device {index:2}: (UUID: MIG-{number})\n"
        devices += (
            f"<mig_device><index>{index}</index><gpu_instance_id>{number}</gpu_instance_id>"
            "<compute_instance_id>0</compute_instance_id></mig_device>"
        )
    report = (
        '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
        f"<nvidia_smi_log><gpu><mig_devices>{devices}</mig_devices><uuid>{uuid}</uuid>"
        f"<minor_number>{minor}</minor_number></gpu></nvidia_smi_log>"
    )
    (program := root / "bin/nvidia-smi").parent.mkdir(exist_ok=True)
    program.write_text(
        f"#!/bin/sh\nif [ $1 = -L ]; then printf %s '{listing}'; else echo '{report}'; fi\n"
    )
    program.chmod(0o755)
    return program
