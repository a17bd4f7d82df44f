"""DPDK's own PCI drivers, on NICs that QEMU emulates."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from guest import KERNEL_NIC, NICS, PEER_IP, Guest
from image import UnavailableError, make_image

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[3] / "build")).resolve()
RANK = BUILD / "tests/dpdk/emulated_rank"
DOCTOR = f"{BUILD}/tools/optireduce-doctor --skip-pytorch"
PATIENCE_S = 300

pytestmark = pytest.mark.skipif(
    not os.environ.get("SLOW_TESTS"), reason="it emulates a machine for minutes; set SLOW_TESTS=1"
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "dpdk.cfg"
    lines = [f"{nic.ip}={nic.mac}" for nic in NICS.values()]
    path.write_text("\n".join([f"{PEER_IP}=02:00:00:00:00:01", *lines]))
    return path


@pytest.fixture(scope="module")
def booted(tmp_path_factory, config):
    if not RANK.exists():
        pytest.skip(f"{RANK} is not built; it needs libdpdk-dev")
    if os.geteuid() != 0 or not os.path.exists("/dev/net/tun"):
        pytest.skip("a network namespace with taps needs root and /dev/net/tun")
    if os.uname().machine != "x86_64" or not shutil.which("qemu-system-x86_64"):
        pytest.skip("it needs an x86-64 host, and the package qemu-system-x86")
    folder = tmp_path_factory.mktemp("guest")
    try:
        image = make_image(BUILD / "guest", folder)
    except UnavailableError as error:
        pytest.skip(str(error))
    with Guest(image, folder / "console") as guest:
        guest.connect()
        yield guest


@pytest.fixture
def guest(booted):
    booted.run("sysctl vm.nr_hugepages=0 vm.nr_hugepages=192 && ip link set tcp0 mtu 1500")
    return booted


@pytest.fixture
def settings_for(config):
    """The start of a command that runs on a NIC of the guest's."""

    def words(nic, **more):
        variables = {"GLOO_SOCKET_IFNAME": "tcp0", "GLOO_DPDK_CONFIG": config}
        variables |= {"OPTIREDUCE_DPDK_DEVICE": nic.address} | more
        return f"timeout {PATIENCE_S} env " + shlex.join(f"{k}={v}" for k, v in variables.items())

    return words


def place(rank, master=PEER_IP):
    return f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR={master} MASTER_PORT=29500"


def with_kernel_peer(guest, settings, program=RANK, threads=1):
    """Runs rank 0 on the peer, on kernel UDP, and rank 1 in the guest. Returns both outputs."""
    subprocess.run(guest.on_peer("ip", "neighbour", "flush", "all"), check=True)
    peer_settings = f"GLOO_SOCKET_IFNAME=eth0 OPTIREDUCE_TRANSPORT=udp OPTIREDUCE_THREADS={threads}"
    command = guest.on_peer("env", *shlex.split(f"{peer_settings} {place(0)} {program}"))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as peer:
        try:
            output = guest.run(f"{settings} {place(1)} OPTIREDUCE_THREADS={threads} {program}")
            output += peer.communicate(timeout=PATIENCE_S)[0].decode()
        finally:
            peer.kill()
    print(output)
    assert peer.returncode == 0
    counters = subprocess.check_output(guest.on_peer("nstat", "-asz"), text=True)
    assert re.findall(r"(?:Udp|IpExt)InCsumErrors +(\d+)", counters) == ["0", "0"]
    return output


def fix_for(verdict, topic, report):
    match = re.search(rf"^{verdict} +{topic} .*\n +fix: (.*)", report, re.MULTILINE)
    assert match, report
    return match[1]


@pytest.mark.parametrize(
    ("model", "driver"),
    [
        ("e1000", "uio_pci_generic"),
        ("legacy-virtio", "uio_pci_generic"),
        ("virtio-no-iommu", "uio_pci_generic"),
        ("vmxnet3", "vfio-pci"),
    ],
)
def test_a_nic_shares_a_job_with_kernel_udp(guest, settings_for, model, driver):
    guest.bind(NICS[model], driver, "DMA" if driver == "vfio-pci" else "identity")
    output = with_kernel_peer(guest, settings_for(NICS[model]))
    assert "right sums on dpdk, 0 malformed" in output
    assert "checksums in the NIC" in output
    assert output.count("1472-byte packets") == 2


@pytest.mark.parametrize("model", ["e1000", "virtio", "vmxnet3"])
def test_a_nic_carries_jumbo_frames(guest, settings_for, model):
    guest.bind(NICS[model], "vfio-pci")
    guest.run("ip link set tcp0 mtu 9000")
    assert with_kernel_peer(guest, settings_for(NICS[model])).count("8972-byte packets") == 2


@pytest.mark.parametrize(("model", "queues"), [("virtio", 2), ("e1000", 1)])
def test_two_threads_get_a_queue_each_where_the_nic_has_rss(guest, settings_for, model, queues):
    guest.bind(NICS[model], "vfio-pci")
    assert f"{queues} queue(s)" in with_kernel_peer(guest, settings_for(NICS[model]), threads=2)


def test_a_nic_opens_again_while_forked_children_live(guest, settings_for):
    guest.bind(NICS["virtio"], "vfio-pci")
    output = with_kernel_peer(guest, settings_for(NICS["virtio"]), f"{RANK} 3")
    assert output.count("right sums on dpdk") == 3


def test_two_nics_share_a_job_and_each_gets_its_numa_node(guest, settings_for):
    ranks = []
    for rank, model in enumerate(["e1000", "virtio"]):
        guest.bind(NICS[model], "vfio-pci")
        pin = {"GLOO_DPDK_THREADS_OFFSET": 0} if rank == 0 else {}
        ranks.append(f"{settings_for(NICS[model], **pin)} {place(rank, KERNEL_NIC.ip)} {RANK}")
    output = guest.run(f"{ranks[0]} >/run/first 2>&1 & {ranks[1]} && wait $! && cat /run/first")
    assert output.count("right sums on dpdk") == 2
    assert "polls on free core(s) 1" in output
    assert re.findall(r"rank (\d) of 2 .* NUMA node (\d)", output) == [("1", "1"), ("0", "0")]


def test_uio_behind_a_translating_iommu_is_refused(guest, settings_for):
    guest.bind(NICS["e1000"], "uio_pci_generic", "DMA")
    alone = f"RANK=0 WORLD_SIZE=1 MASTER_ADDR={KERNEL_NIC.ip} MASTER_PORT=29500"
    assert "iommu=pt" in guest.run(f"{settings_for(NICS['e1000'])} {alone} {RANK}", status=1)


def test_the_doctor_knows_which_driver_a_nic_has(guest, settings_for):
    nic = NICS["virtio"]
    guest.bind(nic, "virtio-pci")
    report = guest.run(f"{settings_for(nic)} {DOCTOR}", status=1)
    assert f"driver virtio_net at {KERNEL_NIC.address}" in report
    assert fix_for("FAILED", "DPDK", report).endswith(f"--bind=vfio-pci {nic.address}")
    guest.bind(nic, "vfio-pci")
    assert f"{nic.address} lets DPDK use it" in guest.run(f"{settings_for(nic)} {DOCTOR}")


def test_the_doctor_keeps_the_nic_that_carries_tcp_for_the_kernel(guest, settings_for):
    report = guest.run(f"{settings_for(KERNEL_NIC)} {DOCTOR}", status=1)
    assert fix_for("FAILED", "DPDK", report) == "unset OPTIREDUCE_DPDK_DEVICE"


def test_the_doctor_wants_cores_and_hugepages_on_the_nics_node(guest, settings_for):
    guest.bind(NICS["virtio"], "vfio-pci")
    guest.run("echo 0 > /sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages")
    doctor = f"{settings_for(NICS['virtio'], GLOO_DPDK_THREADS_OFFSET=0)} {DOCTOR}"
    report = guest.run(doctor, status=1)
    assert fix_for("advice", "NUMA", report) == "export GLOO_DPDK_THREADS_OFFSET=1"
    guest.run(fix_for("FAILED", "hugepages", report).replace("sudo ", ""))
    assert re.search(r"^ok +hugepages", guest.run(doctor), re.MULTILINE)


def test_the_doctor_measures_a_path_through_a_nic(guest, settings_for):
    guest.bind(NICS["virtio"], "vfio-pci")
    output = with_kernel_peer(guest, settings_for(NICS["virtio"]), f"{DOCTOR} --pings 50")
    assert "every rank reaches every other, on udp and dpdk" in output
    assert "path MTU" not in output
