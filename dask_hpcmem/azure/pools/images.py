"""Which image a size of virtual machine can boot, and what a container's name gives away."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from datetime import datetime, timedelta, timezone

from dask_hpcmem.azure.api.credentials import is_resource_id
from dask_hpcmem.azure.api.sdk import models, word
from dask_hpcmem.azure.api.service import Service
from dask_hpcmem.errors import BadOption

UBUNTU = "canonical:ubuntu-24_04-lts:server"
_PLAIN_IMAGES = [UBUNTU, f"{UBUNTU}-gen1", f"{UBUNTU}-arm64"]
_CONTAINER_IMAGES = ["microsoft-dsvm:ubuntu-hpc:2204"]
_NOTICE_OF_RETIREMENT = timedelta(days=90)

# Batch has no call that describes a size, and it accepts a pool whose nodes can never boot.
# These match a size's name less "standard_", after Microsoft's "Support for Generation 2 VMs".
_SIZE = re.compile(r"(?:standard|basic)_([a-z]+\d[\w-]*?)(?:_promo)?")
_ONLY_GENERATION_1 = re.compile(r"(a|d|f|g|h|nc|nv)\d+m?r?(_v2)?|[de]\d+i?_v3|np\d+s")
_ONLY_GENERATION_2 = re.compile(r"(dc|ec|fx|gs)\d.*|.*_([ah]100_v\d|v[6-9])|m\d.*_v2|nd40rs_v2")
_ARM = re.compile(r"[a-z]+\d+p.*")
_RETIRING = re.compile(r"ds?[\d-]+(_v2)?")

_CONTAINER = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?")
_PYTHON_IN_TAG = re.compile(r"(?:(?:^|/)python:|:(?:.*-)?py(?:thon)?-?)(3\.\d+)")


def short_size(vm_size: object) -> str:
    """Such as ``d4d_v5``."""
    if match := isinstance(vm_size, str) and _SIZE.fullmatch(vm_size.lower()):
        return match[1]
    raise BadOption(f"vm_size must be such as 'Standard_D4d_v5', not {vm_size!r}.")


def check_container(image: str | None) -> None:
    """Refuse a name that no registry can have, or that tells of another Python than ours."""
    if not image:
        return
    ours = "{}.{}".format(*sys.version_info)
    if not isinstance(image, str) or not _CONTAINER.fullmatch(image):
        raise BadOption(f"container_image must be such as 'python:{ours}-slim', not {image!r}.")
    if (theirs := _PYTHON_IN_TAG.search(image)) and theirs[1] != ours:
        raise BadOption(
            f"The container {image} has Python {theirs[1]}, but this is Python {ours}, and "
            "functions do not travel between versions. Use an image that matches."
        )


def find_image(
    service: Service,
    vm_size: str,
    image: str | None,
    node_agent: str | None,
    for_containers: bool,
    warn: Callable[[str], None],
) -> tuple[str, str]:
    """The user's image or else ours for this size, and its node agent. Refuses what cannot work."""
    if _RETIRING.fullmatch(short_size(vm_size)):
        warn(f"Azure is retiring the size {vm_size}. Move to one such as Standard_D4d_v5.")
    listed = {_name(each): each for each in service.listing(service.batch.list_supported_images)}

    def entry(name: str) -> models.BatchSupportedImage | None:
        return listed.get(":".join(name.lower().split(":")[:3]))

    def fault(name: str) -> str | None:
        return _fault_of(entry(name), vm_size, for_containers)

    if image and node_agent and not entry(image):  # the user knows of one that is not listed
        return image, node_agent
    wanted = [image] if image else _CONTAINER_IMAGES if for_containers else _PLAIN_IMAGES
    name = next((name for name in wanted if not fault(name)), wanted[0])
    if not (found := entry(name)) or fault(name):
        others = sorted((n for n in listed if not fault(n)), key=lambda n: ("ubuntu" not in n, n))
        choice = f" Set image= to one of: {', '.join(others[:6])}." if others else ""
        raise BadOption(f"The image {name} {fault(name)}.{choice}")
    end = found.batch_support_end_of_life
    if end and end - datetime.now(timezone.utc) < _NOTICE_OF_RETIREMENT:
        warn(f"Azure Batch retires the image {name} on {end:%Y-%m-%d}: set image= to another.")
    return name, node_agent or found.node_agent_sku_id


def image_reference(name: str) -> models.BatchVmImageReference:
    if is_resource_id(name):
        return models.BatchVmImageReference(virtual_machine_image_id=name)
    publisher, offer, sku, version = f"{name}:latest".split(":")[:4]
    return models.BatchVmImageReference(publisher=publisher, offer=offer, sku=sku, version=version)


def _fault_of(
    image: models.BatchSupportedImage | None, vm_size: str, for_containers: bool
) -> str | None:
    if image is None:
        return "is not one that Azure Batch supports: it is misspelled or has been retired"
    end, capabilities = image.batch_support_end_of_life, set(map(word, image.capabilities or ()))
    if end and end < datetime.now(timezone.utc):
        return f"was retired from Azure Batch on {end:%Y-%m-%d}"
    if word(image.os_type) != "linux":
        return "is not Linux"
    if for_containers and "dockercompatible" not in capabilities:
        return "cannot run containers"
    size, is_arm = short_size(vm_size), "arm64" in f"{_name(image)} {image.node_agent_sku_id}"
    is_second = "generation2vmimage" in capabilities
    if is_arm != bool(_ARM.fullmatch(size)):
        kind = "for Arm processors" if is_arm else "for x86 processors"
    elif not is_arm and (_ONLY_GENERATION_1 if is_second else _ONLY_GENERATION_2).fullmatch(size):
        kind = f"of generation {1 + is_second}"
    else:
        return None
    works = "Standard_D4ps_v5" if is_arm else "Standard_D4d_v5"
    return f"is {kind}, so {vm_size} cannot boot it, though {works} can"


def _name(image: models.BatchSupportedImage) -> str:
    reference = image.image_reference
    return f"{reference.publisher}:{reference.offer}:{reference.sku}".lower()
