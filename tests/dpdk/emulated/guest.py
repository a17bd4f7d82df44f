"""A machine in QEMU with two NUMA nodes, an IOMMU and several NICs, all emulated in software.

Its NICs and one other host, the peer, are plugged into a bridge. That is in QEMU's own network
namespace, which has no route out and ends with QEMU.
"""

import re
import shlex
import subprocess
from dataclasses import dataclass

PEER_IP = "192.0.2.1"
GUEST_IP = "192.0.2.2"
LIFETIME_S = 1800


@dataclass(frozen=True)
class Nic:
    number: int
    address: str
    options: str

    @property
    def ip(self):
        return f"192.0.2.{self.number}"

    @property
    def mac(self):
        return f"02:00:00:00:00:{self.number:02x}"


VIRTIO = "virtio-net-pci,disable-legacy=on,iommu_platform=on"
KERNEL_NIC = Nic(2, "0000:00:02.0", f"{VIRTIO},bus=pcie.0,addr=2")
NICS = {
    "e1000": Nic(11, "0000:00:03.0", "e1000,bus=pcie.0,addr=3"),
    "legacy-virtio": Nic(12, "0000:00:04.0", "virtio-net-pci,disable-modern=on,bus=pcie.0,addr=4"),
    "vmxnet3": Nic(13, "0000:00:05.0", "vmxnet3,bus=pcie.0,addr=5"),
    "virtio": Nic(14, "0000:81:00.0", f"{VIRTIO},bus=far,mq=on,rss=on,vectors=6"),  # On node 1.
    "virtio-no-iommu": Nic(15, "0000:c1:00.0", "virtio-net-pci,disable-legacy=on,bus=bare"),
}
ALL_NICS = [KERNEL_NIC, *NICS.values()]

MACHINE = """
    -nodefaults -no-user-config -no-reboot -display none -accel tcg -machine q35 -cpu Nehalem
    -m 1G -smp 2,sockets=2
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0,memdev=m0
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=1,memdev=m1
    -device intel-iommu,intremap=on
    -device pxb-pcie,id=node1,bus_nr=128,numa_node=1,bus=pcie.0,addr=6
    -device pcie-root-port,id=far,bus=node1,chassis=1
    -device pxb-pcie,id=bypass,bus_nr=192,numa_node=0,bypass_iommu=on,bus=pcie.0,addr=8
    -device pcie-root-port,id=bare,bus=bypass,chassis=2
    -fsdev local,id=host,path=/,security_model=none,readonly=on,multidevs=remap
    -device virtio-9p-pci,fsdev=host,mount_tag=host,bus=pcie.0,addr=7
"""

# On a busy host the kernel's check of its timer would fail.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off intel_iommu=on no_timer_check"

# With its offloads off, the veth finishes a checksum as a NIC would, and the peer verifies it.
NETWORK = f"""
    ip link set lo up
    ip link add br0 arp off up type bridge
    ip link add port mtu 9000 master br0 up type veth peer eth0 mtu 9000 address 02:00:00:00:00:01
    ethtool -K port tx off
    ethtool -K eth0 rx off
    ip address add {PEER_IP}/24 dev eth0
    ip link set eth0 up
    for tap in {" ".join(f"tap{nic.number}" for nic in ALL_NICS)}; do
        ip link set $tap mtu 9000 master br0 up
    done
"""


def options_for(nic):
    tap = f"tap{nic.number}"
    queues = ",queues=2" if "mq=on" in nic.options else ""
    return [
        *("-netdev", f"tap,id={tap},ifname={tap},script=no,downscript=no{queues}"),
        *("-device", f"{nic.options},netdev={tap},mac={nic.mac},romfile="),
    ]


class Guest:
    def __init__(self, image, console):
        self.console = console
        command = ["setpriv", "--pdeathsig", "TERM", "unshare", "--net", "timeout", str(LIFETIME_S)]
        command += ["qemu-system-x86_64", *MACHINE.split(), *image]
        command += ["-append", KERNEL_OPTIONS]
        command += ["-serial", f"file:{console}", "-serial", "stdio"]
        command += [option for nic in ALL_NICS for option in options_for(nic)]
        pipe = subprocess.PIPE
        self.qemu = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.qemu:
            self.qemu.terminate()

    def connect(self):
        self._read_result()  # The first comes once it has booted.
        subprocess.run(self.on_peer("sh", "-ec", NETWORK), check=True, stdout=subprocess.DEVNULL)
        self.run(
            f"name=$(ls /sys/bus/pci/devices/{KERNEL_NIC.address}/virtio*/net); "
            f"ip link set $name name tcp0 up && ip address add {GUEST_IP}/24 dev tcp0 && "
            "ip link set lo up"
        )

    def on_peer(self, *command):
        return ["nsenter", "--net", "--target", str(self.qemu.pid), *command]

    def run(self, command, status=0):
        """Runs a line of shell, or a list of words, and returns its output."""
        print(command if isinstance(command, str) else shlex.join(command), file=self.qemu.stdin)
        actual, output = self._read_result()
        assert actual == status, output
        return output

    def bind(self, nic, driver, iommu="DMA"):
        """`iommu`, for a NIC that has one, is `identity` to pass its DMA through."""
        self.run(
            f"cd /sys/bus/pci/devices/{nic.address} && "
            f"{{ [ ! -e driver ] || echo {nic.address} > driver/unbind; }} && "
            f"{{ [ ! -e iommu_group ] || echo {iommu} > iommu_group/type; }} && "
            f"echo {driver} > driver_override && "
            f"echo {nic.address} > /sys/bus/pci/drivers_probe"
        )

    def _read_result(self):
        output = ""
        for line in self.qemu.stdout:
            if end := re.fullmatch(r"(.*)exit status (\d+)\n", line):
                return int(end[2]), output + end[1]
            output += line
        raise EOFError(f"the guest stopped:\n{output}{self.console.read_text()}")
