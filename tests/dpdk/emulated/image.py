"""A kernel and an initramfs, from Debian's packages, which are unpacked but never installed."""

import lzma
import re
import shutil
import subprocess
from pathlib import Path

MODULES = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p"]
MODULES += ["vfio_iommu_type1", "vfio-pci", "uio_pci_generic"]


class UnavailableError(Exception):
    pass


def apt(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode != 0:
        raise UnavailableError(f"{' '.join(command)}: {result.stderr.strip()}")
    return result.stdout


def unpack_packages(cache):
    """Returns their files. They are downloaded once."""
    files = cache / "files"
    if files.exists():
        return files
    if not shutil.which("apt-get"):
        raise UnavailableError("the guest's kernel comes from Debian, and there is no apt-get")
    cache.mkdir(parents=True, exist_ok=True)
    needs = apt("apt-cache", "depends", "linux-image-amd64", folder=cache)
    apt(
        "apt-get", "download", "busybox-static", *re.findall(r"Depends: (\S+)", needs), folder=cache
    )
    for package in cache.glob("*.deb"):
        apt("dpkg-deb", "--extract", package.name, "partial", folder=cache)
        package.unlink()
    return (cache / "partial").rename(files)


def modules_in_order(files):
    """The code of each, after those that it needs. One with no file is part of the kernel."""
    paths = {path.name.split(".")[0]: path for path in files.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in ordered or name not in paths:
            return
        code = paths[name].read_bytes()
        code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
        for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
            add(needed)
        ordered[name] = code

    for name in MODULES:
        add(name)
    return ordered.values()


def make_image(cache, folder):
    """Returns the options that boot QEMU from it."""
    files = unpack_packages(cache)
    root = folder / "initramfs"
    for name in ("bin", "dev", "host", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("init"), root)
    busybox = shutil.copy(next(files.rglob("bin/busybox")), root / "bin")
    for program in ("chroot", "insmod", "mount", "sh", "stty"):
        (root / "bin" / program).symlink_to("busybox")
    for number, code in enumerate(modules_in_order(files)):
        (root / f"modules/{number:02}.ko").write_bytes(code)

    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    initramfs = folder / "initramfs.cpio"
    pack = [busybox, "cpio", "-o", "-H", "newc", "-F", initramfs]
    subprocess.run(pack, cwd=root, input=names.encode(), check=True, capture_output=True)
    return ["-kernel", next(files.glob("boot/vmlinuz-*")), "-initrd", initramfs]
