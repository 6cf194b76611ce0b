"""What a pool's nodes should be like, and that in the SDK's terms."""

from __future__ import annotations

import base64
import ipaddress
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_hpcmem import config
from dask_hpcmem.arguments import seconds, size_in_bytes, whole_number
from dask_hpcmem.azure.api import tags
from dask_hpcmem.azure.api.credentials import Registry, is_resource_id
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.api.service import AUTOSCALE_INTERVAL, Service
from dask_hpcmem.azure.pools import images
from dask_hpcmem.errors import BadOption

#: Without a subnet, the most nodes that can reach one another, and that in every kind of account.
MOST_CONNECTED_NODES, SURELY_CONNECTED_NODES = 100, 80
#: In a node's shared folder: what became of start commands that failed in a pool for loops.
START_FAILED = "hpcmem-start.failed"

_MOST_SLOTS = 256
_MOST_DAYS = 180  # that a task may last
_MOST_ALLOWED_IPS = 23  # Batch takes 25 rules, and two are ours
_FRONT_PORTS = 20000, 29999  # one for each node
# A node whose start task fails is billed and runs nothing, so nothing could end a loop's job.
# This passes the failure on to the job's preparation task, setup.sh.
_PASS_FAILURE_ON = f"""
code=$?
record=$AZ_BATCH_NODE_SHARED_DIR/{START_FAILED}
rm -f "$record"
[ $code != 0 ] || exit 0
log=$AZ_BATCH_TASK_DIR/stderr.txt
[ -s "$log" ] || log=$AZ_BATCH_TASK_DIR/stdout.txt
echo "The start task failed on node $AZ_BATCH_NODE_ID with exit code $code." >"$record"
tail -n 200 "$log" >>"$record"
chmod a+r "$record"
"""


def check_id(name: str, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise BadOption(f"{name!r} cannot name a {what}: use up to 64 letters, digits, - and _.")
    return name


def time_limit(name: str, value: object) -> float:
    """The user's ``name=`` in seconds, or else its default in the configuration."""
    limit = seconds(name, config.get(f"azure.{name.replace('_', '-')}", value), 1)
    if limit > _MOST_DAYS * 86400:
        raise BadOption(
            f"{name} must be a time of at most {_MOST_DAYS} days, which is Batch's limit."
        )
    return limit


def as_list(value: Any) -> list[Any]:
    """A user's one value, or several, or None."""
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, str | models.ResourceFile)
    return list(value) if several else [value]


def pool_user(admin: bool = False) -> models.UserIdentity:
    """The one user that all our tasks run as, so that they can share files."""
    level = "admin" if admin else "nonadmin"
    user = models.AutoUserSpecification(scope="pool", elevation_level=level)
    return models.UserIdentity(auto_user=user)


@dataclass(frozen=True)
class OpenPort:
    """A port of every node, open to ``allowed_ips``, or to any address if there are none."""

    port: int
    allowed_ips: Sequence[str] = ()

    def __post_init__(self) -> None:
        if len(self.allowed_ips) > _MOST_ALLOWED_IPS:
            raise BadOption(f"allowed_ips takes at most {_MOST_ALLOWED_IPS} ranges: merge some.")
        for source in self.allowed_ips:
            try:
                ipaddress.IPv4Network(str(source))
            except ValueError as error:
                raise BadOption(
                    "allowed_ips takes IPv4 addresses and ranges, such as '203.0.113.0/24': "
                    f"{error}."
                ) from None

    def configuration(self) -> models.BatchPoolEndpointConfiguration:
        sources = [("allow", str(source)) for source in self.allowed_ips]
        sources += [("allow", "VirtualNetwork"), ("deny", "*")]
        rules = [
            models.NetworkSecurityGroupRule(priority=n, access=access, source_address_prefix=source)
            for n, (access, source) in enumerate(sources, start=150)
        ]
        nat = models.BatchInboundNatPool(
            name="dask",
            protocol="tcp",
            backend_port=self.port,
            frontend_port_range_start=_FRONT_PORTS[0],
            frontend_port_range_end=_FRONT_PORTS[1],
            network_security_group_rules=rules if self.allowed_ips else None,
        )
        return models.BatchPoolEndpointConfiguration(inbound_nat_pools=[nat])


@dataclass(frozen=True)
class PoolOptions:
    """The nodes of a pool, but not their number.

    Attributes
    ----------
    slots_per_node
        Tasks that a node runs at once.
    image, node_agent
        ``publisher:offer:sku[:version]``, or a gallery image's resource id with its node agent.
    start_commands
        Shell commands that root runs on each node, outside any container, before anything else.
    connected
        Whether nodes must reach one another.
    unattended
        Whether nodes may fail with nobody there to see it, as a loop's may.
    """

    vm_size: str = field(default_factory=lambda: config.get("azure.vm-size"))
    slots_per_node: int = 1
    image: str | None = None
    node_agent: str | None = None
    container_image: str | None = None
    registry: Registry | None = None
    subnet_id: str | None = None
    start_commands: Sequence[str] = field(default=(), repr=False)
    os_disk_size: str | int | None = None
    connected: bool = False
    unattended: bool = False
    open_port: OpenPort | None = None

    def __post_init__(self) -> None:
        images.short_size(self.vm_size)
        self._os_disk()
        slots = whole_number("The number of workers on a node", self.slots_per_node, 1, _MOST_SLOTS)
        object.__setattr__(self, "slots_per_node", slots)
        if self.image and is_resource_id(self.image):
            if not self.node_agent:
                raise BadOption(
                    "An image of your own needs node_agent=, such as 'batch.node.ubuntu 24.04'."
                )
        elif self.image and not re.fullmatch(r"[^:\s]+(:[^:\s]+){2,3}", self.image):
            raise BadOption(f"image must be such as {images.UBUNTU!r}, not {self.image!r}.")
        if self.subnet_id and not re.fullmatch(r"(?i)/subscriptions/.+/subnets/.+", self.subnet_id):
            raise BadOption(
                "subnet_id must be a whole resource id, /subscriptions/.../subnets/NAME, "
                f"not {self.subnet_id!r}."
            )

    @property
    def may_mix(self) -> bool:
        """Whether the pool may have dedicated and spot nodes together."""
        return bool(self.subnet_id) or not self.connected

    def auto_pool(
        self, prefix: str, service: Service, marks: tags.Tags, size: Size, warn: Warn
    ) -> models.BatchPoolInfo:
        """A job's ``pool_info``, for a pool that ends with it. ``prefix`` has up to 20 letters."""
        # An image that cannot be fetched ahead leaves its error on the node, and that goes when
        # the node does. One that a preparation task pulls leaves it in the job.
        fields = self._fields(service, marks, size, warn, prefetch=not self.unattended)
        return models.BatchPoolInfo(
            auto_pool_specification=models.BatchAutoPoolSpecification(
                auto_pool_id_prefix=prefix,
                pool_lifetime_option="job",
                keep_alive=False,
                pool=models.BatchPoolSpecification(**fields),
            )
        )

    def named_pool(
        self, name: str, service: Service, marks: tags.Tags, size: Size, warn: Warn
    ) -> models.BatchPoolCreateOptions:
        """The argument of `Service.create_pool`, for a pool that is kept."""
        fields = self._fields(service, marks, size, warn, prefetch=True)
        return models.BatchPoolCreateOptions(id=check_id(name, "pool"), **fields)

    def check(self, service: Service, warn: Warn) -> tuple[str, str]:
        """Refuse nodes that could not work, and return their image and its node agent."""
        if self.subnet_id and not service.credentials.credential:
            raise BadOption(
                "Azure puts a pool in a subnet only for a Microsoft Entra sign-in, not for a "
                "shared key. Pass credentials= an azure-identity credential."
            )
        if self.start_commands and sys.platform == "linux" and (bash := shutil.which("bash")):
            parse = [bash, "-O", "extglob", "-n"]  # reads the commands, and runs none
            read = subprocess.run(parse, input=self._script.encode(), capture_output=True)
            if read.returncode:
                said = read.stderr.decode(errors="replace").replace(f"{bash}: ", "").strip()
                raise BadOption(f"bash cannot read start_commands: {said}")
        return images.find_image(
            service, self.vm_size, self.image, self.node_agent, bool(self.container_image), warn
        )

    def _fields(
        self, service: Service, marks: tags.Tags, size: Size, warn: Warn, prefetch: bool
    ) -> dict[str, Any]:
        image, agent = self.check(service, warn)
        return {
            "vm_size": self.vm_size,
            "virtual_machine_configuration": models.VirtualMachineConfiguration(
                image_reference=images.image_reference(image),
                node_agent_sku_id=agent,
                container_configuration=self._containers(service.credentials.registry, prefetch),
                os_disk=self._os_disk(),
            ),
            "task_slots_per_node": self.slots_per_node,
            # Packed, so that shrinking leaves whole nodes empty.
            "task_scheduling_policy": models.BatchTaskSchedulingPolicy(node_fill_type="pack"),
            "enable_inter_node_communication": not self.may_mix,
            "network_configuration": self._network(),
            "start_task": self._start_task(),
            "metadata": tags.to_metadata(marks),
            **size.fields(),
        }

    def _os_disk(self) -> models.BatchOsDisk | None:
        size = size_in_bytes("os_disk_size", self.os_disk_size, least=2**30)
        return models.BatchOsDisk(disk_size_gb=math.ceil(size / 2**30)) if size else None

    def _containers(
        self, usual: Registry | None, prefetch: bool
    ) -> models.BatchContainerConfiguration | None:
        if not self.container_image:
            return None
        registry = registry_reference(self.registry or usual)
        return models.BatchContainerConfiguration(
            type="dockerCompatible",
            container_image_names=[self.container_image] if prefetch else None,
            container_registries=[registry] if registry else None,
        )

    def _network(self) -> models.NetworkConfiguration | None:
        if not self.subnet_id and not self.open_port:
            return None
        return models.NetworkConfiguration(
            subnet_id=self.subnet_id,
            endpoint_configuration=self.open_port.configuration() if self.open_port else None,
        )

    @property
    def _script(self) -> str:
        return "set -eo pipefail; " + "\n".join(as_list(self.start_commands))

    def _start_task(self) -> models.BatchStartTask | None:
        if not self.start_commands:
            return None
        script = f"/bin/bash -c {shlex.quote(self._script)}{_PASS_FAILURE_ON * self.unattended}"
        # Batch splits a command line by rules of its own, and expands $NAME in a variable's value.
        encoded = base64.b64encode(script.encode()).decode()
        return models.BatchStartTask(
            command_line="/bin/bash -c 'echo $HPCMEM_START | base64 -d >.start && . ./.start'",
            environment_settings=[models.EnvironmentSetting(name="HPCMEM_START", value=encoded)],
            user_identity=pool_user(admin=True),
            wait_for_success=True,
        )


@dataclass(frozen=True)
class Size:
    """A pool's numbers of nodes, or an autoscale formula that sets them."""

    dedicated: int = 0
    spot: int = 0
    formula: str | None = None

    def fields(self) -> dict[str, Any]:
        if self.formula:
            return {
                "enable_auto_scale": True,
                "auto_scale_formula": self.formula,
                "auto_scale_evaluation_interval": AUTOSCALE_INTERVAL,
            }
        return {"target_dedicated_nodes": self.dedicated, "target_low_priority_nodes": self.spot}


Warn = Callable[[str], None]


def registry_reference(registry: Registry | None) -> models.ContainerRegistryReference | None:
    if registry is None:
        return None
    return models.ContainerRegistryReference(
        registry_server=registry.server,
        username=registry.username,
        password=registry.password.reveal(),
    )
