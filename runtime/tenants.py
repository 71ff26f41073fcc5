"""Who keeps runs in a store. `gc` sees the runs of one namespace, so it has to know if there are others."""

from pydantic import ValidationError
from temporalio.client import Client

from ..schemas.base import Frozen
from .store import DamagedValueError, Store, digest_of
from .temporal import describe_namespace


class Tenant(Frozen):
    namespace_id: str
    """Unlike its name, it differs between two servers."""
    namespace: str
    address: str
    task_queue: str


async def namespace_id(client: Client) -> str:
    return (await describe_namespace(client)).namespace_info.id


async def move_in(store: Store, client: Client, task_queue: str) -> Tenant:
    tenant = Tenant(
        namespace_id=await namespace_id(client),
        namespace=client.namespace,
        address=client.service_client.config.target_host,
        task_queue=task_queue,
    )
    file = f"tenants/{digest_of(f'{tenant.namespace_id} {task_queue}'.encode())[:16]}"
    if await store.medium.read(file) is None:
        await store.medium.write(file, tenant.encode())
    return tenant


async def tenants_of(store: Store) -> dict[str, Tenant]:
    """By the name of the file that says so."""
    found = {}
    for file in await store.medium.files("tenants"):
        if "/." not in file.name and (content := await store.medium.read(file.name)) is not None:
            try:
                found[file.name] = Tenant.model_validate_json(content)
            except ValidationError:
                raise DamagedValueError(f"{store.place}/{file.name} is damaged") from None
    return found
